"""Runs of one session that each start from the state that the last has left."""

import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self, final

import numpy as np
from numpy.typing import NDArray

import npuasync
from npuasync._arrays import as_array
from npuasync._buffer import Buffer
from npuasync._core import Variables
from npuasync._errors import ClosedError, InputError
from npuasync._future import Outputs
from npuasync._loops.bridge import current_bridge
from npuasync._loops.tasks import acquire, library
from npuasync._specs import TensorSpec

# Past this, state stays in buffers, and the caller gets it read-only rather than as a copy.
_LARGEST_COPY = 256 << 10


class _Step(NamedTuple):
    arguments: tuple[Any, ...]
    variables: Variables | None
    # By input, where its next value is written.
    buffers: dict[str, Buffer]


@final
class Stream:
    """Made by `Session.stream`. A step that fails or is cancelled leaves the state as it was."""

    def __init__(
        self, session: npuasync.Session, state: Mapping[str, str], initial: Mapping[str, object]
    ) -> None:
        self._session, self._is_open = session, True
        self._links = [
            (_find(session.outputs, "output", made), _find(session.inputs, "input", taken))
            for made, taken in state.items()
        ]
        self._state: dict[str, NDArray[Any] | Buffer] = {
            taken.name: _starting(made, taken, initial) for made, taken in self._links
        }
        if len(self._state) < len(self._links):
            raise InputError("`state` feeds one input from several outputs")
        if unknown := [name for name in initial if name not in self._state]:
            raise InputError(f"`initial` has {unknown}, but the state is {list(self._state)}")
        self._names = [spec.name for spec in session.inputs if spec.name not in self._state]
        self._spares: dict[str, NDArray[Any] | Buffer] = {}
        self._variables = session._core.variables()
        self._task_lock: Any = None
        self._thread_lock = threading.Lock()

    @property
    def state(self) -> Outputs:
        """A copy of what the next step would get, by input. It can be another's `initial`."""
        return {name: np.array(value) for name, value in self._state.items()}

    async def run(
        self,
        inputs: object = (),
        *,
        timeout: float | None = None,
        priority: int = 0,
        out: Mapping[str, Buffer] | None = None,
    ) -> Outputs:
        """`Session.run`, without the inputs that are state. Concurrent steps run in call order."""
        lock = self._task_lock = self._task_lock or library().Lock()
        called = time.monotonic()
        await acquire(lock, timeout)
        try:
            step = self._prepare(inputs, out, _left(timeout, called), priority)
            return self._commit(
                step, await current_bridge().perform(self._session._enqueue, *step.arguments)
            )
        finally:
            lock.release()

    def run_sync(
        self,
        inputs: object = (),
        *,
        timeout: float | None = None,
        priority: int = 0,
        out: Mapping[str, Buffer] | None = None,
    ) -> Outputs:
        """`run` for plain threads."""
        called = time.monotonic()
        limit = -1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
        if not self._thread_lock.acquire(timeout=limit):
            raise TimeoutError
        try:
            step = self._prepare(inputs, out, _left(timeout, called), priority)
            return self._commit(step, self._session._enqueue(*step.arguments).join())
        finally:
            self._thread_lock.release()

    def _prepare(
        self, inputs: object, out: Mapping[str, Buffer] | None, timeout: float | None, priority: int
    ) -> _Step:
        if not self._is_open:
            raise ClosedError("the stream is closed")
        if not isinstance(out, Mapping | None) or any(
            made.name in (out or ()) for made, _ in self._links
        ):
            raise InputError("a step's `out` is a dict of buffers, for outputs that are not state")
        buffers, targets = {}, dict(out or {})
        for made, taken in self._links:
            is_wanted = out is not None or self._state[taken.name].nbytes > _LARGEST_COPY
            if is_wanted and _keeps_its_form(made, taken):
                buffers[taken.name] = targets[made.name] = self._spare(taken)
        variables, reject = self._variables and self._variables.next(), self._session._reject
        arguments = (
            self._with_state(inputs),
            targets or None,
            timeout,
            priority,
            False,
            reject,
            variables,
        )
        return _Step(arguments, variables, buffers)

    def _spare(self, taken: TensorSpec) -> Buffer:
        """Two buffers take turns, unless the caller or a cancelled step still holds one."""
        spare, state = self._spares.get(taken.name), self._state[taken.name]
        if not isinstance(state, Buffer):
            first = self._session.buffer(taken.name, state.shape)
            np.copyto(first.numpy(), state, "same_kind")
            self._state[taken.name] = first
        if not isinstance(spare, Buffer) or spare._is_held():
            spare = self._spares[taken.name] = self._session.buffer(taken.name, state.shape)
        return spare

    def _with_state(self, inputs: object) -> dict[str, object]:
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, tuple) else (inputs,)
            if len(values) != len(self._names):
                raise InputError(f"a step takes the inputs {self._names}, not {len(values)} values")
            inputs = dict(zip(self._names, values, strict=True))
        if carried := [name for name in self._state if name in inputs]:
            raise InputError(f"the stream carries {carried} itself; set them with `initial`")
        return {**inputs, **self._state}

    def _commit(self, step: _Step, outputs: Outputs) -> Outputs:
        if not self._is_open:
            return outputs
        state: dict[str, NDArray[Any] | Buffer] = {}
        for made, taken in self._links:
            array = outputs[made.name]
            if taken.name in step.buffers:
                state[taken.name], array.flags.writeable = step.buffers[taken.name], False
                self._spares[taken.name] = self._state[taken.name]
            else:
                state[taken.name] = _kept(array, made, taken)
        self._state, self._variables = state, step.variables
        return outputs

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_open, self._variables, self._spares = False, None, {}
        self._state = {**self.state}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.__exit__()


def _left(timeout: float | None, called: float) -> float | None:
    return None if timeout is None else timeout - (time.monotonic() - called)


def _keeps_its_form(made: TensorSpec, taken: TensorSpec) -> bool:
    """Free sizes could change from step to step, whatever their names."""
    is_fixed = made.shape is not None and all(isinstance(size, int) for size in made.shape)
    return is_fixed and replace(made, name=taken.name) == taken


def _find(specs: Sequence[TensorSpec], side: str, name: str) -> TensorSpec:
    for spec in specs:
        if spec.name == name:
            return spec
    names = [spec.name for spec in specs]
    raise InputError(f"`state` maps outputs to inputs, and {name!r} is none of the {side}s {names}")


def _starting(made: TensorSpec, taken: TensorSpec, initial: Mapping[str, object]) -> NDArray[Any]:
    kinds = {"f" if it.quantization else it.dtype.kind.replace("u", "i") for it in (made, taken)}
    if len(kinds) > 1:
        raise InputError(
            f"output {made.name!r} is {made.dtype}, but input {taken.name!r} takes {taken.dtype}"
        )
    if taken.name in initial:
        return as_array(initial[taken.name], taken.name, taken.dtype.name).copy()
    if taken.shape is None:
        raise InputError(f"input {taken.name!r} has no rank, so it needs a value in `initial`")
    return taken.quantize(np.zeros([size if isinstance(size, int) else 1 for size in taken.shape]))


def _kept(array: NDArray[Any], made: TensorSpec, taken: TensorSpec) -> NDArray[Any]:
    """The caller gets `array` too, and must not be able to change the state through it."""
    # Converters often quantize the two ends of a state differently.
    if made.quantization != taken.quantization or (made.quantization and made.dtype != taken.dtype):
        return taken.quantize(made.dequantize(array))
    if array.nbytes <= _LARGEST_COPY:
        return array.copy()
    array.flags.writeable = False
    return array
