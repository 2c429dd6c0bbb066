"""What `map` and `stream` need of asyncio and trio alike."""

import contextlib
import contextvars
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from npuasync._loops.bridge import in_trio


def library() -> Any:
    """The module of the running loop. Both have `Event`, `Lock` and `sleep`."""
    return sys.modules["trio" if in_trio() else "asyncio"]


class Bell:
    """Wakes the tasks that wait for a change."""

    __slots__ = ("_event", "_new_event")

    def __init__(self) -> None:
        self._event: Any = None
        self._new_event = library().Event

    def ring(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None

    def wait(self) -> Coroutine[Any, Any, object]:
        if self._event is None:
            self._event = self._new_event()
        waiting: Coroutine[Any, Any, object] = self._event.wait()
        return waiting


async def in_thread[T](work: Callable[[], T]) -> T:
    """For slow work in Python. When cancelled it raises at once."""
    done: T
    if in_trio():
        done = await library().to_thread.run_sync(work, abandon_on_cancel=True)
    else:
        done = await library().to_thread(work)
    return done


def caller_from_threads() -> Callable[..., object]:
    """A function by which any thread has this loop call another."""
    call: Callable[..., object] = (
        library().lowlevel.current_trio_token().run_sync_soon
        if in_trio()
        else library().get_running_loop().call_soon_threadsafe
    )
    return call


async def acquire(lock: Any, timeout: float | None) -> None:
    if timeout is None or not lock.locked():
        await lock.acquire()
    elif in_trio():
        with library().move_on_after(max(timeout, 0)) as scope:
            await lock.acquire()
        if scope.cancelled_caught:
            raise TimeoutError
    else:
        async with library().timeout(timeout):
            await lock.acquire()


@contextlib.asynccontextmanager
async def alongside(work: Callable[[], Coroutine[Any, Any, None]]) -> AsyncIterator[None]:
    """Runs `work`, which must not fail, until the block is left.

    A task group would wrap the block's own exceptions.
    """
    if not in_trio():
        asyncio = library()
        task = asyncio.create_task(work(), name="npuasync")
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])
        return
    trio = library()
    scope, ended = trio.CancelScope(), trio.Event()

    async def run() -> None:
        with scope, contextlib.ExitStack() as stack:
            stack.callback(ended.set)
            await work()

    trio.lowlevel.spawn_system_task(run, name="npuasync", context=contextvars.copy_context())
    try:
        yield
    finally:
        scope.cancel()
        with trio.CancelScope(shield=True):
            await ended.wait()
