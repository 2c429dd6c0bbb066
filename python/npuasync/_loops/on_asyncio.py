"""The bridge to an asyncio loop. Where the loop can watch a socket, that is the port itself."""

import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from npuasync._core import Call, Port
from npuasync._loops.port import open_port

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Task
    from socket import socket


def connect(loop: AbstractEventLoop) -> Port | _ProactorBridge:
    port, reader = open_port(loop)
    try:
        loop.add_reader(reader.fileno(), port.on_bell)
    except NotImplementedError:
        return _ProactorBridge(loop, port, reader)
    return port


class _ProactorBridge:
    """For loops without `add_reader`, such as Windows' default: a task reads the socket.

    The task ends whenever nothing is awaited, so that a loop can be closed in silence.
    """

    def __init__(self, loop: AbstractEventLoop, port: Port, reader: socket) -> None:
        self._loop, self._port, self._reader = loop, port, reader
        self._listener: Task[None] | None = None
        vars(loop)["_npuasync_bridge"] = self

    async def perform[T](self, start: Callable[..., Call[T]], /, *arguments: Any) -> T:
        call = start(*arguments)
        done = sys.modules["asyncio"].Event()
        self._port.watch(call, done.set)
        self._listen()
        try:
            await done.wait()
        except BaseException:
            call.cancel()
            raise
        return call.result()

    def watch(self, call: Call[Any], callback: Callable[[], object], /) -> None:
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
