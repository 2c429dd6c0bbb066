"""Views as numpy arrays of whatever else users hold. The core takes plain arrays by itself."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from npuasync._errors import InputError

_PYTHON_NUMBERS = (bool, int, float, complex)
# For each kind of tensor, the kinds of Python number that it takes.
_LITERAL_KINDS = {"b": "b", "i": "iu", "u": "iu", "f": "iuf", "c": "iufc"}


def as_array(value: object, name: str, dtype: str) -> NDArray[Any]:
    """`value` as an array, without a copy where it has memory of its own."""
    try:
        array = _view(value)
        if _is_literal(value):
            return _adopt_dtype(array, np.dtype(dtype))
    except (BufferError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"input {name!r} takes a {dtype} array, and this {type(value).__name__} "
            f"cannot be read as one: {error}"
        ) from error
    # Floats that the core does not know: long double, and the types of ml_dtypes.
    if array.dtype.name.startswith(("float8", "float128", "bfloat")) and dtype.startswith("float"):
        return array.astype(dtype)
    return array


def _view(value: Any) -> NDArray[Any]:
    if isinstance(value, np.ndarray):
        if np.ma.is_masked(value):
            raise ValueError("it has masked values; say what they are with x.filled(...)")
        return np.asarray(value)
    if hasattr(value, "__dlpack__"):
        # torch will not export a tensor that requires a gradient.
        return np.from_dlpack(value.detach() if getattr(value, "requires_grad", False) else value)
    return np.asarray(memoryview(value) if isinstance(value, bytes) else value)


def _is_literal(value: object) -> bool:
    """Whether this is Python numbers in lists, which have no dtype of their own."""
    while isinstance(value, list | tuple | range):
        if not value:
            return True
        value = value[0]
    return type(value) in _PYTHON_NUMBERS


def _adopt_dtype(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if array.size and array.dtype.kind not in _LITERAL_KINDS[dtype.kind]:
        return array
    adopted = array.astype(dtype)
    if dtype.kind in "iu" and not np.array_equal(adopted, array):
        raise OverflowError(f"some values do not fit {dtype}")
    return adopted
