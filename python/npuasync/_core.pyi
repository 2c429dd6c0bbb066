from asyncio import AbstractEventLoop
from collections.abc import Awaitable, Callable
from pathlib import Path
from socket import socket
from typing import Any, Generic, Literal, TypeAlias, TypeVar, final

from numpy.typing import NDArray

from npuasync._libraries import Libraries
from npuasync._nnapi_model import NnapiModel
from npuasync._options import Settings

__all__ = [
    "Call",
    "Draft",
    "Port",
    "Session",
    "Variables",
    "__version__",
    "discover",
    "forked",
    "open",
]
__version__: str

_T = TypeVar("_T")
_Spec: TypeAlias = tuple[
    str, str, list[int | str | None] | None, tuple[list[float], list[int], int | None] | None
]
_Device: TypeAlias = tuple[str, str, str, bool, str, str]
_Placement: TypeAlias = tuple[list[tuple[str, list[tuple[str, str, str | None]]]], str | None]
_Report: TypeAlias = tuple[
    _Placement, str, list[tuple[str, float, float, float, bool]], tuple[str, str] | None
]

_Latency: TypeAlias = tuple[int, float, float, float, float, float]
_Stats: TypeAlias = tuple[
    tuple[int, int, int, int, int, int, int, int], dict[int, int], _Latency, _Latency, int
]

@final
class Variables:
    def next(self) -> Variables: ...

@final
class Call(Generic[_T]):
    def done(self) -> bool: ...
    def cancelled(self) -> bool: ...
    def cancel(self) -> bool: ...
    def result(self) -> _T: ...
    def wait(self, timeout: float | None = None) -> bool: ...
    def join(self) -> _T: ...

@final
class Draft:
    def start(self, sample: object, /) -> Call[Session]: ...
    def verify(self, inputs: object, /) -> Call[_Report]: ...

@final
class Session:
    @property
    def cache_state(self) -> Literal["hit", "miss", "rebuilt", "off"]: ...
    @property
    def placement(self) -> _Placement: ...
    @property
    def device(self) -> str: ...
    @property
    def inputs(self) -> list[_Spec]: ...
    @property
    def outputs(self) -> list[_Spec]: ...
    @property
    def batching(self) -> tuple[dict[str, int], int, float] | None: ...
    @property
    def capacity(self) -> int: ...
    def variables(self) -> Variables | None: ...
    def stats(self) -> _Stats: ...
    def enqueue(
        self,
        inputs: object,
        timeout: float | None,
        priority: int,
        copy: bool,
        reject: bool,
        variables: Variables | None = None,
        /,
    ) -> Call[dict[str, NDArray[Any]]]: ...
    def generate(self, shapes: list[tuple[int, ...] | None], /) -> dict[str, NDArray[Any]]: ...
    def export(self, path: Path, as_context: bool, /) -> Call[None]: ...
    def close(self) -> Call[None]: ...

@final
class Port:
    def __new__(
        cls, reader: socket, writer: socket, event_loop: AbstractEventLoop | None
    ) -> Port: ...
    @property
    def watching(self) -> int: ...
    def watch(self, call: Call[Any], callback: Callable[[], object]) -> None: ...
    def perform(self, start: Callable[..., Call[_T]], *arguments: Any) -> Awaitable[_T]: ...
    def deliver(self) -> None: ...
    def on_bell(self) -> None: ...
    def poll(self) -> None: ...

def open(
    model: bytes | Path | NnapiModel, settings: Settings, libraries: Libraries
) -> Call[Draft]: ...
def discover(libraries: Libraries) -> Call[tuple[list[_Device], list[tuple[str, str]]]]: ...
def forked() -> None: ...
