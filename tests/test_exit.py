"""The end of a process that closes nothing."""

import collections
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import large_models
from support.checks import python

PROGRAM = Path(__file__).with_name("support") / "ending.py"
# The status, and the last line of Python's own traceback.
ENDINGS = {
    "exit": (0, ""),
    "exception": (1, "LookupError: on purpose\n"),
    "interrupt": (-signal.SIGINT, "KeyboardInterrupt\n"),
    "closed-loop": (0, ""),
    "dropped": (0, ""),
}
TRACEBACK = r"(?m)^(Traceback .*|  .*|During handling .*|asyncio.exceptions.CancelledError|)\n"


@pytest.mark.parametrize("moment", ["load", "compile"])
@pytest.mark.parametrize("way", ENDINGS)
def test_it_ends_with_its_status_and_no_noise(
    shim, sim, nnrt_sim, models, tmp_path, is_long, way, moment
):
    (slow_model := tmp_path / "slow").write_bytes(large_models.onnx_chain(300))

    def run(seed):
        command = [sys.executable, "-P", PROGRAM, way, moment, str(seed), slow_model, *models]
        done = subprocess.run(command, capture_output=True, text=True, timeout=30)
        return done.returncode, done.stdout + re.sub(TRACEBACK, "", done.stderr)

    runs = 200 if is_long else 2
    with ThreadPoolExecutor(2) as pool:
        assert collections.Counter(pool.map(run, range(runs))) == {ENDINGS[way]: runs}


@pytest.mark.parametrize("caller", ["asyncio.run(session.run(Slow()))", "asyncio.run(resumed())"])
def test_a_daemon_thread_in_code_that_the_core_called_does_not_crash_the_exit(models, caller):
    script = """
        import asyncio, sys, threading, time, npuasync
        session, is_inside = npuasync.compile_sync(sys.argv[1]), threading.Event()
        class Slow:
            def __array__(self, *arguments, **options):
                is_inside.set()
                while True:
                    time.sleep(0.001)
        async def resumed():
            await session.run([[1] * 4])
            Slow().__array__()
        class Lingering:
            def __del__(self, sleep=time.sleep):
                sleep(0.1)
        sys.modules["lingering"] = Lingering()
        threading.Thread(target=lambda: eval(sys.argv[2]), daemon=True).start()
        is_inside.wait()
        sys.exit(7)
    """
    done = python(script, models[0], caller)
    assert (done.returncode, done.stderr) == (7, "")


def test_a_compile_that_outlasts_the_wait_does_not_crash_the_exit(shim, tmp_path):
    """The emulator is at work when the process leaves."""
    (tmp_path / "model").write_bytes(large_models.tflite_chain(20_000))
    script = """
        import ctypes, os, sys, threading, time, npuasync
        shim = ctypes.CDLL(os.environ["NPUASYNC_QNN_LIBRARY"])
        compile = lambda: npuasync.compile_sync(sys.argv[1], device="qnn")
        threading.Thread(target=compile, daemon=True).start()
        while not shim.driver_get(b"inside.graphFinalize"):
            time.sleep(0.001)
        print("left", end="")
        sys.exit(7)
    """
    done = python(script, tmp_path / "model")
    assert (done.returncode, done.stdout, done.stderr) == (7, "left", "")
