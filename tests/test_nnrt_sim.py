"""The simulator accepts what NNRt's builders do, and has its traps. What uses `client` holds for
OpenHarmony's own library too."""

import json
from ctypes import byref, c_size_t, c_uint32, c_void_p

import numpy as np
import pytest

from support import oracles
from support.nnrt_client import Client, Indices, indices

FAILED, INVALID_PARAMETER, FORBIDDEN, UNSUPPORTED = 1, 2, 4, 10
BUILDERS = oracles.SHARED / "vendor" / "nnrt_ops.json"
OPERATIONS = json.loads(BUILDERS.read_text())["ops"] if BUILDERS.exists() else {}
ABSENT = pytest.param(None, marks=pytest.mark.skip(f"{BUILDERS} is absent"))
ONES = np.ones(4, "f")


@pytest.fixture
def client(nnrt):
    yield (client := Client(nnrt))
    client.close()


@pytest.fixture
def simulated(nnrt_sim):
    yield (client := Client(nnrt_sim.path))
    client.close()


@pytest.mark.parametrize("name", OPERATIONS or [ABSENT])
def test_a_builder(client, name):
    builder = OPERATIONS[name]
    least = {side: builder[side]["min"] for side in ("inputs", "outputs")}

    def status(*parameters, inputs=least["inputs"], outputs=least["outputs"]):
        client.close()
        client.new_model()
        shapes = [(1, 2, 2, 2)] + [(2, 2, 2) if "LAYER_NORM" in name else (1, 2, 2, 2)] * 200
        operands = [client.tensor(shapes[slot], "int32", 1) for slot in range(inputs)]
        results = [client.tensor((1,)) for _ in range(outputs)]
        return client.add(
            builder["value"], [client.tensor(*it) for it in parameters], operands, results
        )

    assert status() == 0
    for side, count in least.items():
        assert status(**{side: count - 1}) == INVALID_PARAMETER
        assert status(**{side: builder[side]["max"]}) == 0
        assert status(**{side: builder[side]["max"] + 1}) == INVALID_PARAMETER
    assert status(((1,), "bool", 1, 69)) == INVALID_PARAMETER
    for known in builder["params"].values():
        dtype, kind, count = known["dtype"].split("_")[-1].lower(), known["value"], known["count"]
        shape = {0: (), 2: (2, 2)}.get(known.get("rank"), (count or 4,))
        values = known.get("accepted_values", [1])
        for value in values:
            assert status((shape, dtype, value, kind)) == 0
        assert status(*[(shape, dtype, values[0], kind)] * (builder["max_params"] + 1)) != 0
        assert status((shape, "float64", 1, kind)) == INVALID_PARAMETER
        assert status(((7,), dtype, values[0], kind)) == (INVALID_PARAMETER if count else 0)
        if "accepted_values" in known:
            assert status((shape, dtype, values[-1] + 1, kind)) == INVALID_PARAMETER


def test_an_empty_list_needs_a_null_pointer(client):
    client.new_model()
    ends, empty = [indices([client.tensor((1,))]) for _ in "xy"], Indices((c_uint32 * 1)(), 0)
    assert client.Model_AddOperation(client.model, 47, byref(empty), *ends) == INVALID_PARAMETER
    assert client.Model_AddOperation(client.model, 47, indices([]), *ends) == 0


def test_an_out_pointer_must_hold_null(client):
    ids, count = c_void_p(), c_uint32()
    assert client.Device_GetAllDevicesID(byref(ids), byref(count)) == 0
    assert client.Device_GetAllDevicesID(byref(ids), byref(count)) == INVALID_PARAMETER


def test_the_states_of_a_model(client):
    client.new_model()
    assert client.Model_Finish(client.model) == FORBIDDEN
    assert (
        client.Compilation_Build(client.create("Compilation_Construct", client.model))
        == INVALID_PARAMETER
    )
    client.adder(1)
    assert client.Model_Finish(client.model) == client.add(47, [], [0], [2]) == FORBIDDEN
    assert client.Model_AddTensorToModel(client.model, client.descriptor("int8", (1,))) == 0
    client.new_model()
    x, y = client.tensor((1,)), client.tensor((1,))
    assert (client.add(52, [], [x], [y]), client.finish([x], [y])) == (0, FAILED)


