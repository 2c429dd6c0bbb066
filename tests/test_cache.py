"""The compile cache."""

import os
import resource
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest

import npuasync

from support import onnx_models
from support.checks import assert_like_onnx_runtime, on_qnn, output_of
from support.onnx_models import MLP, ROW

pytestmark = pytest.mark.usefixtures("emulator")


def state(model=MLP, **options):
    with on_qnn(model, **options) as session:
        assert_like_onnx_runtime(session, model, ROW)
        return session.cache_state


def binary_in(folder):
    return max(folder.iterdir(), key=lambda entry: entry.stat().st_size)


def test_a_second_compile_neither_lowers_nor_checks(shim):
    assert state() == "miss"
    shim.reset()
    with on_qnn(MLP) as session:
        assert (session.cache_state, session.placement.check[:6]) == ("hit", "passed")
    for call in ("backendValidateOpConfig", "graphAddNode", "graphFinalize", "graphExecute"):
        assert shim[f"calls.{call}"] == 0
    assert state() == "hit"


def test_a_warm_start_needs_no_cpu_engine(monkeypatch):
    assert state() == "miss"
    monkeypatch.setenv("NPUASYNC_ORT_LIBRARY", "/absent")
    assert state() == "hit"


def test_where_it_is(cache_folder, tmp_path, monkeypatch):
    assert (state(cache=False), cache_folder.exists()) == ("off", False)
    assert [state(cache=tmp_path / "a/b"), state(cache=str(tmp_path / "a/b"))] == ["miss", "hit"]
    assert not cache_folder.exists()
    monkeypatch.delenv("NPUASYNC_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert (state(), (tmp_path / "npuasync").exists()) == ("miss", True)


def test_it_is_private(cache_folder):
    state()
    assert stat.S_IMODE(cache_folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(entry.stat().st_mode) for entry in cache_folder.iterdir()} == {0o600}
    binary_in(cache_folder).chmod(0o666)
    assert [state(), state()] == ["rebuilt", "hit"]


def test_the_key_covers_the_model_the_shapes_the_chip_and_the_sdk(tmp_path, new_shim, mlp_bytes):
    path = tmp_path / "model"
    for seed in (0, 1):
        path.write_bytes(onnx_models.mlp(rows=1, seed=seed).SerializeToString())
        os.utime(path, (0, 0))
        assert state(path) == "miss"
    assert [state(), state(options=npuasync.Qnn(57))] == ["hit", "miss"]
    for more in ([], [{"x": (2, 64)}]):
        assert state(mlp_bytes, shapes=[{"x": (1, 64)}, *more]) == "miss"
    new_shim()["other_sdk"] = 1
    assert state() == "miss"


def test_a_large_file_that_changes_under_its_old_date_is_noticed(tmp_path):
    path, states = tmp_path / "model", []
    for seed in (0, 1):
        path.write_bytes(onnx_models.mlp((64, 1024, 1024), 1, seed).SerializeToString())
        os.utime(path, (0, 0))
        time.sleep(0.1)  # A younger file is always read.
        states += [state(path), state(path)]
    assert states == ["miss", "hit"] * 2


def test_the_key_covers_external_weights(tmp_path):
    path, states = tmp_path / "model.onnx", []
    for seed in (0, 0, 1):
        (tmp_path / "weights").unlink(missing_ok=True)
        model = onnx_models.mlp(rows=1, seed=seed)
        onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
        states.append(state(path))
    assert states == ["miss", "hit", "miss"]


DAMAGE = {
    "emptied": lambda data: b"",
    "truncated": lambda data: data[:-1],
    "extended": lambda data: data + b"\0",
    "flipped": lambda data: (
        data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :]
    ),
    "of another version": lambda data: data[:8] + b"\2" + data[9:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt_and_never_loaded(shim, cache_folder, damage):
    state()
    for entry in cache_folder.iterdir():
        entry.write_bytes(DAMAGE[damage](entry.read_bytes()))
    shim.reset()
    assert state() == "rebuilt"
    assert shim["calls.graphFinalize"] == shim["calls.contextCreateFromBinary"] == 1
    assert state() == "hit"


def test_an_entry_of_another_model_is_rebuilt(cache_folder, tmp_path):
    state()
    state(onnx_models.mlp(rows=1, seed=1).SerializeToString(), cache=tmp_path)
    binary_in(tmp_path).replace(binary_in(cache_folder))
    assert state() == "rebuilt"


def test_racing_processes_compile_once(shim, tmp_path):
    (tmp_path / "model").write_bytes(MLP)
    source = """
        import ctypes, os, npuasync
        shim = ctypes.CDLL(os.environ["NPUASYNC_QNN_LIBRARY"])
        shim.driver_set(b"delay_us.graphFinalize", ctypes.c_int64(500_000))
        with npuasync.compile_sync("model", device="qnn") as session:
            print(session.cache_state, shim.driver_get(b"calls.graphFinalize"))
    """
    with ThreadPoolExecutor(8) as pool:
        outputs = pool.map(lambda _: output_of(source, cwd=tmp_path).splitlines()[-1], range(8))
    assert sorted(outputs) == ["hit 0"] * 7 + ["miss 1"]


def test_a_process_that_dies_compiling_leaves_nothing_in_the_way(shim, tmp_path):
    (tmp_path / "model").write_bytes(MLP)
    source = """
        import ctypes, os, threading, time, npuasync
        shim = ctypes.CDLL(os.environ["NPUASYNC_QNN_LIBRARY"])
        shim.driver_set(b"hold.graphFinalize", ctypes.c_int64(1))
        threading.Thread(target=lambda: npuasync.compile_sync("model", device="qnn")).start()
        while not shim.driver_get(b"inside.graphFinalize"):
            time.sleep(0.001)
        os._exit(0)
    """
    output_of(source, cwd=tmp_path)
    assert [state(), state()] == ["miss", "hit"]


def test_a_folder_that_cannot_be_made_costs_only_time(tmp_path):
    (tmp_path / "file").touch()
    assert [state(cache=tmp_path / "file/cache") for _ in range(2)] == ["miss", "miss"]


def test_a_full_disk_costs_only_time(cache_folder):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, before[1]))
    try:
        states = [state(), state()]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert states == ["miss", "miss"]
    assert {entry.suffix for entry in cache_folder.iterdir()} == {".npucache"}


def test_the_entries_used_longest_ago_make_room(cache_folder, monkeypatch):
    monkeypatch.setenv("NPUASYNC_CACHE_MB", "1")
    models = [onnx_models.mlp((64, 2048, 10), 1, seed).SerializeToString() for seed in range(6)]
    cache_folder.mkdir()
    (cache_folder / "notes.txt").write_text("not an entry")
    for model in models:
        assert [state(model), state(models[0])] == ["miss", "hit"]
    assert sum(entry.stat().st_size for entry in cache_folder.iterdir()) <= 2**20
    assert (state(models[1]), (cache_folder / "notes.txt").exists()) == ("miss", True)
