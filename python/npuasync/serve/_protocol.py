"""The messages of the Open Inference Protocol, with its binary tensor extension."""

import functools
import json
import math
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np
import orjson
from msgspec import Meta, Struct
from numpy.typing import NDArray

from npuasync import InputError, TensorSpec

VERSION = "1"
# As in Triton, 1 is the highest level. A request that names none has this one.
_DEFAULT_LEVEL = 100
_MOST_AXES = 32

_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
_DATATYPES = {dtype: name for name, dtype in _DTYPES.items()}

_Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class _TensorParameters(Struct, frozen=True, gc=False):
    binary_data_size: _Count | None = None
    binary_data: bool | None = None
    classification: Any = None
    shared_memory_region: Any = None


class _Input(Struct, gc=False):
    name: str
    shape: Annotated[list[_Count], Meta(max_length=_MOST_AXES)]
    datatype: str
    data: list[Any] | None = None
    parameters: _TensorParameters | None = None


class _Output(Struct, gc=False):
    name: str
    parameters: _TensorParameters | None = None


class _Parameters(Struct, frozen=True, gc=False):
    priority: _Count = 0
    # In microseconds.
    timeout: _Count = 0
    binary_data_output: bool = False
    sequence_id: Any = None


class _Header(Struct, gc=False):
    inputs: list[_Input]
    id: str | None = None
    outputs: list[_Output] | None = None
    parameters: _Parameters | None = None


_decode = msgspec.json.Decoder(_Header).decode
_NO_PARAMETERS = _Parameters()
_NO_TENSOR_PARAMETERS = _TensorParameters()


def describe(spec: TensorSpec) -> dict[str, Any]:
    """A tensor whose rank is open has the shape [-1]."""
    if spec.dtype not in _DATATYPES:
        raise ValueError(f"{spec.name!r} is {spec.dtype}, which the protocol lacks")
    sizes = [None] if spec.shape is None else spec.shape
    described: dict[str, Any] = {
        "name": spec.name,
        "datatype": _DATATYPES[spec.dtype],
        "shape": [size if isinstance(size, int) else -1 for size in sizes],
    }
    if (stored := spec.quantization) and stored.axis is None:
        described["parameters"] = {"scale": stored.scale, "zero_point": stored.zero_point}
    return described


class Inference:
    """One request. Whatever is wrong with it is an `InputError`."""

    __slots__ = ("_id", "_is_binary", "inputs", "priority", "timeout")

    def __init__(
        self, body: bytes, header_length: int | None, outputs: Mapping[str, object]
    ) -> None:
        """`outputs` has the model's by name."""
        end = len(body) if header_length is None else header_length
        if end > len(body):
            raise InputError(f"the body has {len(body)} bytes, and its JSON is said to take {end}")
        header = _read_header(body[:end])
        parameters = header.parameters or _NO_PARAMETERS
        if parameters.sequence_id:
            raise InputError("sequences are not supported; send a model's state as inputs")
        self._id = header.id
        self.priority = _DEFAULT_LEVEL - (parameters.priority or _DEFAULT_LEVEL)
        self.timeout = parameters.timeout / 1e6 or None
        self.inputs: dict[str, NDArray[Any]] = {}
        for tensor in header.inputs:
            try:
                if tensor.name in self.inputs:
                    raise ValueError("it is given twice")
                self.inputs[tensor.name], end = _read_tensor(tensor, body, end)
            except (ValueError, OverflowError) as error:
                raise InputError(f"input {tensor.name!r}: {error}") from None
        if end != len(body):
            raise InputError(f"{len(body) - end} bytes follow the data of the last input")
        self._is_binary = dict.fromkeys(
            () if header.outputs else outputs, parameters.binary_data_output
        )
        for output in header.outputs or ():
            wish = output.parameters or _NO_TENSOR_PARAMETERS
            if output.name not in outputs:
                raise InputError(f"output {output.name!r} is none of {list(outputs)}")
            if wish.classification or wish.shared_memory_region:
                raise InputError("classification and shared memory are not supported")
            self._is_binary[output.name] = (
                parameters.binary_data_output if wish.binary_data is None else wish.binary_data
            )

    def answer(self, model: str, outputs: Mapping[str, NDArray[Any]]) -> tuple[bytes, int | None]:
        """The body, and the length of its JSON if binary data follows that."""
        tensors, parts = [], []
        for name, is_binary in self._is_binary.items():
            array = outputs[name]
            tensor: dict[str, Any] = {
                "name": name,
                "datatype": _DATATYPES[array.dtype],
                "shape": array.shape,
            }
            if is_binary:
                tensor["parameters"] = {"binary_data_size": array.nbytes}
                parts.append(array.ravel().data)
            else:
                tensor["data"] = _as_json(array.ravel())
            tensors.append(tensor)
        message = {"model_name": model, "model_version": VERSION, "outputs": tensors}
        if self._id is not None:
            message["id"] = self._id
        header = orjson.dumps(message, option=orjson.OPT_SERIALIZE_NUMPY)
        return (b"".join([header, *parts]), len(header)) if parts else (header, None)


def _read_header(text: bytes) -> _Header:
    try:
        try:
            return _decode(text)
        except msgspec.DecodeError:
            # JSON has no such numbers, but clients write them so.
            if b"NaN" not in text and b"Infinity" not in text:
                raise
            return msgspec.convert(json.loads(text), _Header)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the request is no valid inference request: {error}") from None


def _read_tensor(tensor: _Input, body: bytes, start: int) -> tuple[NDArray[Any], int]:
    """Also returns where the next binary data starts."""
    dtype, count = _DTYPES.get(tensor.datatype), math.prod(tensor.shape)
    if dtype is None:
        raise ValueError(f"the datatype {tensor.datatype!r} is none of {list(_DTYPES)}")
    size = (tensor.parameters or _NO_TENSOR_PARAMETERS).binary_data_size
    if (size is None) == (tensor.data is None):
        raise ValueError("it needs either `data` or the parameter `binary_data_size`")
    if size is None:
        return _from_json(tensor.data, dtype, tensor.shape), start
    if size != count * dtype.itemsize:
        wanted = count * dtype.itemsize
        raise ValueError(f"{tensor.datatype} {tensor.shape} takes {wanted} bytes, not {size}")
    if start + size > len(body):
        raise ValueError("the body ends inside its data; is Inference-Header-Content-Length set?")
    return np.ndarray(tensor.shape, dtype, body, start), start + size


def _from_json(data: Any, dtype: np.dtype[Any], shape: list[int]) -> NDArray[Any]:
    """Flat, or nested as its shape is."""
    depth = len(shape) if data and isinstance(data[0], list) else 1
    with np.errstate(over="ignore"):
        array = np.array(msgspec.convert(data, _list_type(dtype, max(depth, 1))), dtype)
    if array.size != math.prod(shape) or (depth > 1 and list(array.shape) != shape):
        raise ValueError(f"its data has shape {list(array.shape)}, which is not {shape}")
    return array.reshape(shape)


@functools.cache
def _list_type(dtype: np.dtype[Any], depth: int) -> Any:
    """numpy alone would take text for numbers, and cut floats down to integers."""
    item: Any = bool if dtype.kind == "b" else float
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        item = Annotated[int, Meta(ge=limits.min, le=limits.max if limits.bits < 64 else None)]
    for _ in range(depth):
        item = list[item]
    return item


def _as_json(values: NDArray[Any]) -> object:
    """orjson would write null for what is not finite."""
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        return orjson.Fragment(json.dumps(values.tolist()))
    return values
