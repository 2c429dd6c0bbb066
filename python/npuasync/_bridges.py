"""Connects the core's calls to the event loop of the task that waits for them.

Each loop has one port, to which workers post results and whose socket they then make readable.
"""

import asyncio
import contextlib
import contextvars
import socket
import sys
import weakref
from asyncio import AbstractEventLoop, _get_running_loop
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from npuasync._core import Port

if TYPE_CHECKING:
    from npuasync._core import Call

T = TypeVar("T")


class Bridge(Protocol):
    def perform(self, start: "Callable[..., Call[T]]", /, *arguments: Any) -> Awaitable[T]:
        """Starts a call and waits for it. Cancelling the wait cancels the call."""

    def watch(self, call: "Call[Any]", callback: Callable[[], object], /) -> None:
        """Calls `callback` on the loop once `call` is done. It must not raise."""


# By the id of their asyncio loop or trio token. A loop keeps its bridge alive and the bridge
# keeps the loop, so an id is never reused while its bridge lives.
_bridges: dict[int, weakref.ref[Bridge]] = {}


def current_bridge() -> Bridge:
    """On the path of every request, hence no `WeakValueDictionary` and no helper calls."""
    loop: Any = _get_running_loop()
    # Trio may run inside an asyncio loop: in a notebook, or in guest mode.
    sniffio = sys.modules.get("sniffio")
    is_trio = sniffio is not None and sniffio.thread_local.name == "trio"
    if is_trio:
        loop = sys.modules["trio"].lowlevel.current_trio_token()
    known = _bridges.get(id(loop))
    if known is not None and (bridge := known()) is not None:
        return bridge
    if loop is None:
        raise RuntimeError("this needs a running asyncio or trio loop; threads have the sync forms")
    # In an empty context, so that the loop does not keep this caller's variables for ever.
    bridge = _TrioBridge(loop) if is_trio else contextvars.Context().run(_connect_asyncio, loop)
    _bridges[id(loop)] = weakref.ref(bridge, partial(_bridges.pop, id(loop)))
    return bridge


def in_trio() -> bool:
    return isinstance(current_bridge(), _TrioBridge)


def _open_port(loop: AbstractEventLoop | None) -> tuple[Port, socket.socket]:
    reader, writer = socket.socketpair()
    reader.setblocking(False)
    writer.setblocking(False)
    port = Port(reader, writer, loop)
    # Not at exit: another exit handler may still await something.
    weakref.finalize(port, reader.close).atexit = False
    return port, reader


def _connect_asyncio(loop: AbstractEventLoop) -> Bridge:
    port, reader = _open_port(loop)
    try:
        loop.add_reader(reader.fileno(), port.on_bell)
    except NotImplementedError:
        return _ProactorBridge(loop, port, reader)
    return port


class _ProactorBridge:
    """For loops without `add_reader`, such as Windows' default: a task reads the socket.

    The task ends whenever nothing is awaited, so that a loop can be closed in silence.
    """

    def __init__(self, loop: AbstractEventLoop, port: Port, reader: socket.socket) -> None:
        self._loop, self._port, self._reader = loop, port, reader
        self._listener: asyncio.Task[None] | None = None
        vars(loop)["_npuasync_bridge"] = self

    async def perform(self, start: "Callable[..., Call[T]]", /, *arguments: Any) -> T:
        call = start(*arguments)
        done = asyncio.Event()
        self._port.watch(call, done.set)
        self._listen()
        try:
            await done.wait()
        except BaseException:
            call.cancel()
            raise
        return call.result()

    def watch(self, call: "Call[Any]", callback: Callable[[], object], /) -> None:
        self._port.watch(call, partial(self._loop.call_soon, callback))
        self._listen()

    def _listen(self, ended: object = None) -> None:
        if self._port.watching and (self._listener is None or self._listener.done()):
            self._listener = self._loop.create_task(self._deliver(), name="npuasync")
            # `asyncio.run` ends by cancelling every task, while others may still await a call.
            self._listener.add_done_callback(self._listen)

    async def _deliver(self) -> None:
        while True:
            # First, since a cancelled read may have swallowed a ring.
            self._port.deliver()
            if not self._port.watching:
                return
            await self._loop.sock_recv(self._reader, 64)


class _TrioBridge:
    """A system task reads the socket for as long as trio runs."""

    def __init__(self, token: object) -> None:
        from trio import lowlevel

        self._lowlevel, self._token = lowlevel, token
        self._port, self._reader = _open_port(None)
        lowlevel.spawn_system_task(self._deliver, name="npuasync")

    async def perform(self, start: "Callable[..., Call[T]]", /, *arguments: Any) -> T:
        lowlevel = self._lowlevel
        await lowlevel.checkpoint_if_cancelled()
        call = start(*arguments)
        task, waiting = lowlevel.current_task(), True

        def resume() -> None:
            if waiting:
                lowlevel.reschedule(task)

        def abort(_: object = None) -> Any:
            nonlocal waiting
            waiting = False
            call.cancel()
            return lowlevel.Abort.SUCCEEDED

        try:
            self._port.watch(call, resume)
            await lowlevel.wait_task_rescheduled(abort)
        except KeyboardInterrupt:
            # It may come before the task has gone to sleep.
            abort()
            raise
        return call.result()

    def watch(self, call: "Call[Any]", callback: Callable[[], object], /) -> None:
        self._port.watch(call, callback)

    async def _deliver(self) -> None:
        while True:
            await self._lowlevel.wait_readable(self._reader)
            with contextlib.suppress(BlockingIOError):
                self._reader.recv(64)
            self._port.deliver()
