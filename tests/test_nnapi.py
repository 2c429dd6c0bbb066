"""The NNAPI backend: devices, settings, executions and faults."""

import numpy as np
import pytest

import npuasync
from npuasync import _libraries

from support import nnapi_blobs, onnx_models
from support.checks import (
    assert_like_onnx_runtime,
    assert_right,
    assert_same,
    load_arrays,
    on_npu,
    public_model,
)
from support.nnapi_blobs import dense, dense_case
from support.onnx_models import MLP, ROW

DEVICES = "nnapi-reference:2,old:4:28,gpu:3:29,npu:4:30"


def on_nnapi(model, device="nnapi", **options):
    return on_npu(model, device, **options)


def nnapi_devices():
    return {it.id: it for it in npuasync.devices_sync() if it.backend == "nnapi"}


@pytest.fixture
def android(monkeypatch):
    monkeypatch.setattr(_libraries.Host, "current", lambda: _libraries.Host("android", False))


def test_a_simulator_is_no_hardware_and_auto_passes_it_over(sim):
    (device,) = nnapi_devices().values()
    assert (device.id, device.is_hardware) == ("nnapi:sim-npu", False)
    assert device.version == "simulator, feature level 8"
    with npuasync.compile_sync(MLP) as session:
        assert session.device == "cpu"


def test_devices_on_android(new_sim, android):
    new_sim(DEVICES)
    found = [(id, it.is_hardware) for id, it in nnapi_devices().items()]
    assert found == [("nnapi:npu", True), ("nnapi:gpu", True), ("nnapi:nnapi-reference", False)]
    for wanted, chosen in {"auto": "npu", "nnapi": "npu", "nnapi:gpu": "gpu"}.items():
        with on_nnapi(MLP, device=wanted) as session:
            assert session.device == f"nnapi:{chosen}"
    with pytest.raises(npuasync.DeviceError, match=r'no device "nnapi:old".*"nnapi:npu"'):
        on_nnapi(MLP, device="nnapi:old", fallback=True)


def test_auto_never_takes_the_reference_device_over_the_cpu(new_sim, android):
    new_sim("nnapi-reference:4")
    with npuasync.compile_sync(dense()) as session:
        assert session.device == "cpu"


def test_auto_takes_any_device_for_a_model_that_runs_nowhere_else(sim):
    with npuasync.compile_sync(
        nnapi_blobs.tile_by_input(), sample=(np.ones((2, 3), "f"), [1, 1])
    ) as session:
        assert session.device == "nnapi:sim-npu"


def test_a_gap_falls_back_to_our_cpu_and_not_to_nnapis(new_sim):
    sim = new_sim("npu:4:30:TANH,nnapi-reference:2")
    model = onnx_models.mlp((256, 256, 256), rows=1)
    next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Tanh"
    with pytest.raises(npuasync.UnsupportedError, match="does not support TANH"):
        on_nnapi(model)
    with pytest.warns(npuasync.FallbackWarning, match="TANH"):
        session = on_nnapi(model, fallback=True)
    with session:
        assert [part.device for part in session.placement] == ["nnapi:npu", "cpu", "nnapi:npu"]
        assert_like_onnx_runtime(session, model, {"x": np.ones((1, 256), "f")}, 1e-5)
    assert sim["calls.Compilation_create"] == 0


def test_a_gap_splits_a_blob_too(new_sim):
    new_sim("npu:4:29:FULLY_CONNECTED")
    path = public_model("pytorch/float.pt")
    arrays = load_arrays(path.with_suffix(".io.npz"))
    with pytest.warns(npuasync.FallbackWarning, match="FULLY_CONNECTED"):
        session = on_nnapi(path, fallback=True)
    with session:
        assert [part.device for part in session.placement] == ["nnapi:npu", "cpu"]
        assert_right(session, arrays["x"], {"output_0": arrays["y"]}, 1e-5)


def test_activations_are_fused(sim):
    on_nnapi(MLP).close()
    assert (sim["operations.FULLY_CONNECTED"], sim["operations.RELU"]) == (2, 0)


