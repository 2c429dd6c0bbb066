"""The NNRt backend: devices, options, the driver's cache and faults."""

import logging
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import npuasync
from npuasync import _libraries

from support import onnx_models, oracles, tflite_operators
from support.checks import assert_like_onnx_runtime, assert_right, on_npu, output_of
from support.onnx_models import MLP, ROW
from support.onnx_operators import Draw
from support.oracles import FIXTURES

OPTIONS = {"options": npuasync.Nnrt(relax_fp16=True, priority="high"), "performance": "burst"}


def on_nnrt(model, device="nnrt", **options):
    return on_npu(model, device, **options)


def driver_folders(cache_folder):
    return sorted((cache_folder / "npuasync-drivers").iterdir())


def quantized_conv():
    model, inputs = tflite_operators.case(tflite_operators.SMOOTH["CONV_2D"], 0, "int8")
    return model, inputs, oracles.run_tflite(model, inputs)


@pytest.fixture
def device_with(new_sim):
    return lambda *traits: new_sim(f"npu:3:{'+'.join(traits)}", backend="nnrt")


def test_a_simulator_is_no_hardware_and_auto_passes_it_over(nnrt_sim):
    (device,) = (it for it in npuasync.devices_sync() if it.backend == "nnrt")
    assert (device.id, device.is_hardware) == ("nnrt:sim-npu", False)
    with npuasync.compile_sync(MLP) as session:
        assert session.device == "cpu"


def test_devices_on_openharmony(new_sim, monkeypatch):
    monkeypatch.setattr(sys.implementation, "_multiarch", "aarch64-linux-ohos")
    assert _libraries.Host.current().system == "ohos"
    new_sim("sample:1,gpu:2,npu:3,other:0", backend="nnrt")
    found = {it.name: it.is_hardware for it in npuasync.devices_sync() if it.backend == "nnrt"}
    assert list(found.items()) == [("npu", True), ("gpu", True), ("other", True), ("sample", False)]
    for wanted, chosen in {"auto": "npu", "nnrt": "npu", "nnrt:sample": "sample"}.items():
        with on_nnrt(MLP, wanted) as session:
            assert session.device == f"nnrt:{chosen}"


@pytest.mark.parametrize(
    ("devices", "level", "cause"), [("", "12", "no device"), ("npu", "11", "API 12")]
)
def test_a_library_that_cannot_be_used(new_sim, monkeypatch, devices, level, cause):
    monkeypatch.setenv("NNRT_SIM_API", level)
    new_sim(devices, backend="nnrt")
    with pytest.raises(npuasync.DeviceError, match=cause):
        on_nnrt(MLP)


def test_a_model_is_built_once_with_its_activations_and_tensors(nnrt_sim):
    with on_nnrt(MLP) as session:
        for sign in (1, -1, 2):
            assert_like_onnx_runtime(session, MLP, {"x": sign * ROW["x"]}, 1e-5)
    assert (nnrt_sim["operations.FULL_CONNECTION"], nnrt_sim["operations.RELU"]) == (2, 0)
    calls = ["Compilation_Build", "Executor_Construct", "Tensor_Create"]
    assert [nnrt_sim[f"calls.{name}"] for name in calls] == [1, 1, 2]


def test_runs_on_one_compilation_take_turns(nnrt_sim):
    nnrt_sim["delay_us.Executor_RunSync"] = 2000
    with on_nnrt(MLP, workers=4) as session, ThreadPoolExecutor(8) as pool:
        list(pool.map(session.run_sync, [ROW] * 16))
    assert nnrt_sim["peak.Executor_RunSync"] == 1


def test_an_output_of_another_shape_is_an_error(nnrt_sim):
    with on_nnrt(MLP) as session:
        nnrt_sim["extra_row"] = 1
        with pytest.raises(npuasync.DeviceError, match=r'"y" the shape \(2, '):
            session.run_sync(ROW)
        nnrt_sim["extra_row"] = 0
        assert_like_onnx_runtime(session, MLP, ROW, 1e-5)


