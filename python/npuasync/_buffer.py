"""Memory that a device uses in place."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, Self, final

import numpy as np
from numpy.typing import DTypeLike, NDArray

from npuasync import _core
from npuasync._errors import InputError
from npuasync._loops.bridge import current_bridge
from npuasync._options import check_count

if TYPE_CHECKING:
    from npuasync._specs import TensorSpec

_LARGEST_OFFSET = 2**62
_DLPACK_CPU = (1, 0)


class HasDescriptor(Protocol):
    def fileno(self) -> int: ...


@final
class Buffer(_core.Buffer):
    """A tensor in memory that devices and other processes can map. Pass it in `inputs` or `out`.

    `Session.buffer` and `from_fd` make one. It serves any session, and outlives its own.
    """

    __slots__ = ("__weakref__", "_dtype", "_shape")

    def __init__(self, _source: object, dtype: str, shape: Sequence[int], /) -> None:
        self._dtype, self._shape = np.dtype(dtype), tuple(shape)

    @classmethod
    def from_fd(
        cls, fd: int | HasDescriptor, shape: Sequence[int], dtype: DTypeLike, *, offset: int = 0
    ) -> Self:
        """Maps a packed tensor from a dma-buf, a memfd or a file. `fd` stays yours to close."""
        check_count("offset", offset, _LARGEST_OFFSET, least=0)
        if not np.dtype(dtype).isnative:
            raise InputError(f"a buffer holds numbers in this machine's byte order, not {dtype}")
        number = fd if isinstance(fd, int) else fd.fileno()
        return cls((number, offset), np.dtype(dtype).name, _sizes(shape))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def nbytes(self) -> int:
        return math.prod(self._shape) * self._dtype.itemsize

    async def wait(self) -> None:
        """Returns once no request holds it. Cancelling the wait affects no request."""
        await current_bridge().perform(self._idle)

    def wait_sync(self) -> None:
        """`wait` for plain threads."""
        self._idle().join()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> object:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<npuasync.Buffer {self._dtype} {self._shape}>"


type Out = Mapping[str, Buffer] | tuple[Buffer, ...] | Buffer | None


def allocate(core: _core.Session, spec: TensorSpec, shape: Sequence[int] | None) -> Buffer:
    if shape is None:
        shape = [size for size in spec.shape or () if isinstance(size, int)]
        if spec.shape is None or len(shape) < len(spec.shape):
            raise InputError(f"{spec.name!r} has the shape {spec.shape}; say which sizes it gets")
    return Buffer(core, spec.dtype.name, _sizes(shape))


def _sizes(shape: Sequence[int]) -> list[int]:
    for size in shape:
        check_count("a size in shape", size, least=0)
    return [int(size) for size in shape]
