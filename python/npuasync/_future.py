"""The handle of a submitted request."""

import contextvars
from collections.abc import Callable, Generator
from typing import Any, final

from numpy.typing import NDArray

from npuasync._core import Call
from npuasync._loops.bridge import current_bridge

type Outputs = dict[str, NDArray[Any]]


@final
class Future:
    """A request that is queued or running. Any loop may await it and any thread may block on it.

    Cancelling a task that awaits it cancels the request. Dropping it does not.
    """

    __slots__ = ("__weakref__", "_call", "_callbacks")

    def __init__(self, call: Call[Outputs]) -> None:
        self._call = call
        self._callbacks: list[Callable[[Future], object]] = []

    def __await__(self) -> Generator[Any, None, Outputs]:
        return self._wait().__await__()

    async def _wait(self) -> Outputs:
        try:
            return await current_bridge().perform(lambda: self._call)
        except BaseException:
            self._call.cancel()
            raise

    def done(self) -> bool:
        return self._call.done()

    def cancel(self, msg: object = None) -> bool:
        """Ends the request unless it has ended, and tells whether it did.

        A queued request never reaches the driver; the result of a running one is thrown away.
        """
        return self._call.cancel()

    def cancelled(self) -> bool:
        return self._call.cancelled()

    def result(self, timeout: float | None = None) -> Outputs:
        """Blocks this thread for the outputs. After a `TimeoutError` here the request goes on."""
        self._block(timeout)
        return self._call.result()

    def exception(self, timeout: float | None = None) -> Exception | None:
        """Like `result`, but returns the request's error, or None."""
        self._block(timeout)
        try:
            self._call.result()
        except Exception as error:
            if self.cancelled():
                raise
            return error
        return None

    def _block(self, timeout: float | None) -> None:
        if not self._call.wait(timeout):
            raise TimeoutError(f"the request is not done after {timeout} s")

    def add_done_callback(self, callback: Callable[[Future], object]) -> None:
        """Has the caller's event loop call `callback(future)` when the request has ended."""
        context = contextvars.copy_context()

        def call_back() -> None:
            if callback in self._callbacks:
                self._callbacks.remove(callback)
                try:
                    context.run(callback, self)
                except Exception:
                    import logging

                    logging.getLogger("npuasync").exception("a done callback failed")

        current_bridge().watch(self._call, call_back)
        self._callbacks.append(callback)

    def remove_done_callback(self, callback: Callable[[Future], object]) -> int:
        """Returns how many times it had been added."""
        count = self._callbacks.count(callback)
        self._callbacks = [other for other in self._callbacks if other != callback]
        return count

    def __repr__(self) -> str:
        state = "cancelled" if self.cancelled() else "done" if self.done() else "pending"
        return f"<npuasync.Future {state}>"