def test_options_reach_the_driver_and_travel_with_an_export(nnrt_sim, tmp_path):
    def applied():
        return [nnrt_sim[name] for name in ("fp16", "priority", "performance")]

    with on_nnrt(MLP, **OPTIONS) as session:
        session.export_sync(tmp_path / "export")
        with pytest.raises(npuasync.InputError, match="float16"):
            session.run_sync(ROW["x"] * 1e6)
    on_nnrt(MLP).close()
    assert applied() == [0, 0, 0]
    on_nnrt(tmp_path / "export", cache=False).close()
    assert applied() == [1, 3, 4]


@pytest.mark.parametrize(
    "lacking", ["priority", "fp16 cache", "performance", "cache fp16 performance priority"]
)
def test_an_option_that_the_device_refuses_is_dropped_and_logged(device_with, caplog, lacking):
    sim, lacking = device_with(*lacking.split()), lacking.split()
    with caplog.at_level(logging.WARNING, "npuasync"), on_nnrt(MLP, **OPTIONS) as session:
        assert_like_onnx_runtime(session, MLP, ROW, 1e-5)
    for name, value in {"fp16": 1, "priority": 3, "performance": 4, "cache": 1}.items():
        assert sim[name] == (0 if name in lacking else value)
        assert caplog.text.count(f"{name}`, so it is dropped") == (name in lacking)


@pytest.mark.parametrize(
    ("setting", "error"), [({"priority": "top"}, ValueError), ({"relax_fp16": 1}, TypeError)]
)
def test_a_bad_setting(setting, error):
    with pytest.raises(error, match=next(iter(setting))):
        npuasync.Nnrt(**setting)


@pytest.mark.parametrize("answers", ["honest", "silent", "boastful"])
def test_a_gap_is_found_whatever_the_device_says(device_with, answers):
    sim, d = device_with("TANH", answers), Draw(0)
    hidden = d.Tanh(d.MatMul(d.x((1, 256)), d.kernel((256, 256))))
    model = d.model(d.MatMul(hidden, d.kernel((256, 256))))
    for state in ("miss", "hit"):
        with pytest.warns(npuasync.FallbackWarning, match="TANH"):
            session = on_nnrt(model, fallback=True)
        with session:
            assert [part.device for part in session.placement] == ["nnrt:npu", "cpu", "nnrt:npu"]
            assert session.cache_state == state
            assert_like_onnx_runtime(session, model, d.inputs, 1e-5)
    assert sim["cache_hits"] == 2


def test_a_silent_device_that_takes_all_is_not_asked_further(device_with):
    sim = device_with("silent")
    on_nnrt(MLP).close()
    assert sim["calls.Compilation_Build"] == 1


def test_a_quantized_model_stays_quantized(nnrt_sim):
    model, inputs, expected = quantized_conv()
    with on_nnrt(model) as session:
        assert_right(session, inputs, expected, 0.02)
    assert nnrt_sim["operations.QUANT_DTYPE_CAST"] == 0


def test_a_silent_device_without_int8(device_with):
    device_with("silent", "int8")
    with pytest.raises(npuasync.UnsupportedError, match="refuses CONV2D of int8"):
        on_nnrt(quantized_conv()[0])


def test_casts_that_misread_their_types_are_not_used(device_with):
    device_with("api-casts")
    model, _ = tflite_operators.case(tflite_operators.SMOOTH["EXP"], 0, "int8")
    with pytest.raises(npuasync.UnsupportedError, match="QUANT_DTYPE_CAST gives wrong numbers"):
        on_nnrt(model)


def test_verify_names_a_node_past_the_limit_of_outputs(nnrt_sim):
    d = Draw(0)
    x = d.x((1, 8))
    for _ in range(250):
        x = d.Sin(x)
    # The device's GELU is the exact one, and the last node blows the slight difference up.
    model = d.model(d.Sin(d.Mul(d.Gelu(d.Add(x, 1.0), approximate="tanh"), 1e4)))
    report = npuasync.verify_sync(model.SerializeToString(), d.inputs, device="nnrt")
    assert report.first_divergence.name == model.graph.node[-1].name


