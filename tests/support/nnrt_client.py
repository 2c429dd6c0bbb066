"""NNRt's C API through ctypes, for any library that has it."""

import ctypes
from ctypes import byref, c_size_t, c_uint32, c_void_p

import numpy as np

DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
DATA_TYPES = {name: code for code, name in enumerate(DTYPES.split(), 1)}


class Indices(ctypes.Structure):
    _fields_ = (("data", ctypes.POINTER(c_uint32)), ("size", c_uint32))


def indices(numbers):
    return byref(Indices((c_uint32 * len(numbers))(*numbers) if numbers else None, len(numbers)))


class Client:
    """It destroys what it has made, in reverse."""

    def __init__(self, path):
        self.library, self.made = ctypes.CDLL(path), []

    def __getattr__(self, name):
        return getattr(self.library, f"OH_NN{name}")

    def create(self, function, *arguments, kind=None):
        getattr(self, function).restype = c_void_p
        if handle := c_void_p(getattr(self, function)(*arguments)):
            self.made.append((kind or function.split("_")[0], handle))
        return handle

    def close(self):
        while self.made:
            kind, handle = self.made.pop()
            getattr(self, f"{kind}_Destroy")(byref(handle))

    def new_model(self):
        self.model, self.count = self.create("Model_Construct"), 0

    def descriptor(self, dtype, shape):
        handle = self.create("TensorDesc_Create")
        assert self.TensorDesc_SetDataType(handle, DATA_TYPES[dtype]) == 0
        if shape:
            assert (
                self.TensorDesc_SetShape(
                    handle, (ctypes.c_int32 * len(shape))(*shape), c_size_t(len(shape))
                )
                == 0
            )
        return handle

    def tensor(self, shape, dtype="float32", value=None, kind=0):
        assert self.Model_AddTensorToModel(self.model, self.descriptor(dtype, shape)) == 0
        assert self.Model_SetTensorType(self.model, self.count, kind) == 0
        if value is not None:
            data = np.full(shape, value).astype(dtype).tobytes()
            assert self.Model_SetTensorData(self.model, self.count, data, c_size_t(len(data))) == 0
        self.count += 1
        return self.count - 1

    def add(self, code, parameters, inputs, outputs):
        return self.Model_AddOperation(
            self.model, code, *map(indices, (parameters, inputs, outputs))
        )

    def finish(self, inputs, outputs):
        assert (
            self.Model_SpecifyInputsAndOutputs(self.model, indices(inputs), indices(outputs)) == 0
        )
        return self.Model_Finish(self.model)

    def adder(self, addend, shape=(4,)):
        """A finished model of y = x + addend."""
        self.new_model()
        x, constant, y = self.tensor(shape), self.tensor((1,), value=addend), self.tensor(shape)
        assert self.add(1, [], [x, constant], [y]) == self.finish([x], [y]) == 0
        return self.create("Compilation_Construct", self.model)

    def run(self, compilation, x, room=1024):
        """The status, and the output in the shape that it has afterwards."""
        executor, tensors = self.create("Executor_Construct", compilation), []
        for side in ("Input", "Output"):
            given = self.create(
                f"Executor_Create{side}TensorDesc", executor, c_size_t(0), kind="TensorDesc"
            )
            if side == "Input":
                self.TensorDesc_SetShape(given, np.int32(x.shape).tobytes(), c_size_t(x.ndim))
            tensors.append(
                self.create(
                    "Tensor_CreateWithSize",
                    c_size_t(0),
                    given,
                    c_size_t(1024 if side == "Input" else room),
                )
            )
        self.Tensor_GetDataBuffer.restype = self.Tensor_GetTensorDesc.restype = c_void_p
        ctypes.memmove(self.Tensor_GetDataBuffer(tensors[0]), x.tobytes(), x.nbytes)
        if status := self.Executor_RunSync(
            executor, byref(tensors[0]), c_size_t(1), byref(tensors[1]), c_size_t(1)
        ):
            return status, None
        sizes, rank = ctypes.POINTER(ctypes.c_int32)(), c_size_t()
        self.TensorDesc_GetShape(
            c_void_p(self.Tensor_GetTensorDesc(tensors[1])), byref(sizes), byref(rank)
        )
        shape = sizes[: rank.value]
        data = ctypes.string_at(self.Tensor_GetDataBuffer(tensors[1]), 4 * int(np.prod(shape)))
        return 0, np.frombuffer(data, "f").reshape(shape).tolist()