def test_settings_reach_the_driver_and_travel_with_an_export(sim, tmp_path):
    options = npuasync.Nnapi(relax_fp16=True, priority="high", compile_timeout=2, run_timeout=0.5)
    names = ["relaxed", "priority", "compile_timeout", "run_timeout", "preference"]
    with on_nnapi(MLP, options=options, performance="low_power") as session:
        session.export_sync(tmp_path / "export")
    sim.reset()
    sim["preference"] = -1
    with on_nnapi(tmp_path / "export", sample=ROW, cache=False) as session:
        assert session.cache_state == "hit"
    assert [sim[name] for name in names] == [1, 110, 2 * 10**9, 5 * 10**8, 0]


def test_floats_are_relaxed_only_on_request(sim):
    large = {"x": ROW["x"] * 1e6}
    with on_nnapi(MLP) as session:
        assert_like_onnx_runtime(session, MLP, large, 1e-5)
    assert sim["relaxed"] == 0
    with (
        on_nnapi(MLP, options=npuasync.Nnapi(relax_fp16=True)) as session,
        pytest.raises(npuasync.InputError, match="float16"),
    ):
        session.run_sync(large)
    report = npuasync.verify_sync(MLP, device="nnapi")
    assert (report.ok, report.precision, report.outputs["y"].tolerance) == (True, "float32", 0.001)


def test_an_archive_brings_its_preference(sim):
    on_nnapi(public_model("pytorch/float.pt")).close()
    assert sim["preference"] == 2
    on_nnapi(public_model("pytorch/float.pt"), performance="burst").close()
    assert sim["preference"] == 1


@pytest.mark.parametrize(
    ("setting", "error"),
    [
        ({"priority": "top"}, ValueError),
        ({"run_timeout": 0}, ValueError),
        ({"compile_timeout": "1"}, TypeError),
        ({"relax_fp16": 1}, TypeError),
    ],
)
def test_a_bad_setting(setting, error):
    with pytest.raises(error, match=next(iter(setting))):
        npuasync.Nnapi(**setting)


def test_the_drivers_cache_has_a_token_for_each_model(sim, cache_folder):
    """The simulator counts a token that stands for two as a violation."""
    other = dense(bias=(nnapi_blobs.IMMEDIATE, bytes(32)))
    relaxed = {"options": npuasync.Nnapi(relax_fp16=True)}
    compiles = [
        (dense(), {}),
        (other, {}),
        (dense(), relaxed),
        (MLP, {}),
        (dense(0), {"shapes": {"input_0": (3, 16)}}),
        (dense(0), {"shapes": {"input_0": (4, 16)}}),
    ]
    for state, hits in (("miss", 0), ("hit", len(compiles))):
        for model, options in compiles:
            with on_nnapi(model, **options) as session:
                assert session.cache_state == state
        assert sim["cache_hits"] == hits
    assert len(list((cache_folder / "npuasync-drivers").iterdir())) == len(compiles)
    on_nnapi(MLP, cache=False).close()
    assert sim["calls.Compilation_setCaching"] == 2 * len(compiles)


def test_the_drivers_files_count_towards_the_cache_limit(sim, cache_folder, monkeypatch):
    on_nnapi(dense()).close()
    (old := cache_folder / "npuasync-drivers" / "old").write_bytes(bytes(2 << 20))
    monkeypatch.setenv("NPUASYNC_CACHE_MB", "1")
    on_nnapi(MLP).close()
    assert not old.exists()


def test_an_execution_and_its_burst_are_reused(sim):
    with on_nnapi(dense(0), shapes={"input_0": (2, 16)}) as session:
        x, expected = dense_case()
        first = session.run_sync(x)
        for _ in range(5):
            session.run_sync(-x)
    assert_same(first, expected, 1e-5)
    assert (
        sim["calls.Execution_create"]
        == sim["calls.Burst_create"]
        == sim["calls.Compilation_finish"]
        == 1
    )


def test_android_10_lacks_the_later_functions(new_sim):
    sim = new_sim(
        "npu:4:29",
        without=[
            "Execution_setReusable",
            "Execution_setTimeout",
            "Compilation_setPriority",
            "Compilation_setTimeout",
        ],
    )
    sim["error.Burst_create"] = 5
    with on_nnapi(
        MLP, options=npuasync.Nnapi(priority="low", compile_timeout=1, run_timeout=1)
    ) as session:
        for sign in (1, -1):
            assert_like_onnx_runtime(session, MLP, {"x": sign * ROW["x"]}, 1e-5)
    assert sim["calls.Execution_create"] == sim["calls.Execution_compute"] == 3


