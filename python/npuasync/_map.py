"""Runs the items of a source through a session, a bounded number at a time."""

import contextlib
import contextvars
import itertools
import queue
import threading
import time
from collections import deque
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Generator,
    Iterable,
)
from functools import partial
from typing import Any, Self, final

from numpy.typing import NDArray

from npuasync._core import Call
from npuasync._errors import ClosedError
from npuasync._future import Outputs
from npuasync._loops.bridge import current_bridge
from npuasync._loops.tasks import Bell, alongside, caller_from_threads, library

type Source = Iterable[object] | AsyncIterable[object]
type Enqueue = Callable[[object], Call[Outputs]]

# In seconds: how long a source may keep the loop, and how long leaving waits for its thread.
_LONGEST_TURN = 0.001
_PATIENCE = 0.1
# Items are read beyond the least concurrency only up to so many elements, as each is a copy.
_ELEMENTS_AHEAD = 1 << 24


@final
class Indexed(dict[str, NDArray[Any]]):
    """Outputs that come out of order. `index` is the position of their item in the source."""

    __slots__ = ("index",)
    index: int


@final
class Results:
    """The outputs of `Session.map`. Cancelling a wait for the next loses none."""

    def __init__(self, enqueue: Enqueue, concurrency: tuple[int, int], ordered: bool) -> None:
        """`concurrency` is the least and the most."""
        self._enqueue, self._ordered = enqueue, ordered
        self._least, self._concurrency = concurrency
        self._bridge, self._sleep = current_bridge(), library().sleep
        self._pending: dict[int, Call[Outputs]] = {}
        self._finished: deque[int] = deque()
        self._admitted = self._yielded = self._streak = 0
        self._news, self._room = Bell(), Bell()
        self._make_room: Callable[[], object] = self._room.ring
        # What to raise once nothing is pending.
        self._ending: BaseException | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Outputs:
        # The feeder gets a turn while half the window is still at work.
        if self._streak > self._concurrency // 2:
            self._streak = 0
            await self._sleep(0)
        while (index := self._next_done()) is None:
            if self._ending is not None and not self._pending:
                raise self._ending
            self._streak = 0
            await self._news.wait()
        self._yielded, self._streak = self._yielded + 1, self._streak + 1
        try:
            outputs = self._pending.pop(index).result()
        except Exception as error:
            error.add_note(f"in item {index} of the source")
            self.abandon()
            raise
        self._make_room()
        if not self._ordered:
            outputs = Indexed(outputs)
            outputs.index = index
        return outputs

    def _next_done(self) -> int | None:
        if not self._ordered:
            return self._finished.popleft() if self._finished and self._pending else None
        call = self._pending.get(self._yielded)
        return self._yielded if call is not None and call.done() else None

    def abandon(self) -> None:
        if self._pending or self._ending is None:
            self._ending = ClosedError("the map was left, or has failed")
        while self._pending:
            self._pending.popitem()[1].cancel()
        self._news.ring()
        self._make_room()

    def _end(self, ending: BaseException) -> None:
        self._ending = self._ending or ending
        self._news.ring()

    def _submit(self, index: int, item: object) -> Call[Outputs]:
        try:
            call = self._enqueue(item)
        except Exception as error:
            error.add_note(f"in item {index} of the source")
            raise
        if call.elements() * self._concurrency > _ELEMENTS_AHEAD:
            self._concurrency = max(self._least, _ELEMENTS_AHEAD // call.elements())
        return call

    def _admit(self, call: Call[Outputs]) -> None:
        if self._ending is not None:
            call.cancel()
            return
        index, self._admitted = self._admitted, self._admitted + 1
        self._pending[index] = call
        self._bridge.watch(call, self._news.ring if self._ordered else partial(self._finish, index))

    def _finish(self, index: int) -> None:
        self._finished.append(index)
        self._news.ring()

    async def feed(self, source: AsyncIterable[object]) -> None:
        try:
            async with contextlib.AsyncExitStack() as stack:
                items, rested = aiter(source), time.monotonic()
                if isinstance(items, AsyncGenerator):
                    stack.push_async_callback(items.aclose)
                while self._ending is None:
                    self._admit(self._submit(self._admitted, await anext(items)))
                    while len(self._pending) >= self._concurrency:
                        await self._room.wait()
                    if time.monotonic() > rested + _LONGEST_TURN:
                        self._news.ring()
                        await self._sleep(0)
                        rested = time.monotonic()
        except Exception as error:
            self._end(error)
        finally:
            self._end(ClosedError("the map's source was cancelled"))

    @contextlib.asynccontextmanager
    async def feed_from_thread(self, source: Iterable[object]) -> AsyncIterator[None]:
        """A plain iterator may block, as a camera does."""
        items, call_on_loop = iter(source), caller_from_threads()
        inbox: deque[Call[Outputs]] = deque()
        room: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._make_room = partial(room.put, None)

        def collect() -> None:
            while inbox:
                self._admit(inbox.popleft())

        def pull() -> None:
            yielded = 0
            for index in itertools.count():
                while index - yielded >= self._concurrency and self._ending is None:
                    room.get()
                    yielded += 1
                if self._ending is not None or (item := next(items, items)) is items:
                    return
                inbox.append(self._submit(index, item))
                if len(inbox) == 1:
                    call_on_loop(collect)

        def work() -> None:
            ending: BaseException = StopAsyncIteration()
            try:
                with (
                    contextlib.closing(items)
                    if isinstance(items, Generator)
                    else contextlib.nullcontext()
                ):
                    pull()
            except BaseException as error:
                ending = error
            # The loop may be gone.
            with contextlib.suppress(RuntimeError):
                call_on_loop(self._end, ending)

        run = contextvars.copy_context().run
        thread = threading.Thread(target=run, args=[work], name="npuasync-map", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self.abandon()
            collect()
            give_up = time.monotonic() + _PATIENCE
            while thread.is_alive() and time.monotonic() < give_up:
                await self._sleep(_LONGEST_TURN)


@contextlib.asynccontextmanager
async def mapping(
    enqueue: Enqueue, source: Source, concurrency: tuple[int, int], ordered: bool
) -> AsyncIterator[Results]:
    results = Results(enqueue, concurrency, ordered)
    async with (
        alongside(partial(results.feed, source))
        if isinstance(source, AsyncIterable)
        else results.feed_from_thread(source)
    ):
        try:
            yield results
        finally:
            results.abandon()