def test_a_build_is_one_shot_even_if_it_fails(client):
    compilation = client.adder(1)
    assert client.Compilation_SetPriority(compilation, 9) == 0
    assert client.Compilation_Build(compilation) == INVALID_PARAMETER
    client.Compilation_SetPriority(compilation, 0)
    assert client.Compilation_Build(compilation) == INVALID_PARAMETER


def test_an_option_fails_only_the_build(new_sim):
    client = Client(new_sim("npu:3:priority", backend="nnrt").path)
    compilation = client.adder(1)
    assert client.Compilation_SetPriority(compilation, 3) == 0
    assert client.Compilation_Build(compilation) == FORBIDDEN
    client.close()


def test_a_cache_is_blind_to_the_model(client, tmp_path):
    folder, missing = bytes(tmp_path), bytes(tmp_path / "missing")

    def build(compilation, version, path=folder):
        assert client.Compilation_SetCache(compilation, path, c_uint32(version)) == 0
        return client.Compilation_Build(compilation) or client.run(compilation, ONES)[1][0]

    assert build(client.create("Compilation_ConstructForCache"), 5) == INVALID_PARAMETER
    assert build(client.adder(10), 5) == build(client.adder(20), 5) == 11
    assert build(client.create("Compilation_ConstructForCache"), 5) == 11
    assert build(client.adder(20), 4) == FORBIDDEN
    assert build(client.adder(30), 6) == 31
    (tmp_path / "0.nncache").write_bytes(b"damaged")
    assert build(client.adder(40), 6) == 41
    assert (
        build(client.adder(1), 2**32 - 1) == build(client.adder(1), 1, missing) == INVALID_PARAMETER
    )
    client.close()


def test_there_is_no_async_run_and_no_cache_buffer(client):
    compilation, buffer = client.adder(1), (bytes(8), c_size_t(8))
    assert client.Compilation_Build(compilation) == 0
    assert (
        client.Compilation_ExportCacheToBuffer(compilation, *buffer, byref(c_size_t()))
        == UNSUPPORTED
    )
    executor = client.create("Executor_Construct", compilation)
    assert client.Executor_SetOnRunDone(executor, c_void_p(8)) == FORBIDDEN
    offline = client.create("Compilation_ConstructWithOfflineModelBuffer", *buffer)
    assert client.Compilation_Build(offline) == FAILED


def test_a_dynamic_output_is_read_back(client):
    compilation = client.adder(1, (-1, 2))
    assert client.Compilation_Build(compilation) == 0
    assert not client.create("Tensor_Create", c_size_t(0), client.descriptor("float32", (-1, 2)))
    assert client.run(compilation, np.ones((3, 2), "f"), room=8)[0] != 0
    assert client.run(compilation, np.ones((3, 2), "f")) == (0, [[2, 2]] * 3)


def scale_without_an_axis(c):
    x, y = c.tensor((2,)), c.tensor((2,))
    c.add(26, [], [x, x, x], [y])
    return c.finish([x], [y])


def split_without_data(c):
    return c.add(32, [c.tensor((1,), "int64", kind=50)], [c.tensor((2,))], [c.tensor((1,))])


def operand_and_parameter(c):
    x, activation, y = c.tensor((1,), "int8"), c.tensor((1,), "int8", 0), c.tensor((1,), "int8")
    c.add(1, [], [x, activation], [y])
    c.Model_SetTensorType(c.model, activation, 1)
    c.add(1, [activation], [x, x], [c.tensor((1,), "int8")])
    return c.finish([x], [y])


def model_freed_before_the_build(c):
    compilation = c.adder(1)
    c.made.remove(("Model", c.model))
    c.Model_Destroy(byref(c.model))
    return c.Compilation_Build(compilation)


def input_of_another_shape(c):
    c.Compilation_Build(compilation := c.adder(1))
    return c.run(compilation, np.ones(3, "f"))[0]


@pytest.mark.parametrize(
    "misuse",
    [
        scale_without_an_axis,
        split_without_data,
        operand_and_parameter,
        model_freed_before_the_build,
        input_of_another_shape,
    ],
)
def test_what_would_crash_is_a_violation(simulated, nnrt_sim, misuse):
    simulated.new_model()
    assert misuse(simulated) == INVALID_PARAMETER
    assert nnrt_sim["violations"] == 1
    nnrt_sim["violations"] = 0
