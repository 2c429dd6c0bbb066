"""`npuasync.ray` on a real cluster. `test_ray.py` runs this, where Ray can reach no other host."""

import os
import shutil

import numpy as np
import onnx
import psutil
import pytest
import ray
import tritonclient.http as triton
from ray import serve
from test_docs import EXAMPLES

import npuasync
import npuasync.ray
from npuasync.ray._data import Inference
from npuasync.ray._nodes import Parcel

from support import cluster, onnx_models, oracles
from support.checks import assert_same
from support.drivers import SIMULATORS
from support.onnx_models import encoded, node, value
from support.waiting import until_sync

MLP = onnx_models.mlp().SerializeToString()
X = np.random.default_rng(0).normal(size=(3000, 64)).astype("f")


@pytest.fixture(scope="module", autouse=True)
def nodes(tmp_path_factory):
    """The folder of their caches."""
    with pytest.raises(RuntimeError, match=r"ray\.init"):
        npuasync.ray.deployment(MLP)
    os.environ["NPUASYNC_NNRT_LIBRARY"] = str(SIMULATORS["nnrt"])
    folder = tmp_path_factory.mktemp("nodes")
    with cluster.two_nodes(folder, npuasync.ray.resources()):
        yield folder
        serve.shutdown()


def with_external_data(folder):
    folder.mkdir()
    onnx.save(onnx_models.mlp(rows=1), folder / "ranker.onnx", save_as_external_data=True)
    return folder / "ranker.onnx"


def test_replicas_land_on_the_device_compile_once_and_answer_as_a_session(nodes, tmp_path):
    model = with_external_data(tmp_path / "here")
    with npuasync.compile_sync(model, device="nnrt") as session:
        expected = [session.run_sync(X[row : row + 1]) for row in range(50)]
    application = npuasync.ray.deployment(model, device="nnrt", serve_options={"num_replicas": 2})
    shutil.rmtree(model.parent)
    handle = serve.run(application)
    responses = [handle.run.remote(X[row : row + 1], priority=1) for row in range(50)]
    for response, outputs in zip(responses, expected, strict=True):
        assert_same(response.result(), outputs)

    replicas = {}

    def has_met_both():
        described = handle.describe.remote().result()
        replicas[described["load_time"]] = described
        return len(replicas) == 2

    until_sync(has_met_both)
    states = sorted((it["cache_state"], it["device"]) for it in replicas.values())
    assert states == [("hit", "nnrt:sim-npu"), ("miss", "nnrt:sim-npu")]
    assert ((nodes / "npu").exists(), (nodes / "plain").exists()) == (True, False)

    with pytest.raises(npuasync.InputError, match="shape"):
        handle.run.remote(X[:2]).result()
    with triton.InferenceServerClient("127.0.0.1:8000") as client:
        given = triton.InferInput("x", [1, 64], "FP32").set_data_from_numpy(X[:1])
        assert_same({"y": client.infer("ranker", [given]).as_numpy("y")}, expected[0])
        with pytest.raises(triton.InferenceServerException, match=r"\[400\].*unknown"):
            client.infer(
                "ranker", [triton.InferInput("z", [1, 64], "FP32").set_data_from_numpy(X[:1])]
            )
    serve.delete("default")


def test_a_model_that_is_not_shipped_is_opened_on_the_node(tmp_path):
    handle = serve.run(npuasync.ray.deployment(with_external_data(tmp_path / "all"), ship=False))
    assert_same(handle.run.remote(X[:1]).result(), oracles.run_onnx(MLP, {"x": X[:1]}), 1e-5)
    serve.delete("default")


def test_what_cannot_be_placed_or_shipped_is_told():
    with pytest.warns(RuntimeWarning, match="no node has npuasync:nnapi"):
        npuasync.ray.deployment(MLP, device="nnapi")
    with pytest.raises(ValueError, match="ship=False"):
        npuasync.ray.deployment(bytes(201 << 20))