def test_the_drivers_cache_has_a_folder_for_each_compilation(nnrt_sim, cache_folder):
    compiles = [(MLP, {}), (MLP, OPTIONS), (onnx_models.mlp((64, 8), rows=1), {})]
    for hits in (0, len(compiles)):
        for model, options in compiles:
            on_nnrt(model, **options).close()
        assert nnrt_sim["cache_hits"] == nnrt_sim["calls.Compilation_ConstructForCache"] == hits
    assert len(driver_folders(cache_folder)) == len(compiles)
    nnrt_sim.reset()
    on_nnrt(MLP, cache=False).close()
    assert nnrt_sim["calls.Compilation_SetCache"] == 0


def swap_words(folder):
    blob = bytearray((folder / "0.nncache").read_bytes())
    blob[400:408] = blob[404:408] + blob[400:404]
    (folder / "0.nncache").write_bytes(blob)


DAMAGE = {
    "that NNRt's checksum misses": swap_words,
    "that crashes NNRt": lambda it: (it / "cache_info.nncache").write_text(
        '{"data":{"version":""}}'
    ),
    "by a killed writer": lambda it: (it / "npuasync-seal").write_bytes(b""),
    "to the folder": lambda it: (shutil.rmtree(it), it.touch()),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_the_drivers_cache(nnrt, cache_folder, damage):
    on_nnrt(MLP).close()
    DAMAGE[damage](*driver_folders(cache_folder))
    for _ in range(2):
        with on_nnrt(MLP) as session:
            assert_like_onnx_runtime(session, MLP, ROW, 1e-5)


def test_a_folder_is_evicted_only_when_no_session_needs_it(nnrt_sim, cache_folder, monkeypatch):
    monkeypatch.setenv("NPUASYNC_CACHE_MB", "1")
    large = [onnx_models.mlp((64, width, 10), rows=1) for width in (3000, 3001, 3002)]
    with on_nnrt(MLP) as session:
        (folder,) = driver_folders(cache_folder)
        for model in large[:2]:
            on_nnrt(model).close()
        nnrt_sim["idle"] = 1
        assert_like_onnx_runtime(session, MLP, ROW, 1e-5)
    on_nnrt(large[2]).close()
    assert folder not in driver_folders(cache_folder)


def test_racing_processes_share_a_folder(nnrt, tmp_path):
    (tmp_path / "model.onnx").write_bytes(MLP)
    source = """
        import sys, numpy as np, npuasync
        with npuasync.compile_sync(sys.argv[1], device="nnrt", fallback=False) as session:
            print(session.run_sync(np.ones((1, 64), "f"))["y"].sum())
    """
    with ThreadPoolExecutor(4) as pool:
        sums = list(pool.map(lambda _: float(output_of(source, tmp_path / "model.onnx")), range(4)))
    np.testing.assert_allclose(
        sums, oracles.run_onnx(MLP, {"x": np.ones((1, 64), "f")})["y"].sum(), 1e-4
    )


@pytest.mark.parametrize(
    "call",
    [
        "Model_Construct",
        "Model_SetTensorData",
        "Model_AddOperation",
        "Model_Finish",
        "Compilation_Construct",
        "Compilation_Build",
        "Executor_Construct",
        "Executor_CreateOutputTensorDesc",
        "Tensor_Create",
    ],
)
def test_a_failed_call_falls_back_and_is_not_remembered(nnrt_sim, call):
    npuasync.devices_sync()
    nnrt_sim[f"error.{call}"] = 3
    with pytest.warns(npuasync.FallbackWarning, match=call):
        session = on_nnrt(MLP, fallback=True)
    with session:
        assert_like_onnx_runtime(session, MLP, ROW, 1e-5)
    nnrt_sim[f"error.{call}"] = 0
    on_nnrt(MLP).close()


def test_a_stored_file_of_version_1(nnrt_sim):
    with on_nnrt(FIXTURES / "version1-nnrt.npuasync") as session:
        assert (session.cache_state, nnrt_sim["priority"]) == ("hit", 1)
        assert_like_onnx_runtime(session, onnx_models.mlp((64, 8, 4), rows=1), ROW, 1e-5)
