"""Very many nodes, very large weights, and very many sessions."""

import os

import numpy as np
import psutil
import pytest

import npuasync

from support import large_models, onnx_models, oracles, tflite_models
from support.checks import on_npu, output_of
from support.large_models import X
from support.waiting import until_sync


@pytest.mark.parametrize("chain", ["onnx_chain", "tflite_chain", "nnapi_chain"])
def test_fifty_thousand_nodes(chain):
    with npuasync.compile_sync(getattr(large_models, chain)(50_000)) as session:
        np.testing.assert_array_equal(*session.run_sync(X).values(), X)


def test_a_model_of_very_many_parts_keeps_the_largest_on_the_device(nnrt_sim):
    model = large_models.onnx_parts(50_000)
    with pytest.warns(npuasync.FallbackWarning):
        session = on_npu(model, "nnrt", fallback=True, cache=False)
    with session:
        assert sum(part.device != "cpu" for part in session.placement) == 10
        assert "too many parts" in session.placement[-1].nodes[1].reason
        assert (
            oracles.error_of(session.run_sync(X)["y"], oracles.run_onnx(model, {"x": X})["y"])
            < 1e-3
        )


@pytest.mark.skipif(psutil.virtual_memory().available < 8 << 30, reason="it needs 8 GiB of memory")
@pytest.mark.parametrize(("tables", "copies"), [("onnx_tables", 1.3), ("tflite_tables", 2.1)])
def test_a_model_of_over_two_gigabytes(sim, tmp_path, tables, copies):
    path = getattr(large_models, tables)(tmp_path, count=7, rows=80 << 10)
    script = """
        import os, re, sys, warnings, npuasync
        warnings.simplefilter("ignore")
        with npuasync.compile_sync(sys.argv[1], device="nnapi") as session:
            assert "over 2 GiB" in session.placement[0].nodes[0].reason
            os.rename(sys.argv[1], sys.argv[1] + ".moved")
            print(*(session.run_sync([row])["y"].mean() for row in (0, (80 << 10) - 1)))
        print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    """
    first, last, peak_kib = map(float, output_of(script, path).split())
    assert (first, last) == (0, 7)
    assert peak_kib * 1024 < copies * 7 * (320 << 20) + (100 << 20)


def test_a_hundred_sessions_share_their_threads(device):
    """Lone, slow requests are those for which a CPU engine goes wide."""
    models = [
        onnx_models.mlp((256, 256), rows=None if device == "cpu" else 1).SerializeToString(),
        tflite_models.dense(None if device == "cpu" else 1, 256, 256).encode(),
    ]
    x, threads = np.ones((512 if device == "cpu" else 1, 256), "f"), psutil.Process().num_threads
    sessions = [on_npu(model, device) for model in models]
    sessions[0].run_sync(x)
    before = threads()
    sessions += [on_npu(model, device) for model in models * 49]
    for session in sessions:
        for _ in range(20 if device == "cpu" else 1):
            session.run_sync(x)
    until_sync(lambda: threads() <= before + 5 * os.cpu_count())
    for session in sessions:
        session.close()


def test_requests_that_expire_or_are_refused_leave_no_memory(tmp_path):
    """Each has 256 KB, and the queue has room for a tenth of them."""
    script = """
        import contextlib, numpy as np, psutil, npuasync, sys
        batching = npuasync.Batching(64, max_wait=60)
        session = npuasync.compile_sync(sys.argv[1], batching=batching, max_queue=20)
        x, levels = np.ones((1, 1 << 16), "f"), []
        for _ in range(20):
            futures = []
            for _ in range(200):
                with contextlib.suppress(npuasync.OverloadedError):
                    futures.append(session.submit(x, timeout=0.02))
            [future.exception() for future in futures]
            levels.append(psutil.Process().memory_info().rss >> 20)
        print(max(levels[10:]) - max(levels[:10]))
    """
    (tmp_path / "model").write_bytes(onnx_models.identity("float32", ["rows", 1 << 16]))
    assert int(output_of(script, tmp_path / "model")) < 20


def test_the_copies_of_large_inputs_are_given_back_once_requests_stop():
    script = """
        import sys, time, numpy, psutil, npuasync
        session = npuasync.compile_sync(bytes.fromhex(sys.argv[1]))
        frame, held = numpy.ones((10_000, 1000), "f"), lambda: psutil.Process().memory_info().rss
        session.run_sync(frame)
        before = held()
        for number in range(5):
            futures = [session.submit(frame * (number + i)) for i in range(3)]
            assert [it.result()["y"].item() for it in futures] == [number + i for i in range(3)]
        while held() > before + frame.nbytes / 2:
            time.sleep(0.01)
    """
    ends = [onnx_models.value("x", None)], [onnx_models.value("y", None)]
    model = onnx_models.encoded([onnx_models.node("ReduceMin", ["x"], ["y"])], *ends)
    assert output_of(script, model.hex()) == ""