def rows_of(dataset):
    return sorted(dataset.take_all(), key=lambda row: row["id"])


def workers():
    every = psutil.process_iter(["cmdline"])
    return {it for it in every if "MapWorker" in " ".join(it.info["cmdline"] or ())}


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_job_answers_each_row_once_even_if_a_worker_is_killed(is_killed):
    """One by one, the rows take seconds, so the killed worker is at work and is replaced."""
    x = np.tile(X, (20, 1)) if is_killed else X
    options = {"batching": None} if is_killed else {}
    blocks = [{"id": ids, "features": x[ids]} for ids in np.split(np.arange(len(x)), 60)]
    dataset = ray.data.range(60, override_num_blocks=60).map_batches(
        lambda batch, shared: ray.get(shared)[batch["id"][0]],
        batch_size=1,
        fn_args=[ray.put(blocks)],
    )
    columns = {"x": "features", "y": "scores"}
    dataset = npuasync.ray.infer(
        dataset.materialize(), MLP, device="nnrt", columns=columns, **options
    )
    batches, seen = [], set()
    for batch in dataset.iter_batches(batch_size=None, prefetch_batches=0):
        batches.append(batch)
        seen |= workers()
        if is_killed and len(batches) == 2:
            seen = workers()
            (victim,) = seen
            victim.kill()
    assert not is_killed or len(seen) == 2
    ids, scores = (np.concatenate([it[name] for it in batches]) for name in ("id", "scores"))
    assert sorted(ids) == list(range(len(x)))
    with npuasync.compile_sync(MLP, device="nnrt") as session:
        np.testing.assert_allclose(scores, session.run_sync(x[ids])["y"], 1e-5, 1e-5)


def test_rows_as_users_hold_them():
    """Lists of any length, for a model that would mix the rows of a batch."""
    nodes = [node("Softmax", ["x"], ["soft"], axis=0), node("Add", ["soft", "x"], ["y"])]
    nodes.append(node("ReduceSum", ["x"], ["total"], keepdims=0))
    model = encoded(nodes, [value("x", ["rows", "n"])], [value("y", None), value("total", [])])
    items = [{"id": i, "x": [0.5 * i] * (1 + i % 3)} for i in range(40)]
    rows = rows_of(npuasync.ray.infer(ray.data.from_items(items, override_num_blocks=2), model))
    for item, row in zip(items, rows, strict=True):
        expected = oracles.run_onnx(model, {"x": np.float32([item["x"]])})
        np.testing.assert_array_equal(row["y"], expected["y"][0])
        assert row["total"] == expected["total"]


def test_an_axis_that_is_one_by_chance_is_kept():
    nodes = [node("NonZero", ["x"], ["found"]), node("Transpose", ["found"], ["y"])]
    model = encoded(nodes, [value("x", [1, 3])], [value("y", [None, 2], "int64")])
    stage = Inference(ray.put(Parcel.pack(model)), {}, {})
    assert stage({"x": np.eye(3, dtype="f")})["y"].tolist() == [[[0, it]] for it in range(3)]
    assert [len(it) for it in stage({"x": np.tri(3, dtype="f")})["y"]] == [1, 2, 3]


@pytest.mark.parametrize(
    ("columns", "message"), [({}, "no column"), ({"x": "data", "y": "data"}, "replace a column")]
)
def test_columns_that_do_not_fit(columns, message):
    stage = Inference(ray.put(Parcel.pack(MLP)), columns, {})
    with pytest.raises(npuasync.InputError, match=message):
        stage({"data": X[:4]})


@pytest.mark.parametrize("source", EXAMPLES["ray.md"], ids=["online", "offline"])
def test_an_example_of_the_manual(source, tmp_path, monkeypatch, capsys):
    (tmp_path / "model.onnx").write_bytes(MLP)
    monkeypatch.chdir(tmp_path)
    exec(source.replace("ray.init()", ""))
    serve.delete("default")
    assert "(1, 10)" in capsys.readouterr().out
