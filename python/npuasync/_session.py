"""A compiled model, and the ways to run it."""

import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Literal, Self, final

from npuasync._buffer import Buffer, Out, allocate
from npuasync._core import Call
from npuasync._core import Session as Core
from npuasync._errors import InputError
from npuasync._future import Future, Outputs
from npuasync._loops.bridge import current_bridge
from npuasync._map import Source, mapping
from npuasync._options import (
    Batching,
    Performance,
    StrPath,
    absolute,
    check_count,
    check_performance,
)
from npuasync._placement import Placement, placement_from_core
from npuasync._profile import Profile
from npuasync._specs import TensorSpec, spec_from_core
from npuasync._stats import Stats, stats_from_core
from npuasync._stream import Stream

_CONCURRENCY_OF_SMALL_ITEMS = 16


@final
class Session:
    """A model on a device, made by `compile`. Any number of loops and threads may share it."""

    __slots__ = ("__weakref__", "_core", "_enqueue", "_inputs", "_load_time", "_outputs", "_reject")

    def __init__(self, core: Core, *, reject: bool, started: float) -> None:
        self._load_time = time.monotonic() - started
        self._core = core
        self._enqueue = core.enqueue
        self._reject = reject
        self._inputs = tuple(spec_from_core(*spec) for spec in core.inputs)
        self._outputs = tuple(spec_from_core(*spec) for spec in core.outputs)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._outputs

    @property
    def device(self) -> str:
        """The id of the device that really runs the model."""
        return self._core.device

    @property
    def placement(self) -> Placement:
        """Where each node runs, for the shapes that were compiled last. It prints as a table."""
        return placement_from_core(self._core.placement)

    @property
    def cache_state(self) -> Literal["hit", "miss", "rebuilt", "off"]:
        """Whether the last compile was restored, saved, saved over an unfit one, or not cached."""
        return self._core.cache_state

    @property
    def load_time(self) -> float:
        """The seconds that `compile` took."""
        return self._load_time

    @property
    def batching(self) -> Batching | None:
        """The `batching` in force, with the axes that were found."""
        axes, max_size, max_wait = self._core.batching or ({}, 1, 0)
        return Batching(max_size, max_wait, axes) if axes else None

    def stats(self) -> Stats:
        return stats_from_core(self._core.stats())

    def profile(self) -> Profile:
        """Records the spans of each request in a `with` block."""
        return Profile(self._core)

    async def run(
        self, inputs: object, *, timeout: float | None = None, priority: int = 0, out: Out = None
    ) -> Outputs:
        """Runs the model, and returns arrays that are the caller's for good.

        `inputs` is a mapping, a tuple with one item for each input, or the value of the only
        input. They must stay unchanged until this returns or raises. A higher `priority` goes
        first, among all sessions on the device. `out` gives buffers for outputs, whose arrays
        then lie in those.

        When cancelled, or after `timeout` seconds, it raises at once. A request that was still
        queued then never reaches the driver.
        """
        return await current_bridge().perform(
            self._enqueue, inputs, out, timeout, priority, False, self._reject
        )

    def run_sync(
        self, inputs: object, *, timeout: float | None = None, priority: int = 0, out: Out = None
    ) -> Outputs:
        """`run` for plain threads, through the same queue. Ctrl-C cancels the request."""
        return self._enqueue(inputs, out, timeout, priority, False, self._reject).join()

    def submit(
        self, inputs: object, *, timeout: float | None = None, priority: int = 0, out: Out = None
    ) -> Future:
        """Queues a copy of the inputs at once, so the caller may reuse them on the next line.

        It never waits: a full queue raises `OverloadedError`.
        """
        return Future(self._enqueue(inputs, out, timeout, priority, True, True))

    def map(
        self,
        source: Source,
        *,
        concurrency: int | None = None,
        ordered: bool = True,
        timeout: float | None = None,
        priority: int = 0,
    ) -> AbstractAsyncContextManager[AsyncIterator[Outputs]]:
        """Runs each item of `source`: `async with session.map(frames) as results`.

        Each item is copied before the next is asked for. A plain iterable is read on a thread of
        its own, so it may block. An error, or leaving the block, cancels the rest.

        Args:
            concurrency: The most items that are read and not yet yielded. By default, enough to
                keep the device busy.
            ordered: With False, results come as they are ready, each with its item's `index`.
            timeout: For each item, from when it is read.
        """
        if isinstance(source, Mapping):
            raise TypeError("map takes an iterable of requests, and a mapping is one request")
        least = 2 * self._core.capacity if concurrency is None else concurrency
        check_count("concurrency", least)
        most = concurrency or max(least, _CONCURRENCY_OF_SMALL_ITEMS)

        def enqueue(item: object) -> Call[Outputs]:
            return self._enqueue(item, None, timeout, priority, True, False)

        return mapping(enqueue, source, (least, most), ordered)

    def stream(
        self, state: Mapping[str, str] | None = None, initial: Mapping[str, object] | None = None
    ) -> Stream:
        """For runs that carry state, which no other stream or run sees. Use it in a `with`.

        Args:
            state: For each output that is state, the input that takes it in the next step. A
                TFLite model's variables are carried as well.
            initial: Values for those inputs. By default they are zeros, with free dimensions of 1.
        """
        return Stream(self, state or {}, initial or {})

    def buffer(self, name: str, shape: Sequence[int] | None = None) -> Buffer:
        """Zeroed memory for an input or output, which the device uses in place.

        `shape` is needed where the model leaves a size free.
        """
        for spec in (specs := self._inputs + self._outputs):
            if spec.name == name:
                return allocate(self._core, spec, shape)
        raise InputError(f"{name!r} is none of {[spec.name for spec in specs]}")

    async def export(self, path: StrPath) -> None:
        """Writes one file with the portable model, the options and all that is compiled.

        When cancelled it raises at once, and the file is still written, whole or not at all.
        """
        await current_bridge().perform(self._core.export, absolute(path), False)

    def export_sync(self, path: StrPath) -> None:
        """`export` for plain threads."""
        self._core.export(absolute(path), False).join()

    async def set_performance(self, mode: Performance) -> None:
        """Changes the `performance` of a session on QNN. On the CPU it does nothing.

        NNAPI and NNRt compile the mode in, and raise `UnsupportedError`.
        """
        await current_bridge().perform(self._core.set_performance, check_performance(mode))

    def set_performance_sync(self, mode: Performance) -> None:
        """`set_performance` for plain threads."""
        self._core.set_performance(check_performance(mode)).join()

    async def aclose(self) -> None:
        """Refuses new requests, lets accepted ones finish, and frees every handle.

        When cancelled, queued requests get `ClosedError`, and the handles are freed as soon as
        the running ones end.
        """
        closing = self._core.close()
        try:
            await current_bridge().perform(lambda: closing)
        except BaseException:
            closing.cancel()
            raise

    def close(self) -> None:
        """`aclose` for plain threads."""
        self._core.close().join()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not self._abandon(kind):
            await self.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not self._abandon(kind):
            self.close()

    def _abandon(self, raised: type[BaseException] | None) -> bool:
        """A cancellation or Ctrl-C comes only once, so it must not be followed by a wait."""
        is_stopping = raised is not None and not issubclass(raised, Exception)
        if is_stopping:
            self._core.close().cancel()
        return is_stopping

    def __repr__(self) -> str:
        inputs, outputs = ([spec.name for spec in specs] for specs in (self.inputs, self.outputs))
        return f"<npuasync.Session on {self.device}: {inputs} -> {outputs}>"
