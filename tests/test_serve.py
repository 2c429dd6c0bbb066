"""The Open Inference Protocol, through NVIDIA's client and a plain one."""

import asyncio
import gzip
import json
import re
import zlib

import fastapi
import numpy as np
import pytest
import tritonclient.http as triton
import tritonclient.http.aio
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype

import npuasync
from npuasync.serve import App, Model

from support import onnx_models, oracles, tflite_models
from support.checks import assert_same, row
from support.onnx_models import encoded, node, value
from support.serving import answer_of, request, serving
from support.tflite_models import DTYPES
from support.waiting import until_sync

MLP = onnx_models.mlp().SerializeToString()
PAIR = encoded(
    [node("Add", ["a", "b"], ["sum"]), node("Sub", ["a", "b"], ["différence"])],
    [value(name, ["n"]) for name in "ab"],
    [value(name, ["n"]) for name in ("sum", "différence")],
)
ODD_NAME = 'mon "modèle"\\ {1}'
INFER = "/v2/models/add/infer"


@pytest.fixture(scope="module")
def client():
    models = {dtype: onnx_models.identity(dtype) for dtype in DTYPES}
    models |= {"mlp": Model(MLP, batching=npuasync.Batching()), "pair": PAIR, ODD_NAME: MLP}
    models |= {
        "add": onnx_models.add_one().SerializeToString(),
        "lite": tflite_models.dense().encode(),
    }
    with serving(App(models, max_body=1 << 20)) as client:
        yield client.until_ready()


@pytest.fixture
def nvidia(client):
    with triton.InferenceServerClient(client.address) as nvidia:
        yield nvidia


def tensors(is_binary=True, **arrays):
    return [
        triton.InferInput(name, it.shape, np_to_triton_dtype(it.dtype)).set_data_from_numpy(
            it, is_binary
        )
        for name, it in arrays.items()
    ]


def test_health_and_metadata(nvidia):
    assert nvidia.is_server_live() is nvidia.is_server_ready() is True
    for name, version, is_ready in [
        ("mlp", "", True),
        (ODD_NAME, "1", True),
        ("mlp", "2", False),
        ("no", "", False),
    ]:
        assert nvidia.is_model_ready(name, version) is is_ready
    assert "binary_tensor_data" in nvidia.get_server_metadata()["extensions"]
    assert nvidia.get_model_metadata("mlp") == {
        "name": "mlp",
        "versions": ["1"],
        "platform": "npuasync_cpu",
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 64]}],
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [-1, 10]}],
    }
    with pytest.raises(triton.InferenceServerException, match=r"\[404\] there is no model 'no'"):
        nvidia.get_model_metadata("no")


