"""Import, threads and fork, each in an interpreter of its own."""

import pytest

from support import large_models
from support.checks import output_of, python


def test_importing_starts_no_thread_and_opens_no_library():
    script = """
        import os, re, sys, numpy
        threads = os.listdir("/proc/self/task")
        import npuasync
        print(os.listdir("/proc/self/task") == threads)
        print(re.findall("onnxruntime|LiteRt|Qnn", open("/proc/self/maps").read()))
        print({"onnxruntime", "ai_edge_litert", "asyncio", "torch", "trio"} & sys.modules.keys())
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


def test_a_forked_child_is_told_that_a_driver_cannot_work_there(npu, models):
    script = """
        import os, sys, warnings, npuasync
        warnings.simplefilter("ignore", DeprecationWarning)
        session = npuasync.compile_sync(sys.argv[1], device=sys.argv[2])
        if os.fork():
            status = os.waitstatus_to_exitcode(os.wait()[1])
            print(status, session.run_sync([[1] * 4])["y"][0, 0])
        else:
            try:
                npuasync.compile_sync(sys.argv[1], device=sys.argv[2])
            except npuasync.DeviceError as error:
                print("`spawn`" in str(error), npuasync.compile_sync(sys.argv[1]).device)
            sys.exit(3)
    """
    assert output_of(script, models[0], npu).split() == ["True", "cpu", "3", "2"]


@pytest.mark.parametrize("chain", ["onnx_chain", "tflite_chain"])
def test_children_forked_while_others_compile_and_run_can_do_so_too(chain, tmp_path, is_long):
    """The first fork comes while the engine is being opened."""
    (tmp_path / "model").write_bytes(getattr(large_models, chain)(20))
    script = """
        import os, signal, sys, threading, time, warnings, npuasync
        warnings.simplefilter("ignore", DeprecationWarning)
        def work():
            with npuasync.compile_sync(sys.argv[1]) as session:
                for future in [session.submit([[1] * 4], timeout=60) for _ in range(50)]:
                    assert future.result()["y"].tolist() == [[1] * 4]
        def churn():
            while True:
                work()
        for _ in range(2):
            threading.Thread(target=churn, daemon=True).start()
        for _ in range(int(sys.argv[2])):
            time.sleep(0.003)
            if os.fork() == 0:
                signal.alarm(20)
                work()
                os._exit(0)
            assert os.wait()[1] == 0
    """
    assert output_of(script, tmp_path / "model", 1000 if is_long else 50) == ""


def test_a_child_forked_while_a_thread_first_enters_the_core_can_enter_too(models):
    script = """
        import os, signal, sys, threading, time, warnings, npuasync
        warnings.simplefilter("ignore", DeprecationWarning)
        def work():
            session = npuasync.compile_sync(sys.argv[1], device="cpu")
            assert session.run_sync([[1] * 4])["y"].tolist() == [[2] * 4]
        def watch(frame, event, function):
            if event == "c_call" and function is npuasync._core.open:
                is_entering.set()
        is_entering = threading.Event()
        threading.setprofile(watch)
        threading.Thread(target=work).start()
        is_entering.wait()
        for _ in range(20):
            if os.fork() == 0:
                signal.alarm(30)
                work()
                os._exit(0)
        print({os.wait()[1] for _ in range(20)})
    """
    assert {output_of(script, models[0]) for _ in range(4)} == {"{0}\n"}


def test_a_dropped_session_frees_its_memory(tmp_path):
    script = """
        import sys, time, psutil, npuasync
        npuasync.devices_sync()
        def megabytes():
            return psutil.Process().memory_info().rss >> 20
        before, session = megabytes(), npuasync.compile_sync(sys.argv[1])
        session.submit([0])
        assert megabytes() > before + 150
        del session
        while megabytes() > before + 30:
            time.sleep(0.01)
    """
    for tables in (large_models.onnx_tables, large_models.tflite_tables):
        assert output_of(script, tables(tmp_path, count=2, rows=20 << 10)) == ""
