"""Whatever happens to the cache, on every backend, the next answer is right."""

import contextlib
import ctypes
import os
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support import onnx_models, oracles
from support.checks import assert_like_onnx_runtime, on_npu, output_of, python

MODEL = onnx_models.mlp((64, 512, 10), rows=1).SerializeToString()
INPUTS = {"x": np.ones((1, 64), "f")}
COMPILE = """
    import sys, numpy, npuasync
    for model in sys.argv[2:]:
        with npuasync.compile_sync(model, device=sys.argv[1], fallback=False) as session:
            print(*session.run_sync(numpy.ones((1, 64)))["y"][0])
"""


def state(device, **options):
    with on_npu(MODEL, device, **options) as session:
        assert_like_onnx_runtime(session, MODEL, INPUTS)
        return session.cache_state


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def assert_printed(output, models):
    for line, model in zip(output.splitlines(), models, strict=True):
        expected = oracles.run_onnx(model.read_bytes(), INPUTS)["y"][0]
        assert oracles.error_of(np.float32(line.split()), expected) < 0.01


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model").write_bytes(MODEL)
    return tmp_path / "model"


@pytest.mark.skipif(not shutil.which("strace"), reason="strace, which does the killing, is absent")
def test_a_writer_is_killed_at_each_change_that_it_makes(driver, model, cache_folder):
    kills = 0
    for call in ("mkdir", "flock", "write", "ftruncate", "rename,renameat,renameat2", "unlink"):
        for number in range(1, 100):
            shutil.rmtree(cache_folder, ignore_errors=True)
            tracer = ["strace", "-f", "-o", os.devnull, "-e", f"trace={call}", "-e"]
            tracer.append(f"inject={call}:signal=KILL:when={number}")
            done = python(COMPILE, driver.backend, model, under=tracer)
            if done.returncode == 0:
                break
            assert done.returncode == -signal.SIGKILL, done.stderr
            kills += 1
            state(driver.backend)
            assert state(driver.backend) == "hit"
    assert kills > 10


def test_eight_processes_race_in_a_cache_that_keeps_evicting(driver, tmp_path, monkeypatch):
    monkeypatch.setenv("NPUASYNC_CACHE_MB", "1")
    models = [tmp_path / f"model{seed}" for seed in range(5)]
    for seed, path in enumerate(models):
        path.write_bytes(onnx_models.mlp((64, 1536, 10), 1, seed).SerializeToString())
    orders = [random.Random(seed).choices(models, k=6) for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        outputs = pool.map(lambda order: output_of(COMPILE, driver.backend, *order), orders)
    for output, order in zip(outputs, orders, strict=True):
        assert_printed(output, order)


def test_a_flipped_bit_in_any_file(driver, cache_folder):
    chance = random.Random(0)
    state(driver.backend)
    for path in files_in(cache_folder) * 8:
        if data := bytearray(path.read_bytes()):
            data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
            path.write_bytes(data)
        state(driver.backend)


def test_a_session_outlives_its_entries(driver, cache_folder):
    with on_npu(MODEL, driver.backend) as session:
        for restarts in (0, 1):
            shutil.rmtree(cache_folder, ignore_errors=True)
            driver["restarts"], driver["idle"] = restarts, 1
            assert_like_onnx_runtime(session, MODEL, INPUTS)


@contextlib.contextmanager
def mounted(folder, options, flags=0):
    libc = ctypes.CDLL(None)
    if libc.mount(b"tmpfs", bytes(folder), b"tmpfs", flags, options.encode()):
        pytest.skip("a small file system cannot be mounted without privileges")
    try:
        yield
    finally:
        libc.umount2(bytes(folder), 2)


@pytest.mark.parametrize("kilobytes", [4, 16, 100, 160, 200, 340, 0])
def test_a_disk_that_fills_up_or_is_read_only(driver, tmp_path, kilobytes):
    with mounted(tmp_path, f"size={kilobytes}k", flags=kilobytes == 0):
        for _ in range(3):
            state(driver.backend, cache=tmp_path / "cache")
        assert not [path for path in files_in(tmp_path) if path.name.startswith(".")]
