"""A device that answers wrongly is found out: at compile, by `verify`, and in each request."""

import numpy as np
import pytest

import npuasync
from npuasync import FallbackWarning, InputError, UnsupportedError

from support import onnx_models, tflite_models
from support.checks import assert_like_onnx_runtime, on_npu, on_qnn, partly_on_qnn
from support.onnx_models import MLP, ROW
from support.onnx_operators import Draw

pytestmark = pytest.mark.usefixtures("emulator")


@pytest.mark.parametrize(
    ("corruption", "cause"),
    [(1, "is all zeros"), (2, "has NaN"), (3, "has NaN or infinite"), (4, r"is \d+% off")],
)
def test_a_wrong_device_is_not_used(shim, corruption, cause):
    shim["corrupt"] = corruption
    with partly_on_qnn(MLP, f'failed on generated inputs: "y" {cause}') as session:
        assert_like_onnx_runtime(session, MLP, ROW, 1e-6)
        assert (session.device, session.placement.check[:6]) == ("cpu", "failed")
    with pytest.raises(UnsupportedError, match=cause):
        on_qnn(MLP)
    assert shim["calls.graphExecute"] == 1


@pytest.mark.parametrize("corruption", [1, 4])
def test_a_wrong_quantized_result_is_found(shim, corruption):
    shim["corrupt"] = corruption
    with pytest.raises(UnsupportedError, match="the check of qnn:htp against the CPU failed"):
        on_qnn(onnx_models.quantized_conv())


def test_a_verdict_holds_for_its_sample(shim):
    other = {"x": ROW["x"] + 1}
    for sample, checks in ((None, 1), (None, 0), (ROW, 1), (ROW, 0), (other, 1)):
        shim.reset()
        with on_qnn(MLP, sample=sample) as session:
            assert ("the sample" if sample else "generated inputs") in session.placement.check
        assert shim["calls.graphExecute"] == checks + bool(sample)


def test_a_sample_shows_an_overflow_that_noise_does_not():
    d = Draw(0)
    model = d.model(d.Sqrt(d.Exp(d.input(np.full((2, 8), 14, "f")))))
    on_qnn(model).close()
    with pytest.raises(UnsupportedError, match="failed on the sample"):
        on_qnn(model, sample=d.inputs)


def test_a_bad_sample_is_an_input_error():
    with pytest.raises(InputError, match=r"\(1, 65\)"):
        on_qnn(MLP, sample=np.ones((1, 65)))


def test_noise_near_zero_passes():
    d = Draw(0)
    x = d.x((4, 64))
    model = d.model([d.Sub(d.Log(d.Exp(x)), x), d.Sigmoid(d.Sub(x, 20.0)), d.Relu(d.Neg(x))])
    with on_qnn(model) as session:
        assert session.placement.check.startswith("passed")


def embedding():
    d = Draw(0)
    return d.model(d.Tanh(d.Gather(d.floats((10, 8)), d.input(np.int64([[0, 9, -10]]))))), d.inputs


def test_where_the_cpu_refuses_generated_inputs_the_placement_says_so():
    d = Draw(0)
    x = d.Conv(d.x((1, 8, 8, 8)), d.kernel((8, 8, 1, 1)))
    model = d.model([x, d.Reshape(x, d.input(np.int64([8, 64])))])
    with partly_on_qnn(model) as session:
        assert_like_onnx_runtime(session, model, d.inputs)
        assert session.placement.check.startswith("not checked on generated inputs")


def test_a_precompiled_model_is_not_checked(add_one):
    with on_qnn(add_one) as session:
        assert session.placement.check.startswith("not checked")


OUT_OF_REACH = {
    "large input": lambda d: d.Mul(d.input(np.float32([1, 1e6])), 0.5),
    "large output": lambda d: d.Mul(d.input(np.float32([1, 1e3])), 100.0),
    "NaN": lambda d: d.Neg(d.input(np.float32([1, np.nan]))),
    "underflow": lambda d: d.Log(d.Add(d.input(np.float32([1, 0])), 1e-10)),
    "mask as an output": lambda d: d.Where(d.Less(x := d.input(np.float32([1, -1])), 0.0), -1e9, x),
    "large integer": lambda d: d.Neg(d.input(np.int64([2**40, 1]))),
    "large product": lambda d: d.Mul(d.input(np.int64([2**20])), d.input(np.int64([2**20]))),
    "lowest factor": lambda d: d.Mul(d.input(np.int64([-4])), 600_000_000),
    "wrapping product": lambda d: d.Mul(d.input(np.int32([9999])), np.int32(1664525)),
    "sum past float32": lambda d: d.CumSum(d.input(np.int64([5000001] * 4 + [1])), 0),
    "neighbours past float32": lambda d: d.ArgMax(d.input(np.int64([2**24, 2**24 + 1]))),
}


