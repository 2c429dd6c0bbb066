"""A compiled model, and the ways to run it."""

from typing import Literal, Self, final

from npuasync import _core
from npuasync._bridges import current_bridge
from npuasync._future import Future, Outputs
from npuasync._options import StrPath, absolute
from npuasync._placement import Placement, placement_from_core
from npuasync._specs import TensorSpec, spec_from_core


@final
class Session:
    """A model on a device, made by `compile`. Any number of loops and threads may share it."""

    __slots__ = ("__weakref__", "_core", "_enqueue", "_inputs", "_outputs", "_reject")

    def __init__(self, core: _core.Session, *, reject: bool) -> None:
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

    async def run(self, inputs: object, *, timeout: float | None = None) -> Outputs:
        """Runs the model, and returns arrays that are the caller's for good.

        `inputs` is a mapping, a tuple with one item for each input, or the value of the only
        input. They must stay unchanged until this returns or raises.

        When cancelled, or after `timeout` seconds, it raises at once. A request that was still
        queued then never reaches the driver.
        """
        return await current_bridge().perform(self._enqueue, inputs, timeout, False, self._reject)

    def run_sync(self, inputs: object, *, timeout: float | None = None) -> Outputs:
        """`run` for plain threads, through the same queue. Ctrl-C cancels the request."""
        return self._enqueue(inputs, timeout, False, self._reject).join()

    def submit(self, inputs: object, *, timeout: float | None = None) -> Future:
        """Queues a copy of the inputs at once, so the caller may reuse them on the next line.

        It never waits: a full queue raises `OverloadedError`.
        """
        return Future(self._enqueue(inputs, timeout, True, True))

    async def export(self, path: StrPath) -> None:
        """Writes one file with the portable model, the options and all that is compiled.

        When cancelled it raises at once, and the file is still written, whole or not at all.
        """
        await current_bridge().perform(self._core.export, absolute(path), False)

    def export_sync(self, path: StrPath) -> None:
        """`export` for plain threads."""
        self._core.export(absolute(path), False).join()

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

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        inputs, outputs = ([spec.name for spec in specs] for specs in (self.inputs, self.outputs))
        return f"<npuasync.Session on {self.device}: {inputs} -> {outputs}>"
