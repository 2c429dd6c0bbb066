"""Cancels the requests of clients that have gone.

Listening for that takes a task, which costs more than a small model's run. So it starts only for
requests that are still waiting at the next sweep.
"""

import asyncio

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from npuasync._future import Future, Outputs

_SWEEP_SECONDS = 0.01


class Disconnects:
    def __init__(self) -> None:
        self._new: dict[Future, Receive] = {}
        self._old: dict[Future, Receive] = {}
        self._listeners: dict[Future, asyncio.Task[None]] = {}
        # The loop that has a sweep to come.
        self._sweeping: asyncio.AbstractEventLoop | None = None

    async def wait(self, future: Future, receive: Receive) -> Outputs:
        self._new[future] = receive
        if self._sweeping is not (loop := asyncio.get_running_loop()):
            self._sweeping = loop
            loop.call_later(_SWEEP_SECONDS, self._sweep, loop)
        try:
            return await future
        except asyncio.CancelledError:
            if (listener := self._listeners.get(future)) and listener.done():
                raise ClientDisconnect from None
            raise
        finally:
            if not (self._new.pop(future, None) or self._old.pop(future, None)):
                self._listeners.pop(future).cancel()

    def _sweep(self, loop: asyncio.AbstractEventLoop) -> None:
        for future, receive in self._old.items():
            self._listeners[future] = loop.create_task(_listen(future, receive))
        self._old, self._new = self._new, {}
        if self._old:
            loop.call_later(_SWEEP_SECONDS, self._sweep, loop)
        else:
            self._sweeping = None


async def _listen(future: Future, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    future.cancel()
