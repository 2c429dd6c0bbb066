"""The bridge to trio."""

import contextlib
from collections.abc import Callable
from typing import Any

from npuasync._core import Call
from npuasync._loops.port import open_port


class TrioBridge:
    """A system task reads the socket for as long as trio runs."""

    def __init__(self, token: object) -> None:
        from trio import lowlevel

        self._lowlevel, self._token = lowlevel, token
        self._port, self._reader = open_port(None)
        lowlevel.spawn_system_task(self._deliver, name="npuasync")

    async def perform[T](self, start: Callable[..., Call[T]], /, *arguments: Any) -> T:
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

    def watch(self, call: Call[Any], callback: Callable[[], object], /) -> None:
        self._port.watch(call, callback)

    async def _deliver(self) -> None:
        while True:
            await self._lowlevel.wait_readable(self._reader)
            with contextlib.suppress(BlockingIOError):
                self._reader.recv(64)
            self._port.deliver()
