"""From a model to a session."""

import os
from typing import TYPE_CHECKING, TypeAlias

from npuasync import _core
from npuasync._bridges import current_bridge
from npuasync._libraries import prepare_libraries
from npuasync._options import Overflow, Performance, Qnn, Settings, Shapes, StrPath, absolute
from npuasync._session import Session

if TYPE_CHECKING:
    from npuasync._core import Call

Model: TypeAlias = StrPath | bytes | bytearray | memoryview


def open_model(model: Model, settings: Settings) -> "Call[_core.Draft]":
    if isinstance(model, bytes | bytearray | memoryview):
        return _core.open(bytes(model), settings, prepare_libraries())
    if isinstance(model, str | os.PathLike):
        return _core.open(absolute(model), settings, prepare_libraries())
    raise TypeError(f"model must be a path or bytes, not {type(model).__name__}")


async def compile(
    model: Model,
    *,
    device: str = "auto",
    fallback: bool | None = None,
    shapes: Shapes | None = None,
    cache: bool | StrPath = True,
    performance: Performance | None = None,
    max_queue: int = 1024,
    overflow: Overflow = "wait",
    workers: int | None = None,
    threads: int | None = None,
    graph: str | None = None,
    sample: object = None,
    options: Qnn | None = None,
) -> Session:
    """Compiles a model for a device, off the event loop.

    When cancelled it raises at once, and whatever the driver goes on to make is freed.

    Args:
        model: An ONNX or TFLite model, a QNN context binary or an export, as a path or bytes.
            An export supplies the options that are left at None.
        device: "auto", "cpu", "qnn" or a `Device.id`. A named device that is absent raises.
        fallback: By default, nodes that the device cannot run go to the CPU, with a
            `FallbackWarning`. With False they raise `UnsupportedError`.
        shapes: Input shapes to compile ahead, such as `{"ids": (1, 128)}`, or a list of these.
            Without it, an NPU compiles each new shape on first use.
        cache: True for the user's cache folder, another folder, or False.
        performance: "low_power", "balanced" (the default), "sustained" or "burst".
        max_queue: How many requests may be queued, not counting those that are running.
        overflow: At a full queue `run` waits its turn, or with "reject" raises `OverloadedError`.
        workers: The most requests that run at once.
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
        cache=cache,
        performance=performance,
        max_queue=max_queue,
        overflow=overflow,
        workers=workers,
        threads=threads,
        graph=graph,
        options=options,
    )
    bridge = current_bridge()
    draft = await bridge.perform(open_model, model, settings)
    return Session(await bridge.perform(draft.start, sample), reject=overflow == "reject")


def compile_sync(
    model: Model,
    *,
    device: str = "auto",
    fallback: bool | None = None,
    shapes: Shapes | None = None,
    cache: bool | StrPath = True,
    performance: Performance | None = None,
    max_queue: int = 1024,
    overflow: Overflow = "wait",
    workers: int | None = None,
    threads: int | None = None,
    graph: str | None = None,
    sample: object = None,
    options: Qnn | None = None,
) -> Session:
    """`compile` for plain threads."""
    settings = Settings(
        device=device,
        fallback=fallback,
        shapes=shapes,
        cache=cache,
        performance=performance,
        max_queue=max_queue,
        overflow=overflow,
        workers=workers,
        threads=threads,
        graph=graph,
        options=options,
    )
    draft = open_model(model, settings).join()
    return Session(draft.start(sample).join(), reject=overflow == "reject")
