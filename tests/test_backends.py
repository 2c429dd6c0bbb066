"""What every NPU backend promises. `npu` may be a real device; `driver` is a test driver."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import npuasync

from support import nnapi_blobs, onnx_models, oracles, tflite_models
from support.checks import assert_like_onnx_runtime, assert_right, on_npu, python
from support.drivers import HANDLES
from support.onnx_models import MLP, ROW
from support.onnx_operators import Draw


def layer(seed, after="Relu"):
    """Each seed gives the same structure with other weights."""
    d = Draw(seed)
    return d.model(getattr(d, after)(d.MatMul(d.x((4, 64)), d.kernel((64, 64))))), d.inputs


def test_a_device_is_listed_and_chosen_by_its_id(npu):
    first = next(it for it in npuasync.devices_sync() if it.backend == npu)
    for name in (npu, first.id):
        with on_npu(MLP, name) as session:
            assert session.device == first.id
            assert [part.device for part in session.placement] == [first.id]
            assert session.placement.check.startswith("passed")
            assert_like_onnx_runtime(session, MLP, ROW)
    with pytest.raises(npuasync.DeviceError, match="no device"):
        on_npu(MLP, f"{npu}:other", fallback=True)


def test_an_absent_library(npu, monkeypatch, tmp_path):
    monkeypatch.setenv(variable := f"NPUASYNC_{npu.upper()}_LIBRARY", str(tmp_path / "none.so"))
    with pytest.raises(npuasync.DeviceError, match=f"{variable} names"):
        npuasync.compile_sync(MLP, device=npu)


def test_a_node_that_no_device_has_falls_back(npu):
    model, inputs = layer(0, "Asinh")
    with pytest.raises(npuasync.UnsupportedError, match="Asinh"):
        on_npu(model, npu)
    with pytest.warns(npuasync.FallbackWarning, match="Asinh"):
        session = on_npu(model, npu, fallback=True)
    with session:
        assert [part.device for part in session.placement] == [session.device, "cpu"]
        assert_like_onnx_runtime(session, model, inputs)


def test_each_shape_is_compiled_on_first_use(npu):
    model = onnx_models.mlp()
    with on_npu(model, npu) as session:
        for rows in (3, 1, 17, 3):
            assert_like_onnx_runtime(session, model, {"x": np.repeat(ROW["x"], rows, 0)})
        assert session.run_sync(ROW["x"][:0])["y"].shape[0] == 0


def test_models_and_versions_that_share_a_cache_give_their_own_answers(npu, tmp_path):
    cases = [layer(0), layer(1), layer(0, "Tanh")]
    for state in ("miss", "hit"):
        for model, inputs in cases:
            (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
            with on_npu(tmp_path / "model.onnx", npu, cache=tmp_path / "cache") as session:
                assert session.cache_state == state
                assert_like_onnx_runtime(session, model, inputs)


def test_an_export_is_restored(npu, tmp_path):
    with on_npu(MLP, npu) as session:
        session.export_sync(tmp_path / "export")
    with on_npu(tmp_path / "export", npu, cache=False) as session:
        assert session.cache_state == "hit"
        assert_like_onnx_runtime(session, MLP, ROW)


def test_verify(npu):
    report = npuasync.verify_sync(MLP, ROW, device=npu)
    assert (report.ok, report.first_divergence) == (True, None)


def test_scalars_and_an_absent_bias(npu):
    d = Draw(0)
    image = d.Conv(d.x((1, 3, 6, 6)), d.kernel((4, 3, 3, 3)))
    model = d.model(d.ReduceSum(d.Mul(image, d.input(np.array(0.5, "f"))), keepdims=0))
    with on_npu(model, npu) as session:
        assert_like_onnx_runtime(session, model, d.inputs, 0.03)


def test_a_join_of_very_many_parts(npu):
    d = Draw(0)
    x = d.x((2, 3))
    model = d.model(d.Concat(*[x, d.Neg(x)] * 150, axis=0))
    with on_npu(model, npu) as session:
        assert_like_onnx_runtime(session, model, d.inputs)


def test_concurrent_runs_keep_their_own_results(npu):
    x, _ = nnapi_blobs.dense_case()
    with on_npu(nnapi_blobs.dense(), npu, workers=4) as session, ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda scale: session.run_sync(x * scale), range(200)))
    for scale, answer in enumerate(answers):
        expected = np.maximum(x * scale @ nnapi_blobs.WEIGHTS.T + nnapi_blobs.BIAS, 0)
        assert oracles.error_of(answer["output_0"], expected.astype("f"), None) < 2e-3


def test_a_failed_run_costs_only_itself(driver):
    with on_npu(MLP, driver.backend) as session:
        for code, kind in ((3, npuasync.DeviceError), (driver.lost, npuasync.DeviceLostError)):
            driver[f"error.{driver.run}"] = code
            with pytest.raises(npuasync.DeviceError) as caught:
                session.run_sync(ROW)
            error = caught.value
            assert (type(error), error.backend, error.code) == (kind, driver.backend, code)
            driver[f"error.{driver.run}"] = 0
            assert_like_onnx_runtime(session, MLP, ROW)


def test_a_failed_compile_falls_back_and_is_not_remembered(driver):
    driver[f"error.{driver.compile}"] = 1
    with pytest.warns(npuasync.FallbackWarning, match=driver.compile):
        session = on_npu(MLP, driver.backend, fallback=True)
    with session:
        assert session.device == "cpu"
        assert_like_onnx_runtime(session, MLP, ROW)
    driver[f"error.{driver.compile}"] = 0
    with on_npu(MLP, driver.backend) as session:
        assert session.device != "cpu"


def test_without_cpu_engines(npu, tmp_path):
    tflite, blob = tflite_models.dense(rows=2).encode(), nnapi_blobs.dense()
    source = """
        import json, sys, numpy as np, npuasync
        with npuasync.compile_sync(sys.argv[1], device=sys.argv[2]) as session:
            (y,) = session.run_sync(np.ones(session.inputs[0].shape, "f")).values()
            print(json.dumps([session.device, session.placement.check, y.tolist()]))
    """
    (product,) = oracles.run_tflite(tflite, {"x": np.ones((2, 8), "f")}).values()
    rectified = np.maximum(np.ones((2, 16)) @ nnapi_blobs.WEIGHTS.T + nnapi_blobs.BIAS, 0)
    absent = {f"NPUASYNC_{name}_LIBRARY": str(tmp_path / "none") for name in ("ORT", "LITERT")}
    # "auto" takes a simulator for a model that runs nowhere else.
    cases = [(tflite, npu if npu == "qnn" else "auto", product), (blob, npu, rectified)]
    for model, device, expected in cases:
        (tmp_path / "model").write_bytes(model)
        done = python(source, tmp_path / "model", device, env=os.environ | absent)
        assert done.returncode == 0, done.stderr
        ran_on, check, y = json.loads(done.stdout)
        assert ran_on.startswith(f"{npu}:")
        assert check.startswith("not checked")
        np.testing.assert_allclose(y, expected, 1e-2, 1e-2)


@pytest.mark.parametrize(
    ("backend", "devices"),
    [("nnapi", "npu:4:30:FULLY_CONNECTED"), ("nnrt", "npu:3:FULL_CONNECTION")],
)
def test_without_an_engine_a_gap_is_an_error(new_sim, monkeypatch, tmp_path, backend, devices):
    new_sim(devices, backend=backend)
    monkeypatch.setenv("NPUASYNC_LITERT_LIBRARY", str(tmp_path / "none"))
    with pytest.raises(npuasync.UnsupportedError, match=r"(?s)engine .* absent.*FULL.*_CONNECT"):
        on_npu(tflite_models.dense(rows=2).encode(), backend, fallback=True)


def test_a_tflite_model(npu):
    model, inputs = tflite_models.dense(rows=2).encode(), {"x": ROW["x"][:, :16].reshape(2, 8)}
    with on_npu(model, npu) as session:
        assert_right(session, inputs, oracles.run_tflite(model, inputs))


def test_handles_do_not_grow_with_the_threads_that_call(driver):
    def handles():
        return [driver[f"live.{kind}"] for kind in HANDLES[driver.backend]]

    with on_npu(MLP, driver.backend) as session, ThreadPoolExecutor(8) as pool:
        answer, before = session.run_sync(ROW)["y"], handles()
        for outputs in pool.map(session.run_sync, [ROW] * 64):
            np.testing.assert_array_equal(outputs["y"], answer)
        assert handles() == before


def test_the_time_of_a_compile_is_told(driver):
    driver[f"delay_us.{driver.compile}"] = 50_000
    with on_npu(MLP, driver.backend) as session:
        assert session.load_time >= 0.05