@pytest.mark.parametrize("is_binary", [True, False], ids=["binary", "json"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_type_comes_back_exactly(nvidia, dtype, is_binary):
    if dtype.startswith("float"):
        limits = np.finfo(dtype)
        ordinary = [limits.min, limits.tiny, limits.smallest_subnormal, 0.1, -0.0, 1 / 3]
        values = [ordinary, [np.nan, np.inf, -np.inf, 0.1, 1, 2]]
    else:
        values = [[0, 1] * 3 if dtype == "bool" else [np.iinfo(dtype).min, np.iinfo(dtype).max] * 3]
    arrays = [np.array(it, dtype).reshape(2, 3) for it in values]
    for x in [*arrays, np.ones((), dtype), np.ones((0, 3), dtype)]:
        wanted = [triton.InferRequestedOutput("y", is_binary)]
        result = nvidia.infer(dtype, tensors(is_binary, x=x), outputs=wanted)
        assert_same({"y": result.as_numpy("y")}, {"y": x})


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_mixed_encodings_and_chosen_outputs(nvidia, compression):
    a, b = np.random.default_rng(0).normal(size=(2, 30_000)).astype("f")
    wanted = [triton.InferRequestedOutput("différence"), triton.InferRequestedOutput("sum", False)]
    for outputs in (wanted, wanted[1:]):
        result = nvidia.infer(
            "pair",
            tensors(b=b) + tensors(False, a=a),
            "1",
            outputs,
            request_id="é\r\n",
            request_compression_algorithm=compression,
            response_compression_algorithm=compression,
        )
        expected = {it.name(): {"sum": a + b, "différence": a - b}[it.name()] for it in outputs}
        assert_same(
            {it["name"]: result.as_numpy(it["name"]) for it in result.get_response()["outputs"]},
            expected,
        )
        assert result.get_response()["id"] == "é\r\n"


def test_a_tflite_model(nvidia):
    x = np.ones((2, 8), "f")
    expected = oracles.run_tflite(tflite_models.dense().encode(), {"x": x})
    assert_same({"y": nvidia.infer("lite", tensors(x=x)).as_numpy("y")}, expected)


@pytest.mark.asyncio
async def test_concurrent_requests_of_the_asyncio_client(client):
    x = np.random.default_rng(0).normal(size=(200, 1, 64)).astype("f")
    async with tritonclient.http.aio.InferenceServerClient(client.address) as nvidia:
        assert await nvidia.is_model_ready("mlp")
        results = await asyncio.gather(
            *(nvidia.infer("mlp", tensors(x=it), timeout=10**7) for it in x)
        )
    answers = np.concatenate([result.as_numpy("y") for result in results])
    assert_same({"y": answers}, oracles.run_onnx(MLP, {"x": x[:, 0]}), 1e-5)


def test_nested_data_and_a_chunked_body(client):
    body = json.dumps(changed(data=[[1, 2, 3, 4]])).encode()
    status, answer = client(INFER, iter([body[:9], body[9:]]))
    assert (status, answer["outputs"][0]["data"]) == (200, [2, 3, 4, 5])


def changed(**fields):
    return {"inputs": [request()["inputs"][0] | fields]}


def binary(size, data):
    header = json.dumps(changed(data=None, parameters={"binary_data_size": size})).encode()
    return header + data, {"inference_header_content_length": len(header)}


BAD = {
    "no valid inference request": (b"{", {}),
    "no valid": (b'{"inputs": [], "x": ' + b"[" * 100_000, {}),
    "missing required field `inputs`": ({}, {}),
    "missing": ({"inputs": []}, {}),
    "unknown": (changed(name="z"), {}),
    "given twice": ({"inputs": request()["inputs"] * 2}, {}),
    "'BYTES' is none of": (changed(datatype="BYTES"), {}),
    "int32": (changed(datatype="FP32"), {}),
    r"\(1, 4\)": (changed(shape=[2, 2]), {}),
    r"shape \[3\]": (changed(data=[1, 2, 3]), {}),
    r"shape \[4, 1\]": (changed(data=[[1]] * 4), {}),
    "inhomogeneous": (changed(data=[[1], [2, 3, 4]]), {}),
    ">= 0": (changed(shape=[-1, 4]), {}),
    "got `float`": (changed(data=[1.5] * 4), {}),
    "got `str`": (changed(data=["1"] * 4), {}),
    "got `null`": (changed(data=[None] * 4), {}),
    "<= 2147483647": (changed(data=[2**31] * 4), {}),
    "either `data`": (changed(data=None), {}),
    "takes 16 bytes, not 12": binary(12, bytes(12)),
    "ends inside its data": binary(16, bytes(15)),
    "1 bytes follow": binary(16, bytes(17)),
    "said to take 999": (request(), {"inference_header_content_length": 999}),
    "number of bytes": (request(), {"inference_header_content_length": -1}),
    "output 'z' is none": (request() | {"outputs": [{"name": "z"}]}, {}),
    "classification": (
        request() | {"outputs": [{"name": "y", "parameters": {"classification": 2}}]},
        {},
    ),
    "sequences": (request(sequence_id=4), {}),
    "priority": (request(priority="high"), {}),
    "damaged": (b"no gzip at all", {"content_encoding": "gzip"}),
    "cut short": (
        zlib.compress(json.dumps(request()).encode())[:-2],
        {"content_encoding": "deflate"},
    ),
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_input_is_400_with_its_cause(client, cause):
    body, headers = BAD[cause]
    status, answer = client(INFER, body, **headers)
    assert status == 400
    assert re.search(cause, answer["error"])


def test_other_refusals_are_json_too(client):
    assert client("/nowhere") == (404, {"error": "Not Found"})
    assert client(INFER)[0] == 405
    assert client(INFER, b"x", content_encoding="br")[0] == 415


def test_an_oversized_body_is_refused_before_it_has_come(client):
    bomb, chunk = gzip.compress(bytes(50 << 20)), b"%x\r\n%b\r\n" % (2**20 + 1, bytes(2**20 + 1))
    for start, headers in [
        (b"", {"content_length": 2**20 + 1}),
        (bomb[:5000], {"content_length": len(bomb), "content_encoding": "gzip"}),
        (chunk, {"transfer_encoding": "chunked"}),
    ]:
        status, answer = client(INFER, start, **headers)
        assert (status, answer["error"]) == (413, "the body is over the limit of 1048576 bytes")


def metrics_of(client, **headers):
    families = text_string_to_metric_families(client("/metrics", **headers)[1])
    samples = [sample for family in families for sample in family.samples]
    return {(it.name.removeprefix("npuasync_"), *it.labels.values()): it.value for it in samples}


def test_metrics_are_the_sessions_stats(client, nvidia):
    for _ in range(3):
        nvidia.infer(ODD_NAME, tensors(x=np.ones((1, 64), "f")))
    with pytest.raises(triton.InferenceServerException, match="400"):
        nvidia.infer(ODD_NAME, tensors(x=np.ones((1, 63), "f")))
    metrics = metrics_of(client)
    # One more was the warm-up.
    assert [metrics["requests_total", ODD_NAME, it] for it in ("completed", "invalid")] == [4, 1]
    assert (
        metrics["execute_seconds_count", ODD_NAME]
        == metrics["batch_rows_bucket", "1", ODD_NAME]
        == 4
    )
    assert metrics["device", "cpu", ODD_NAME] == 1
    assert metrics["execute_seconds", ODD_NAME, "0.99"] > 0 < metrics["http_errors_total", "400"]


@pytest.fixture
def stuck(shim, add_one):
    """A session, with a first request that the driver holds, and its client."""
    session = npuasync.compile_sync(add_one, max_queue=4)
    with session, serving(App({"add": session})) as client, shim.holding():
        session.submit(row(0))
        until_sync(lambda: shim["inside.graphExecute"])
        yield session, client


def test_priority_1_goes_first_and_a_full_queue_is_429(stuck, shim):
    (session, client), waiting = stuck, []
    for number, priority in enumerate([200, 0, 2, 1], 1):
        waiting.append(client.send(INFER, request(number, priority=priority)))
        until_sync(lambda: session.stats().queued == len(waiting))
    assert client(INFER, request()) == (429, {"error": "the queue is full (max_queue=4)"})
    shim["hold.graphExecute"] = 0
    assert [answer_of(it)[1]["outputs"][0]["data"][0] for it in waiting] == [2, 3, 4, 5]
    assert shim.seen() == [0, 4, 3, 2, 1]


def test_a_missed_deadline_is_504(stuck):
    with (
        triton.InferenceServerClient(stuck[1].address) as nvidia,
        pytest.raises(triton.InferenceServerException, match=r"\[504\] .* deadline"),
    ):
        nvidia.infer("add", tensors(x=row(1)), timeout=30_000)


def test_a_client_that_goes_cancels_its_request(stuck, shim, caplog):
    session, client = stuck
    connection = client.send(INFER, request(7))
    until_sync(lambda: session.stats().queued)
    connection.close()
    until_sync(lambda: session.stats().cancelled)
    shim["hold.graphExecute"] = 0
    assert (client(INFER, request(8))[0], shim.seen(), caplog.records) == (200, [0, 8], [])


@pytest.mark.parametrize(("code", "status"), [(6004, 500), (1007, 503)])
def test_a_driver_that_fails(shim, add_one, code, status):
    with serving(App({"add": add_one})) as client:
        client.until_ready()
        shim["error.graphExecute"] = code
        answer = client(INFER, request())
        assert (answer[0], f"failed with {code}" in answer[1]["error"]) == (status, True)


def test_it_is_ready_only_after_a_run_at_each_shape(sim):
    model = Model(MLP, device="nnapi", shapes=[{"x": (1, 64)}, {"x": (4, 64)}])
    # So that the next compile runs nothing itself.
    npuasync.compile_sync(MLP, **model.options).close()
    sim.reset()
    with sim.holding("Execution_burstCompute"), serving(App({"add": model})) as client:
        until_sync(lambda: sim["inside.Execution_burstCompute"])
        paths = ["/v2/health/live", "/v2/health/ready", "/v2/models/add/ready"]
        assert [client(path)[0] for path in paths] == [200, 503, 503]
        assert client(INFER, request()) == (503, {"error": "the model 'add' is loading"})
        sim["hold.Execution_burstCompute"] = 0
        client.until_ready()
        assert sim["calls.Execution_burstCompute"] == 2


def test_a_model_that_fails_to_load_costs_only_itself(caplog):
    with serving(
        App({"bad": b"<html>", "add": onnx_models.add_one().SerializeToString()})
    ) as client:
        until_sync(lambda: "failed" in client("/v2/models/bad/ready")[1]["error"])
        until_sync(lambda: client(INFER, request())[0] == 200)
        assert client("/v2/health/ready")[0] == 503
    assert "'bad' failed to load: not an ONNX" in caplog.text


@pytest.mark.parametrize("shares_lifespan", [True, False])
def test_it_can_be_mounted(shares_lifespan):
    inference = App({"add": onnx_models.add_one().SerializeToString()})
    outer = fastapi.FastAPI(lifespan=inference.lifespan if shares_lifespan else None)
    outer.mount("/ml", inference)
    with serving(outer, "/ml") as client, triton.InferenceServerClient(client.address) as nvidia:
        client.until_ready()
        assert nvidia.infer("add", tensors(x=row(1))).as_numpy("y").tolist() == [[2] * 4]
        assert client("/v2/models/no")[1]["error"].startswith("there is no model")


def test_a_token_guards_all_but_health():
    with serving(App({"add": onnx_models.add_one().SerializeToString()}, token="s3cret")) as client:
        client.until_ready()
        guarded = ["/v2", "/metrics", "/v2/models/add", "/v2/models/add/ready", "/v2/models/no"]
        for given in ({}, {"authorization": "Bearer s3cre"}, {"authorization": "Basic s3cret"}):
            assert {client(path, **given)[0] for path in guarded} == {401}
            assert client(INFER, request(), **given)[0] == 401
        assert client(INFER, request(), authorization="bearer s3cret")[0] == 200
