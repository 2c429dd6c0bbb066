"""Where libraries are looked for, also on hosts that these tests can only pose as."""

import os
import sys

import pytest

import npuasync
from npuasync._devices import survey
from npuasync._libraries import Host, prepare_libraries

from support import onnx_models
from support.checks import on_npu


@pytest.fixture
def host(monkeypatch, tmp_path):
    """Poses as a host that has only the given files."""
    for name in ("ADSP_LIBRARY_PATH", "QNN_SDK_ROOT", "QAIRT_SDK_ROOT", "LD_LIBRARY_PATH"):
        # Set first, so that whatever the code under test writes is undone too.
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)

    def pose(host, *files):
        for file in files:
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).touch()
        monkeypatch.setattr(Host, "current", lambda: host)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path", [str(tmp_path / "site-packages")])
            return prepare_libraries()

    return pose


@pytest.mark.parametrize(
    ("system", "folder", "library"),
    [
        (Host("linux", True), "onnxruntime_qnn", "lib{}.so"),
        (Host("win32", True), "onnxruntime_qnn", "{}.dll"),
        (Host("win32", True, emulated_x64=True), "onnxruntime_qnn/libs/arm64ec", "{}.dll"),
    ],
)
def test_a_snapdragon_uses_the_wheels_libraries_and_skeletons(
    host, tmp_path, system, folder, library
):
    folder = tmp_path / "site-packages" / folder
    files = [folder / library.format(stem) for stem in ("QnnHtp", "QnnGpu", "QnnSystem")]
    found = host(system, *files, folder / "libQnnHtpV73Skel.so").qnn
    assert [found.htp.path, found.gpu.path, found.system.path] == files
    assert os.environ["ADSP_LIBRARY_PATH"].split(";")[0] == str(folder)


@pytest.mark.parametrize(
    ("system", "library"),
    [
        ("linux", "aarch64-oe-linux-gcc11.2/libQnnHtp.so"),
        ("linux", "aarch64-ubuntu-gcc9.4/libQnnHtp.so"),
        ("android", "aarch64-android/libQnnHtp.so"),
        ("win32", "aarch64-windows-msvc/QnnHtp.dll"),
    ],
)
def test_an_sdk_is_found_and_the_users_dsp_path_is_kept(
    host, tmp_path, monkeypatch, system, library
):
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path / "sdk"))
    monkeypatch.setenv("ADSP_LIBRARY_PATH", "/mine")
    skeletons = [tmp_path / f"sdk/lib/hexagon-v{v}/unsigned/libQnnHtpV{v}Skel.so" for v in (73, 75)]
    files = [f"sdk/lib/{library}", "sdk/lib/x86_64-linux-clang/libQnnHtp.so", *skeletons]
    for _ in range(2):
        assert host(Host(system, True), *files).qnn.htp.path == tmp_path / files[0]
        assert (
            os.environ["ADSP_LIBRARY_PATH"] == f"{skeletons[0].parent};{skeletons[1].parent};/mine"
        )


def test_an_x86_host_sets_no_dsp_path(host, tmp_path):
    library = tmp_path / "site-packages/onnxruntime_qnn/libs/amd64/QnnHtp.dll"
    assert host(Host("win32", False), library).qnn.htp.path == library
    assert "ADSP_LIBRARY_PATH" not in os.environ


@pytest.mark.parametrize(
    ("system", "file"),
    [("win32", "onnxruntime.dll"), ("darwin", "libonnxruntime.1.32.0.dylib")],
)
def test_onnx_runtime_is_found_under_each_systems_name(host, system, file):
    found = host(Host(system, True), f"site-packages/onnxruntime/capi/{file}")
    assert found.onnxruntime.path.name == file


def test_the_working_directory_is_never_searched(tmp_path, monkeypatch):
    (tmp_path / "ai_edge_litert").mkdir()
    for name in ("ai_edge_litert/libLiteRt.so", "libLiteRt.so"):
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", ".", str(tmp_path)])
    assert prepare_libraries().litert.path is None


def test_the_working_directory_may_have_been_deleted(device, tmp_path, monkeypatch):
    (release := tmp_path / "release").mkdir()
    monkeypatch.chdir(release)
    release.rmdir()
    with on_npu(onnx_models.mlp(rows=1), device) as session:
        assert session.device.startswith(device)


@pytest.mark.parametrize(
    ("name", "absent"), [("QNN", "qnn:htp"), ("ORT", "cpu (ONNX)"), ("LITERT", "cpu (TFLite)")]
)
def test_a_named_library_is_the_only_one_tried(monkeypatch, tmp_path, name, absent):
    monkeypatch.setenv(f"NPUASYNC_{name}_LIBRARY", str(tmp_path / "nothing.so"))
    assert f"NPUASYNC_{name}_LIBRARY names {tmp_path}/nothing.so" in survey()[1][absent]


def test_a_library_of_another_kind_is_refused(monkeypatch, shim_library, mlp_bytes):
    monkeypatch.setenv("NPUASYNC_ORT_LIBRARY", str(shim_library))
    with pytest.raises(npuasync.DeviceError, match="has no function OrtGetApiBase"):
        npuasync.compile_sync(mlp_bytes)


def test_on_arm_the_chip_is_read_from_the_driver(new_shim):
    new_shim(on_arm=True)
    device = npuasync.devices_sync()[0]
    # The platform info that Qualcomm's emulator gives.
    assert (device.id, device.is_hardware) == ("qnn:htp", True)
    assert device.name == "HTP of SM8350, SoC 30, V68"


def test_a_dsp_that_does_not_start_is_diagnosed(new_shim, tmp_path):
    shim = new_shim(on_arm=True)
    shim["error.deviceCreate"] = 14001
    reason = survey()[1]["qnn:htp"]
    for words in ("QNN_DEVICE_ERROR_INVALID_CONFIG", "libQnnHtpV*Skel.so", "ADSP_LIBRARY_PATH"):
        assert words in reason
    assert f"not found in {tmp_path}" in reason
    assert (shim["live.backend"], shim["live.log"]) == (0, 0)


@pytest.mark.parametrize(
    ("unit", "backend_id", "is_hardware"), [("Gpu", 4, True), ("Cpu", 3, False)]
)
def test_other_units_appear_where_their_libraries_start(
    new_shim, add_one, unit, backend_id, is_hardware
):
    npuasync.devices_sync()
    shim = new_shim(f"libQnn{unit}.so", on_arm=True)
    shim["backend_id"], shim["error.deviceCreate"] = backend_id, 1000
    found = {device.id: device.is_hardware for device in npuasync.devices_sync()}
    assert found[f"qnn:{unit.lower()}"] is is_hardware
    with pytest.raises(npuasync.UnsupportedError, match="is for qnn:htp"):
        npuasync.compile_sync(add_one, device=f"qnn:{unit.lower()}")


def test_an_interface_with_other_slot_numbers_is_not_called(new_shim):
    shim = new_shim()
    shim["api_minor"] = 7
    assert "offers backend 6 with API 2.7" in survey()[1]["qnn:htp"]
    assert shim["calls.logCreate"] == 0
