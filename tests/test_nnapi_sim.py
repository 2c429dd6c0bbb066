"""The simulator refuses what Android's runtime does, and notices what that leaves to callers."""

import ctypes
import mmap
import tempfile
from ctypes import byref, c_float, c_int32, c_size_t, c_uint32, c_void_p

import numpy as np
import pytest

UNEXPECTED_NULL, BAD_DATA, BAD_STATE = 3, 4, 6
SIZE = 64


class OperandType(ctypes.Structure):
    _fields_ = (
        ("code", c_int32),
        ("rank", c_uint32),
        ("dims", c_void_p),
        ("scale", c_float),
        ("zero", c_int32),
    )


def indices(*numbers):
    return len(numbers), (c_uint32 * len(numbers))(*numbers)


def buffer(array):
    return c_void_p(array.ctypes.data), c_size_t(array.nbytes)


class Client:
    """Builds y = x + constant, and frees what is left in the end."""

    def __init__(self, path):
        self.library, self.made = ctypes.CDLL(path), []
        self.dims = np.uint32([SIZE])
        self.constant, self.x, self.y = (
            np.ones(SIZE, "f"),
            np.arange(SIZE, dtype="f"),
            np.zeros(SIZE, "f"),
        )

    def __getattr__(self, name):
        return getattr(self.library, f"ANeuralNetworks{name}")

    def create(self, function, *arguments, kind=None):
        handle = c_void_p()
        assert getattr(self, function)(*arguments, byref(handle)) == 0
        self.made.append((kind or function.split("_")[0], handle))
        return handle

    def floats(self, code=3):
        return byref(OperandType(code, 1, self.dims.ctypes.data))

    def draft(self):
        model = self.create("Model_create")
        for operand in (self.floats(), self.floats(), byref(OperandType(1)), self.floats()):
            assert self.Model_addOperand(model, operand) == 0
        assert self.Model_setOperandValue(model, 1, *buffer(self.constant)) == 0
        assert self.Model_setOperandValue(model, 2, bytes(4), c_size_t(4)) == 0
        assert self.Model_identifyInputsAndOutputs(model, *indices(0), *indices(3)) == 0
        return model

    def model(self):
        model = self.draft()
        assert self.Model_addOperation(model, 0, *indices(0, 1, 2), *indices(3)) == 0
        assert self.Model_finish(model) == 0
        return model

    def execution(self):
        compilation = self.create("Compilation_create", self.model())
        assert self.Compilation_finish(compilation) == 0
        return self.create("Execution_create", compilation)

    def bound(self, output=None):
        execution = self.execution()
        assert self.Execution_setInput(execution, 0, None, *buffer(self.x)) == 0
        assert (
            self.Execution_setOutput(
                execution, 0, None, *buffer(self.y if output is None else output)
            )
            == 0
        )
        return execution

    def free(self, index=-1):
        kind, handle = self.made.pop(index)
        getattr(self, f"{kind}_free")(handle)


@pytest.fixture
def client(nnapi):
    client = Client(nnapi)
    yield client
    while client.made:
        client.free()


def test_the_states_of_a_model(client):
    model, unused = client.draft(), c_void_p()
    assert client.Model_addOperand(None, client.floats()) == UNEXPECTED_NULL
    assert client.Model_addOperand(model, client.floats(code=99)) == BAD_DATA
    assert client.Model_setOperandValue(model, 2, bytes(8), c_size_t(8)) == BAD_DATA
    for inputs in ((0, 1), (0, 1, 9), (0, 2, 2)):
        assert client.Model_addOperation(model, 0, *indices(*inputs), *indices(3)) == BAD_DATA
    assert client.Compilation_create(model, byref(unused)) == BAD_STATE
    assert client.Model_finish(model) == BAD_DATA
    finished = client.model()
    assert (
        client.Model_finish(finished)
        == client.Model_addOperand(finished, client.floats())
        == BAD_STATE
    )


def test_the_states_of_a_compilation(client):
    compilation, unused = client.create("Compilation_create", client.model()), c_void_p()
    assert client.Execution_create(compilation, byref(unused)) == BAD_STATE
    assert client.Compilation_setTimeout(compilation, ctypes.c_uint64(1)) == BAD_DATA
    assert client.Compilation_setPriority(compilation, 95) == BAD_DATA
    assert client.Compilation_finish(compilation) == 0
    assert (
        client.Compilation_finish(compilation)
        == client.Compilation_setPreference(compilation, 0)
        == BAD_STATE
    )


def test_the_states_of_an_execution(client):
    unbound, rank = client.execution(), c_uint32()
    assert client.Execution_setInput(unbound, 0, None, *buffer(client.x[1:])) == BAD_DATA
    assert [client.Execution_compute(unbound) for _ in range(2)] == [BAD_DATA, BAD_STATE]
    execution = client.bound()
    assert client.Execution_setInput(execution, 0, None, *buffer(client.x)) == BAD_STATE
    assert client.Execution_getOutputOperandRank(execution, 0, byref(rank)) == BAD_STATE
    assert client.Event_wait(client.create("Execution_startCompute", execution, kind="Event")) == 0
    np.testing.assert_array_equal(client.y, client.x + 1)
    assert client.Execution_compute(execution) == BAD_STATE


def test_an_output_in_a_memory(client):
    with tempfile.TemporaryFile() as file:
        file.truncate(4 * SIZE)
        memory = client.create(
            "Memory_createFromFd",
            c_size_t(4 * SIZE),
            mmap.PROT_READ | mmap.PROT_WRITE,
            file.fileno(),
            c_size_t(0),
        )
        execution = client.execution()
        assert client.Execution_setInput(execution, 0, None, *buffer(client.x)) == 0
        for offset, status in ((4, BAD_DATA), (0, 0)):
            assert (
                client.Execution_setOutputFromMemory(
                    execution, 0, None, memory, c_size_t(offset), c_size_t(4 * SIZE)
                )
                == status
            )
        assert client.Execution_compute(execution) == 0
        np.testing.assert_array_equal(np.fromfile(file, "f"), client.x + 1)


def changed_constant(client):
    execution = client.bound()
    client.constant[0] = 2
    client.Execution_compute(execution)


def model_freed_first(client):
    client.execution()
    client.free(0)


def stale_handle(client):
    model = client.draft()
    client.free()
    client.Model_finish(model)


def memory_from(length, offset):
    def create(client):
        with tempfile.TemporaryFile() as file:
            file.truncate(mmap.PAGESIZE)
            client.Memory_createFromFd(
                c_size_t(length), mmap.PROT_READ, file.fileno(), c_size_t(offset), byref(c_void_p())
            )

    return create


BREACHES = {
    "stays alive and unchanged": changed_constant,
    "freed after all that uses it": model_freed_first,
    "is live": stale_handle,
    "overlaps nothing": lambda it: it.Execution_compute(it.bound(output=it.x)),
    "has the model's type": lambda it: it.Execution_setInput(
        it.execution(), 0, it.floats(code=4), *buffer(it.x)
    ),
    "aligned to its elements": lambda it: it.Execution_setInput(
        it.execution(), 0, None, *buffer(np.zeros(4 * SIZE + 1, "B")[1:])
    ),
    "page aligned": memory_from(8, 8),
    "fits its file": memory_from(1 << 20, 0),
}


@pytest.mark.parametrize("rule", BREACHES)
def test_a_broken_contract_is_noticed(sim, rule, capfd):
    client = Client(sim.path)
    BREACHES[rule](client)
    while client.made:
        client.free()
    assert sim["violations"] == 1
    assert rule in capfd.readouterr().err
    sim["violations"] = 0