@pytest.mark.parametrize("name", OUT_OF_REACH)
def test_values_that_the_device_cannot_hold_go_to_the_cpu(name):
    d = Draw(0)
    model, inputs = d.model(OUT_OF_REACH[name](d)), d.inputs
    with on_qnn(model) as session, pytest.raises(InputError, match="on the device"):
        session.run_sync(inputs)
    with (
        on_qnn(model, fallback=True) as session,
        npuasync.compile_sync(model.SerializeToString()) as cpu,
    ):
        with pytest.warns(FallbackWarning, match="a request ran on the CPU"):
            session.run_sync(inputs)
        np.testing.assert_equal(session.run_sync(inputs), cpu.run_sync(inputs))


def test_an_index_out_of_range_is_an_error_as_on_the_cpu():
    model, inputs = embedding()
    with on_qnn(model, fallback=True) as session:
        assert_like_onnx_runtime(session, model, inputs)
        for index in (10, -11, 2**32):
            with pytest.raises(InputError, match="out of data bounds"):
                session.run_sync([[0, 1, index]])


@pytest.mark.parametrize(
    "compute",
    [
        lambda d, ids: d.Add(ids, 1),
        lambda d, ids: d.Slice(ids, [1], [3], [1]),
        lambda d, ids: d.Concat(ids, ids, axis=1),
    ],
    ids=["Add", "Slice", "Concat"],
)
def test_so_is_an_index_that_the_device_computes(npu, compute):
    d = Draw(0)
    model = d.model(
        d.Tanh(d.Gather(d.floats((10, 8)), compute(d, d.input(np.int64([[0, 8, -9]])))))
    )
    with on_npu(model, npu, fallback=True) as session:
        assert [part.device[: len(npu)] for part in session.placement] == [npu]
        assert_like_onnx_runtime(session, model, d.inputs)
        with pytest.raises(InputError, match="out of data bounds"):
            session.run_sync([[0, 1, -15]])


def test_verify_takes_inputs_of_which_one_is_empty():
    d = Draw(0)
    large = d.Exp(d.MatMul(d.input(np.full((4, 256), 14, "f")), np.eye(256, dtype="f")))
    model = d.model([large, d.Neg(d.input(np.zeros((0, 8), "f")))])
    assert not npuasync.verify_sync(model.SerializeToString(), d.inputs, device="qnn").ok


@pytest.mark.anyio
async def test_verify_reports_each_output():
    report = await npuasync.verify(MLP, ROW, device="qnn")
    assert (report.ok, report.precision, report.first_divergence) == (True, "float16", None)
    assert 0 < report.outputs["y"].error < 0.005
    assert str(report).splitlines()[-1].startswith("y ")


def test_verify_names_the_first_node_that_diverges(shim):
    d = Draw(0)
    sound = d.Relu(d.MatMul(d.x((4, 16)), d.kernel((16, 16))))
    spoilt = d.MatMul(wrong := d.Sigmoid(sound), d.kernel((16, 16)))
    shim["tanh_for.Sigmoid"] = 1
    report = npuasync.verify_sync(d.model([sound, spoilt]).SerializeToString(), device="qnn")
    assert [it.ok for it in report.outputs.values()] == [True, False]
    assert (report.ok, report.first_divergence) == (False, npuasync.Node(wrong, "Sigmoid"))
    assert str(report).endswith(f"first node that diverges: {wrong} (Sigmoid)")


def test_verify_finds_an_overflow():
    d = Draw(0)
    model = d.model(d.Mul(large := d.Exp(d.Abs(d.input(np.full((2, 8), 14, "f")))), 2.0))
    report = npuasync.verify_sync(model.SerializeToString(), d.inputs, device="qnn")
    assert (report.ok, report.first_divergence.name) == (False, large)


@pytest.mark.parametrize("shapes", [None, {"x": (3, 8)}])
def test_verify_takes_free_shapes_and_tflite(shapes):
    assert npuasync.verify_sync(tflite_models.dense().encode(), device="qnn", shapes=shapes).ok


def test_verify_needs_two_sides(add_one):
    for model, device in (
        (MLP, "cpu"),
        (add_one, "qnn"),
        (onnx_models.identity("float64", [1]), "qnn"),
    ):
        with pytest.raises(UnsupportedError, match="nothing to compare"):
            npuasync.verify_sync(model, device=device)


def test_an_engine_that_was_absent_does_not_spoil_later_checks(monkeypatch):
    on_qnn(MLP).close()
    with monkeypatch.context() as patched:
        patched.setenv("NPUASYNC_ORT_LIBRARY", "/absent")
        with on_qnn(MLP, sample=ROW) as session:
            assert session.placement.check.startswith("not checked")
    with on_qnn(MLP, sample=ROW) as session:
        assert session.placement.check.startswith("passed on the sample")


def test_a_request_falls_back_after_its_model_was_replaced(tmp_path):
    (path := tmp_path / "model").write_bytes(MLP)
    with on_qnn(path, fallback=True) as session:
        path.unlink()
        path.write_bytes(onnx_models.mlp(rows=1, seed=1).SerializeToString())
        with pytest.warns(FallbackWarning):
            assert_like_onnx_runtime(session, MLP, {"x": ROW["x"] * 1e6})
