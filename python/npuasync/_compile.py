"""From a model to a session."""

import os
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from npuasync import _core
from npuasync._errors import ModelError
from npuasync._libraries import prepare_libraries
from npuasync._loops.bridge import current_bridge
from npuasync._loops.tasks import in_thread
from npuasync._options import (
    Batching,
    Overflow,
    Performance,
    Settings,
    Shapes,
    StrPath,
    Vendor,
    absolute,
)
from npuasync._pytorch.model import NnapiModel
from npuasync._session import Session

type Model = StrPath | bytes | bytearray | memoryview | NnapiModel


def model_source(model: Model) -> bytes | Path | NnapiModel:
    if isinstance(model, NnapiModel):
        return model
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if isinstance(model, str | os.PathLike):
        return absolute(model)
    raise TypeError(f"model must be a path, bytes or an NnapiModel, not {type(model).__name__}")


def _unpacked(source: bytes | Path | NnapiModel, refusal: ModelError) -> NnapiModel:
    """What the core refuses may be a PyTorch archive."""
    # Imported late, as zipfile would add to the start of every program.
    from npuasync._pytorch.archive import read_archive

    if isinstance(source, NnapiModel) or (model := read_archive(source)) is None:
        raise refusal
    return model


async def open_model(model: Model, settings: Settings) -> _core.Draft:
    source, libraries, bridge = model_source(model), prepare_libraries(), current_bridge()
    try:
        return await bridge.perform(_core.open, source, settings, libraries)
    except ModelError as error:
        unpack = partial(_unpacked, source, error)
    return await bridge.perform(_core.open, await in_thread(unpack), settings, libraries)


def open_model_sync(model: Model, settings: Settings) -> _core.Draft:
    source, libraries = model_source(model), prepare_libraries()
    try:
        return _core.open(source, settings, libraries).join()
    except ModelError as error:
        unpack = partial(_unpacked, source, error)
    return _core.open(unpack(), settings, libraries).join()


async def compile(
    model: Model,
    *,
    device: str = "auto",
    fallback: bool | None = None,
    shapes: Shapes | None = None,
    pad: Mapping[str, float] | None = None,
    cache: bool | StrPath = True,
    batching: Batching | None = None,
    performance: Performance | None = None,
    max_queue: int = 1024,
    overflow: Overflow = "wait",
    workers: int | None = None,
    threads: int | None = None,
    graph: str | None = None,
    sample: object = None,
    options: Vendor | None = None,
) -> Session:
    """Compiles a model for a device, off the event loop.

    When cancelled it raises at once, and whatever the driver goes on to make is freed.

    Args:
        model: An ONNX or TFLite model, a QNN context binary, a PyTorch NNAPI archive or blob, or
            an export, as a path or bytes; or an `NnapiModel`. An export supplies the options that
            are left at None.
        device: "auto", "cpu", "qnn", "nnapi", "nnrt" or a `Device.id`. An absent one raises.
        fallback: By default, nodes that the device cannot run go to the CPU, with a
            `FallbackWarning`. With False they raise `UnsupportedError`.
        shapes: Input shapes to compile ahead, such as `{"ids": (1, 128)}`, or a list of these.
            Without it, an NPU compiles each new shape on first use.
        pad: For inputs that may be padded to a batch or to one of `shapes`, the value to fill with.
            Outputs are cut back.
        cache: True for the user's cache folder, another folder, or False.
        batching: Lets concurrent requests share a run. With this or `pad`, a model whose answers
            would change raises `UnsupportedError`.
        performance: "low_power", "balanced" (the default), "sustained" or "burst".
        max_queue: How many requests may be queued, not counting those that are running.
        overflow: At a full queue `run` waits its turn, or with "reject" raises `OverloadedError`.
        workers: The most runs at once.
        threads: CPU threads for each of them. By default a lone request takes every core, and
            concurrent ones take one each.
        graph: The graph of a context binary or the TFLite signature, where there are several.
        sample: Real inputs, to warm up with and to check the device against the CPU.
        options: A vendor's settings.
    """
    settings = Settings(
        device=device,
        fallback=fallback,
        shapes=shapes,
        pad=pad,
        cache=cache,
        batching=batching,
        performance=performance,
        max_queue=max_queue,
        overflow=overflow,
        workers=workers,
        threads=threads,
        graph=graph,
        options=options,
    )
    bridge, started = current_bridge(), time.monotonic()
    draft = await open_model(model, settings)
    return Session(
        await bridge.perform(draft.start, sample), reject=overflow == "reject", started=started
    )


def compile_sync(
    model: Model,
    *,
    device: str = "auto",
    fallback: bool | None = None,
    shapes: Shapes | None = None,
    pad: Mapping[str, float] | None = None,
    cache: bool | StrPath = True,
    batching: Batching | None = None,
    performance: Performance | None = None,
    max_queue: int = 1024,
    overflow: Overflow = "wait",
    workers: int | None = None,
    threads: int | None = None,
    graph: str | None = None,
    sample: object = None,
    options: Vendor | None = None,
) -> Session:
    """`compile` for plain threads."""
    settings = Settings(
        device=device,
        fallback=fallback,
        shapes=shapes,
        pad=pad,
        cache=cache,
        batching=batching,
        performance=performance,
        max_queue=max_queue,
        overflow=overflow,
        workers=workers,
        threads=threads,
        graph=graph,
        options=options,
    )
    started = time.monotonic()
    draft = open_model_sync(model, settings)
    return Session(draft.start(sample).join(), reject=overflow == "reject", started=started)
