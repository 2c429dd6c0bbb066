"""A model in PyTorch's serialized NNAPI format."""

from collections.abc import Iterable
from typing import Any, final

import numpy as np


@final
class NnapiModel:
    """A blob with the weights that it refers to by number. All are copied at once.

    Each may be bytes or an array, whose elements count in C order.
    """

    __slots__ = ("_conversion", "blob", "buffers", "memories")

    def __init__(
        self, blob: Any, buffers: Iterable[Any] = (), memories: Iterable[Any] = ()
    ) -> None:
        self.blob = _packed("blob", blob)
        self.buffers = _all_packed("buffers", buffers)
        self.memories = _all_packed("memories", memories)
        # What only an archive tells: the inputs and the outputs that are NHWC in the blob alone,
        # whether float32 is relaxed, and the preference.
        self._conversion: tuple[list[list[int]], bool, int | None] = ([[], []], False, None)

    def __repr__(self) -> str:
        sources = f"{len(self.buffers)} buffers, {len(self.memories)} memories"
        return f"<npuasync.NnapiModel: {len(self.blob):,} bytes, {sources}>"


def _all_packed(name: str, items: Iterable[Any]) -> tuple[bytes, ...]:
    if isinstance(items, bytes | bytearray | memoryview | str | np.ndarray):
        raise TypeError(f"{name} must be a list of bytes or arrays, not one {type(items).__name__}")
    return tuple(_packed(f"{name}[{index}]", item) for index, item in enumerate(items))


def _packed(name: str, item: Any) -> bytes:
    if isinstance(item, bytes):
        return item
    # A quantized PyTorch tensor has no array form but that of its integers.
    if getattr(item, "is_quantized", False):
        item = item.int_repr()
    array = np.asarray(item.detach() if hasattr(item, "detach") else item)
    # A list has no dtype of its own, and numpy's guess is never NNAPI's.
    if array.dtype.kind not in "biuf" or isinstance(item, list | tuple | int | float):
        raise TypeError(f"{name} must be bytes or a numeric array, not {type(item).__name__}")
    return array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
