"""From a model to a session."""

import operator
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeAlias

from npuasync import _core
from npuasync._bridges import current_bridge
from npuasync._libraries import prepare_libraries
from npuasync._session import Session

if TYPE_CHECKING:
    from npuasync._core import Call

Model: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview
Overflow: TypeAlias = Literal["wait", "reject"]

_MOST_THREADS = 1024
_LONGEST_QUEUE = 2**31


@dataclass(frozen=True)
class Settings:
    device: str
    max_queue: int
    overflow: Overflow
    workers: int | None
    threads: int | None
    graph: str | None

    def __post_init__(self) -> None:
        if not isinstance(self.device, str):
            raise TypeError(f"device must be a name or a Device's id, not {self.device!r}")
        if not isinstance(self.graph, str | None):
            raise TypeError(f"graph must be a name, not {self.graph!r}")
        if self.overflow not in ("wait", "reject"):
            raise ValueError(f"overflow must be 'wait' or 'reject', not {self.overflow!r}")
        _check_count("max_queue", self.max_queue, _LONGEST_QUEUE)
        for name, count in (("workers", self.workers), ("threads", self.threads)):
            if count is not None:
                _check_count(name, count, _MOST_THREADS)


def _check_count(name: str, count: int, most: int) -> None:
    if not hasattr(count, "__index__"):
        raise TypeError(f"{name} must be an integer, not {count!r}")
    if not 1 <= operator.index(count) <= most:
        raise ValueError(f"{name} must be from 1 to {most}, not {count}")


def _start(model: Model, settings: Settings) -> "Call[_core.Session]":
    if isinstance(model, bytes | bytearray | memoryview):
        source: bytes | Path = bytes(model)
    elif isinstance(model, str | os.PathLike):
        # Absolute, as the working directory may change before the file is read.
        source = Path(os.fsdecode(model)).absolute()
    else:
        raise TypeError(f"model must be a path or bytes, not {type(model).__name__}")
    return _core.compile(source, settings, prepare_libraries())


async def compile(
    model: Model,
    *,
    device: str = "auto",
    max_queue: int = 1024,
    overflow: Overflow = "wait",
    workers: int | None = None,
    threads: int | None = None,
    graph: str | None = None,
) -> Session:
    """Loads an ONNX model, a TFLite model or a QNN context binary, off the event loop.

    When cancelled it raises at once, and whatever the driver goes on to make is freed.

    Args:
        model: A path or the file's bytes. The content decides the format.
        device: "auto", "cpu", "qnn" or a `Device.id`. A named device that is absent raises.
        max_queue: How many requests may be queued, not counting those that are running.
        overflow: At a full queue `run` waits its turn, or with "reject" raises `OverloadedError`.
        workers: The most requests that run at once.
        threads: CPU threads for each of them. By default a lone request takes every core, and
            concurrent ones take one each.
        graph: The graph of a context binary or the TFLite signature, where there are several.
    """
    settings = Settings(device, max_queue, overflow, workers, threads, graph)
    core = await current_bridge().perform(_start, model, settings)
    return Session(core, reject=overflow == "reject")


def compile_sync(
    model: Model,
    *,
    device: str = "auto",
    max_queue: int = 1024,
    overflow: Overflow = "wait",
    workers: int | None = None,
    threads: int | None = None,
    graph: str | None = None,
) -> Session:
    """`compile` for plain threads."""
    settings = Settings(device, max_queue, overflow, workers, threads, graph)
    return Session(_start(model, settings).join(), reject=overflow == "reject")
