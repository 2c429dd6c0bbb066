"""Import, threads, exit and fork, each in an interpreter of its own."""

import pytest

from support import onnx_models, tflite_models
from support.checks import output_of, python


@pytest.fixture
def models(tmp_path, add_one):
    """A model for each engine, all taking shape (1, 4)."""
    (tmp_path / "onnx").write_bytes(onnx_models.add_one().SerializeToString())
    (tmp_path / "tflite").write_bytes(tflite_models.dense(1, 4).encode())
    return [tmp_path / "onnx", tmp_path / "tflite", add_one]


def test_importing_starts_no_thread_and_opens_no_library():
    script = """
        import os, re, sys, numpy
        threads = os.listdir("/proc/self/task")
        import npuasync
        print(os.listdir("/proc/self/task") == threads)
        print(re.findall("onnxruntime|LiteRt|Qnn", open("/proc/self/maps").read()))
        print({"onnxruntime", "ai_edge_litert", "trio"} & sys.modules.keys())
    """
    assert output_of(script).split() == ["True", "[]", "set()"]


def test_drivers_print_nothing_and_import_no_vendor_package(models):
    script = """
        import ctypes, sys, npuasync
        npuasync.devices_sync()
        for model in sys.argv[1:]:
            npuasync.compile_sync(model).run_sync([[0] * 4])
        assert not {"onnxruntime", "onnxruntime_qnn", "ai_edge_litert"} & sys.modules.keys()
        ctypes.CDLL(None).puts(b"C's own output still arrives")
    """
    assert output_of(script, *models) == "C's own output still arrives\n"


def test_sessions_share_threads_and_the_last_takes_them_along(models):
    script = """
        import os, sys, time, npuasync
        def threads():
            return len(os.listdir("/proc/self/task"))
        npuasync.devices_sync()
        before = threads()
        sessions = [npuasync.compile_sync(model) for model in sys.argv[1:] * 20]
        for future in [session.submit([[0] * 4]) for session in sessions]:
            future.result()
        assert threads() <= before + os.cpu_count() + 1
        del sessions
        while threads() > before:
            time.sleep(0.01)
    """
    assert output_of(script, *models[:2]) == ""


def test_exit_under_load_is_silent(models):
    script = """
        import asyncio, sys, threading, npuasync
        sessions = [npuasync.compile_sync(model) for model in sys.argv[1:]]
        def hammer():
            while True:
                for session in sessions:
                    session.run_sync([[0] * 4])
        async def main():
            global tasks
            tasks = [asyncio.create_task(s.run([[0] * 4])) for s in sessions * 300]
            await tasks[0]
        threading.Thread(target=hammer, daemon=True).start()
        threading.Thread(target=npuasync.compile_sync, args=sys.argv[-1:], daemon=True).start()
        asyncio.run(main())
        futures = [session.submit([[0] * 4]) for session in sessions * 300]
    """
    for _ in range(8):
        assert output_of(script, *models) == ""


STUCK = """
        import ctypes, os, signal, sys, threading, time, npuasync
        shim = ctypes.CDLL(os.environ["NPUASYNC_QNN_LIBRARY"])
        session = npuasync.compile_sync(sys.argv[1])
        shim.driver_set(b"hold.graphExecute", 1)
        def wait_until_stuck():
            while not shim.driver_get(b"inside.graphExecute"):
                time.sleep(0.001)
"""


def test_exit_with_a_stuck_driver_keeps_the_status(shim, add_one):
    script = """
        session.submit([[0] * 4])
        wait_until_stuck()
        sys.exit(7)
    """
    done = python(STUCK + script, add_one)
    assert (done.returncode, done.stderr) == (7, "")


def test_ctrl_c_interrupts_run_sync(shim, add_one):
    script = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=lambda: (wait_until_stuck(), signal.raise_signal(2))).start()
        try:
            session.run_sync([[0] * 4])
        except KeyboardInterrupt:
            print("interrupted")
        shim.driver_set(b"hold.graphExecute", 0)
        print(session.run_sync([[1] * 4])["y"][0, 0])
    """
    assert output_of(STUCK + script, add_one).split() == ["interrupted", "2"]


def test_a_forked_child_gets_errors_or_answers_but_never_hangs(models):
    script = """
        import asyncio, os, sys, warnings, npuasync
        warnings.simplefilter("ignore", DeprecationWarning)
        sessions = [npuasync.compile_sync(model) for model in sys.argv[1:]]
        answers = [session.run_sync([[1] * 4], timeout=60)["y"] for session in sessions]
        if os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        for model, inherited, answer in zip(sys.argv[1:], sessions, answers):
            try:
                inherited.run_sync([[1] * 4])
            except npuasync.ClosedError:
                inherited.close()
                print("inherited")
            try:
                session = npuasync.compile_sync(model)
                print((asyncio.run(session.run([[1] * 4], timeout=60))["y"] == answer).all())
            except npuasync.DeviceError as error:
                print("spawn" in str(error) and "spawn")
    """
    expected = ["inherited", "True", "inherited", "True", "inherited", "spawn"]
    assert output_of(script, *models).split() == expected


def test_an_exit_handler_can_await(models):
    script = """
        import asyncio, atexit, sys
        loop = asyncio.new_event_loop()
        atexit.register(lambda: print(loop.run_until_complete(session.run([[1] * 4]))["y"]))
        import npuasync
        session = loop.run_until_complete(npuasync.compile(sys.argv[1]))
    """
    assert output_of(script, models[0]) == "[[2 2 2 2]]\n"


def test_a_task_can_run_the_loop_anew_as_in_notebooks(models):
    script = """
        import asyncio, sys, nest_asyncio, npuasync
        nest_asyncio.apply()
        async def cell():
            session = await npuasync.compile(sys.argv[1])
            print(asyncio.run(session.run([[1] * 4]))["y"])
        asyncio.run(cell())
    """
    assert output_of(script, models[0]) == "[[2 2 2 2]]\n"


def test_a_pending_future_is_refused_in_a_forked_child(shim, add_one):
    script = """
        future = session.submit([[0] * 4])
        if os.fork() == 0:
            try:
                future.result()
            except npuasync.ClosedError:
                print("inherited", flush=True)
            os._exit(0)
        os.wait()
        shim.driver_set(b"hold.graphExecute", 0)
        print(future.result()["y"][0, 0])
    """
    assert python(STUCK + script, add_one).stdout.split() == ["inherited", "1"]
