"""Runs of one session that each start from the state that the last has left."""

import threading
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, final

import numpy as np
from numpy.typing import NDArray

from npuasync._arrays import as_array
from npuasync._bridges import current_bridge
from npuasync._errors import ClosedError, InputError
from npuasync._future import Outputs
from npuasync._specs import TensorSpec
from npuasync._tasks import acquire, library

if TYPE_CHECKING:
    from npuasync._core import Variables
    from npuasync._session import Session

# Past this, the caller gets an array of state read-only rather than as a copy.
_LARGEST_COPY = 256 << 10


@final
class Stream:
    """Made by `Session.stream`. A step that fails or is cancelled leaves the state as it was."""

    def __init__(
        self, session: "Session", state: Mapping[str, str], initial: Mapping[str, object]
    ) -> None:
        self._session, self._is_open = session, True
        self._links = [
            (_find(session.outputs, "output", made), _find(session.inputs, "input", taken))
            for made, taken in state.items()
        ]
        self._state = {taken.name: _starting(made, taken, initial) for made, taken in self._links}
        if len(self._state) < len(self._links):
            raise InputError("`state` feeds one input from several outputs")
        if unknown := [name for name in initial if name not in self._state]:
            raise InputError(f"`initial` has {unknown}, but the state is {list(self._state)}")
        self._names = [spec.name for spec in session.inputs if spec.name not in self._state]
        self._variables = session._core.variables()
        self._task_lock: Any = None
        self._thread_lock = threading.Lock()

    @property
    def state(self) -> Outputs:
        """A copy of what the next step would get, by input. It can be another's `initial`."""
        return {name: array.copy() for name, array in self._state.items()}

    async def run(
        self, inputs: object = (), *, timeout: float | None = None, priority: int = 0
    ) -> Outputs:
        """`Session.run`, without the inputs that are state. Concurrent steps run in call order."""
        lock = self._task_lock = self._task_lock or library().Lock()
        called = time.monotonic()
        await acquire(lock, timeout)
        try:
            step, arguments = self._prepare(inputs, timeout, called, priority)
            return self._commit(
                step, await current_bridge().perform(self._session._enqueue, *arguments)
            )
        finally:
            lock.release()

    def run_sync(
        self, inputs: object = (), *, timeout: float | None = None, priority: int = 0
    ) -> Outputs:
        """`run` for plain threads."""
        called = time.monotonic()
        limit = -1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
        if not self._thread_lock.acquire(timeout=limit):
            raise TimeoutError
        try:
            step, arguments = self._prepare(inputs, timeout, called, priority)
            return self._commit(step, self._session._enqueue(*arguments).join())
        finally:
            self._thread_lock.release()

    def _prepare(
        self, inputs: object, timeout: float | None, called: float, priority: int
    ) -> "tuple[Variables | None, tuple[Any, ...]]":
        if not self._is_open:
            raise ClosedError("the stream is closed")
        step = self._variables and self._variables.next()
        left = None if timeout is None else timeout - (time.monotonic() - called)
        return step, (self._with_state(inputs), left, priority, False, self._session._reject, step)

    def _with_state(self, inputs: object) -> dict[str, object]:
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, tuple) else (inputs,)
            if len(values) != len(self._names):
                raise InputError(f"a step takes the inputs {self._names}, not {len(values)} values")
            inputs = dict(zip(self._names, values, strict=True))
        if carried := [name for name in self._state if name in inputs]:
            raise InputError(f"the stream carries {carried} itself; set them with `initial`")
        return {**inputs, **self._state}

    def _commit(self, step: "Variables | None", outputs: Outputs) -> Outputs:
        if self._is_open:
            kept = {
                taken.name: _kept(outputs[made.name], made, taken) for made, taken in self._links
            }
            self._state, self._variables = kept, step
        return outputs

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_open, self._variables = False, None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.__exit__()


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