def test_android_9_is_refused(new_sim):
    new_sim("npu", without=["_getDeviceCount"])
    with pytest.raises(npuasync.DeviceError, match="Android 10"):
        on_nnapi(MLP)


def test_output_shapes_are_read_back(nnapi):
    x = np.arange(6, dtype="f").reshape(2, 3)
    with on_nnapi(nnapi_blobs.tile_by_input(), sample=(x, [1, 1])) as session:
        for multiples in ([2, 1], [300, 7], [1, 2]):
            assert_same(session.run_sync((x, multiples)), {"output_0": np.tile(x, multiples)})


@pytest.mark.parametrize(
    ("code", "name", "kind"),
    [
        (10, "MISSED_DEADLINE_TRANSIENT", npuasync.DeviceError),
        (14, "DEAD_OBJECT", npuasync.DeviceLostError),
        (77, "unknown", npuasync.DeviceError),
        (8, "OUTPUT_INSUFFICIENT_SIZE", npuasync.DeviceError),
    ],
)
def test_a_failed_run_costs_only_itself(sim, code, name, kind):
    with on_nnapi(dense()) as session:
        sim["error.Execution_burstCompute"] = code
        with pytest.raises(kind) as caught:
            session.run_sync(dense_case()[0])
        assert (caught.value.backend, caught.value.code, caught.value.code_name) == (
            "nnapi",
            code,
            name,
        )
        sim["error.Execution_burstCompute"] = 0
        assert_right(session, *dense_case())


@pytest.mark.parametrize(
    "call",
    [
        "Model_addOperation",
        "Model_finish",
        "Compilation_createForDevices",
        "Compilation_finish",
        "Execution_setOutputFromMemory",
    ],
)
def test_a_failed_compile_falls_back_and_is_not_remembered(sim, call):
    sim[f"error.{call}"] = 12
    with pytest.warns(npuasync.FallbackWarning, match=call):
        session = on_nnapi(MLP, fallback=True)
    with session:
        assert session.device == "cpu"
        assert_like_onnx_runtime(session, MLP, ROW, 1e-5)
    sim[f"error.{call}"] = 0
    on_nnapi(MLP).close()


def test_integers_that_floats_would_round_stay_off_the_device(nnapi):
    model = onnx_models.add_one(dtype="int64")
    with on_nnapi(model) as session:
        assert_like_onnx_runtime(session, model, {"x": np.int64([[-5, 0, 7, 2**22]])}, 0)
        with pytest.raises(npuasync.InputError, match="it takes only"):
            session.run_sync(np.int64([[0, 0, 0, 2**24 + 1]]))


def test_a_run_on_a_buffer_that_outgrows_the_outputs_spoils_no_later_run(nnapi):
    x = np.arange(6, dtype="f").reshape(2, 3)
    with on_nnapi(nnapi_blobs.tile_by_input(), sample=(x, [1, 1])) as session:
        (buffer := session.buffer("input_0")).numpy()[:] = x
        for given, multiples in ((x, [2, 1]), (buffer, [300, 7]), (-x, [1, 2])):
            expected = {"output_0": np.tile(given, multiples)}
            assert_same(session.run_sync((given, multiples)), expected)


def test_a_verdict_holds_for_its_precision_alone(sim):
    for relaxes, checks in ((False, 1), (True, 2), (False, 2), (True, 2)):
        on_nnapi(MLP, options=npuasync.Nnapi(relax_fp16=relaxes)).close()
        assert sim["calls.Execution_burstCompute"] == checks


def test_trouble_in_one_compile_does_not_keep_later_ones_from_the_cache(sim):
    model, row = onnx_models.mlp(), {"x": np.ones((2, 64), "f")}
    with on_nnapi(model) as session:
        sim["error.Model_finish"] = 12
        with pytest.raises(npuasync.UnsupportedError):
            session.run_sync(ROW)
        sim["error.Model_finish"] = 0
        session.run_sync(row)
    with on_nnapi(model, sample=row) as session:
        assert session.cache_state == "hit"
