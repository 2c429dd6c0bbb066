"""What a model says of its inputs and outputs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from npuasync._errors import InputError


@dataclass(frozen=True, slots=True)
class Quantization:
    """real = (stored - zero_point) * scale.

    With an `axis`, `scale` and `zero_point` are tuples with one item for each index of it.
    """

    scale: float | tuple[float, ...]
    zero_point: int | tuple[int, ...]
    axis: int | None = None


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """One input or output.

    A free dimension is its name, or None. `shape` is None if even the rank is open.
    """

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...] | None
    quantization: Quantization | None = None

    def quantize(self, values: ArrayLike) -> NDArray[Any]:
        """Real values as this tensor stores them: rounded half to even, and clipped to its range.

        A float tensor stores them as they are, so one code path serves a model in both forms.
        """
        if self.quantization is None and self.dtype.kind in "fc":
            return np.asarray(values, self.dtype)
        real: NDArray[Any] = np.asarray(values, np.float32 if self.quantization else np.float64)
        if np.isnan(real).any():
            raise InputError(f"{self.name!r} is {self.dtype}, which cannot store NaN")
        scale, zero_point = self._parameters(real.ndim)
        with np.errstate(over="ignore"):
            steps = np.rint(real / scale) + zero_point
        if self.dtype.kind == "b":
            return np.asarray(steps, self.dtype)
        limits = np.iinfo(self.dtype)
        # The float nearest to the largest int64 lies above it.
        highest = min(limits.max, int(np.nextafter(limits.max + 1.0, 0)))
        return np.asarray(np.clip(steps, limits.min, highest)).astype(self.dtype)

    def dequantize(self, values: ArrayLike) -> NDArray[Any]:
        """Stored values as real ones, in float32. Without quantization they stay as they are."""
        stored = np.asarray(values)
        if self.quantization is None:
            return stored
        scale, zero_point = self._parameters(stored.ndim)
        return np.asarray((stored - zero_point).astype(np.float32) * scale)

    def _parameters(self, rank: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """The scale and zero point, shaped to broadcast."""
        quantization = self.quantization or Quantization(1.0, 0)
        shape: tuple[int, ...] = ()
        if quantization.axis is not None:
            shape = (-1,) + (1,) * (len(self.shape or range(rank)) - quantization.axis - 1)
        scale = np.asarray(quantization.scale, np.float32)
        return scale.reshape(shape), np.asarray(quantization.zero_point, np.int64).reshape(shape)


def spec_from_core(
    name: str,
    dtype: str,
    shape: list[int | str | None] | None,
    parameters: tuple[list[float], list[int], int | None] | None,
) -> TensorSpec:
    quantization = None
    match parameters:
        case ([scale], [zero_point], None):
            quantization = Quantization(scale, zero_point)
        case (scales, zero_points, axis):
            quantization = Quantization(tuple(scales), tuple(zero_points), axis)
    return TensorSpec(name, np.dtype(dtype), None if shape is None else tuple(shape), quantization)
