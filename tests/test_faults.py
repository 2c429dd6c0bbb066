"""Drivers that fail, restart and hang."""

import asyncio
import contextlib
import functools
import warnings

import anyio
import numpy as np
import onnx
import pytest

import npuasync
from npuasync import DeviceLostError, FallbackWarning

from support import onnx_models, oracles
from support.checks import assert_right, on_npu, row
from support.drivers import is_holding
from support.onnx_models import node, value
from support.waiting import until, until_sync

MODEL = onnx_models.mlp((8, 4), rows=1).SerializeToString()
FREE_MODEL = onnx_models.mlp((8, 4)).SerializeToString()
OUT_OF_MEMORY = {"qnn": 1002, "nnapi": 1, "nnrt": 3}
FOR_EVER = 2**62


@functools.cache
def case(number=0):
    inputs = {"x": np.random.default_rng(number).normal(size=(1, 8)).astype("f")}
    return inputs, oracles.run_onnx(MODEL, inputs)


def assert_answers(futures):
    for number, future in enumerate(futures):
        assert oracles.error_of(future.result()["y"], case(number)[1]["y"]) < 0.01


@contextlib.contextmanager
def failing(driver, first, last, code):
    """Calls are counted from now on."""
    driver["calls"] = 0
    driver["fail_with"], driver["fail_from"], driver["fail_to"] = code, first, last
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        yield
    driver["fail_to"] = 0


def each_fault(driver, work):
    """Each call that `work` makes fails alone, with all after it, and as a lost device."""
    driver["calls"] = 0
    work()
    calls, exhausted = driver["calls"], OUT_OF_MEMORY[driver.backend]
    assert calls > 0
    for number in range(1, calls + 1):
        yield failing(driver, number, number, exhausted)
        yield failing(driver, number, FOR_EVER, exhausted)
        yield failing(driver, number, number, driver.lost)


def assert_nothing_is_left(driver, devices):
    until_sync(lambda: not is_holding(driver, driver.backend) and driver["live.device"] == devices)


@pytest.mark.parametrize("fallback", [True, False])
def test_each_call_of_a_compile_fails_in_turn(driver, tmp_path, fallback):
    npuasync.devices_sync()
    devices = driver["live.device"]
    refusals = () if fallback else (npuasync.DeviceError, npuasync.ModelError)
    faults = each_fault(driver, lambda: on_npu(MODEL, driver.backend).close())
    for number, fault in enumerate(faults):
        cache, session = tmp_path / str(number), None
        with fault, contextlib.suppress(*refusals):
            session = on_npu(MODEL, driver.backend, fallback=fallback, cache=cache)
        if session:
            with session, warnings.catch_warnings(action="ignore", category=FallbackWarning):
                assert_right(session, *case())
        assert_nothing_is_left(driver, devices)
        if fallback:
            with on_npu(MODEL, driver.backend, cache=cache) as session:
                assert session.device != "cpu"


def test_each_call_of_a_run_fails_in_turn(driver):
    on_npu(MODEL, driver.backend).close()
    devices, (inputs, expected) = driver["live.device"], case()

    def run(session):
        assert_right(session, inputs, expected)
        with session.buffer("x") as x, session.buffer("y") as y:
            x.numpy()[...] = inputs["x"]
            assert oracles.error_of(session.run_sync(x, out=y)["y"], expected["y"]) < 0.01

    session = on_npu(MODEL, driver.backend)
    for fault in each_fault(driver, functools.partial(run, session)):
        session.close()
        assert_nothing_is_left(driver, devices)
        session = on_npu(MODEL, driver.backend)
        with fault, contextlib.suppress(npuasync.DeviceError, MemoryError):
            run(session)
        run(session)
    session.close()


def test_each_call_of_a_librarys_start_fails_in_turn(driver, new_shim, new_sim):
    name = driver.backend
    fresh = (
        new_shim()
        if name == "qnn"
        else new_sim("npu:4:31" if name == "nnapi" else "npu:3", backend=name)
    )
    number, is_listed = 0, False
    while not is_listed:
        assert (fresh["live.backend"], fresh["live.log"], is_holding(fresh, name)) == (0, 0, False)
        with failing(fresh, number := number + 1, number, OUT_OF_MEMORY[name]):
            is_listed = any(device.backend == name for device in npuasync.devices_sync())
    assert number > 4
    with on_npu(MODEL, name) as session:
        assert_right(session, *case())


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("model", [MODEL, FREE_MODEL], ids=["fixed", "free"])
def test_queued_requests_survive_a_restart(driver, model, cache, caplog):
    with on_npu(model, driver.backend, cache=cache) as session:
        assert_right(session, *case())
        driver.reset()
        with driver.holding():
            futures = [session.submit(case(number)[0]) for number in range(20)]
            until_sync(lambda: driver[f"inside.{driver.run}"])
            driver["restarts"] = 1
        assert_answers(futures)
        assert (session.device != "cpu", session.stats().failed) == (True, 0)
    assert (driver[f"calls.{driver.load}"], driver["calls.graphFinalize"]) == (1, 0)
    assert driver["cache_hits"] == (cache and driver.backend != "qnn")
    assert caplog.text.count("the device was lost, and is back") == 1


def test_every_session_of_a_device_recovers(driver):
    batching = npuasync.Batching(4)
    sessions = [on_npu(MODEL, driver.backend, workers=workers) for workers in (1, 4)]
    sessions.append(on_npu(FREE_MODEL, driver.backend, batching=batching))
    for restarts in (1, 2, 3):
        driver["restarts"] = restarts
        for futures in [[it.submit(case(number)[0]) for number in range(9)] for it in sessions]:
            assert_answers(futures)
    for session in sessions:
        session.close()


@pytest.mark.parametrize("name", ["add4_qnn.bin", "add4.onnx"])
def test_a_precompiled_model_recovers_without_its_files(shim, add_one, tmp_path, name):
    for file in ("add4_qnn.bin", "add4.onnx"):
        (tmp_path / file).write_bytes(add_one.with_name(file).read_bytes())
    with npuasync.compile_sync(tmp_path / name, performance="burst") as session:
        add_one_copy, corner = tmp_path / "add4_qnn.bin", shim["corner"]
        add_one_copy.write_bytes(b"")
        shim["restarts"], shim["corner"] = 1, 0
        assert session.run_sync(row(1))["y"].tolist() == [[2] * 4]
        assert (shim["live.context"], shim["live.vote"], shim["corner"]) == (1, 1, corner)


def test_a_precompiled_model_recovers_without_its_external_data(shim, tmp_path):
    nodes = [node("Relu", ["x"], ["r"]), node("Det", ["r"], ["y"])]
    path = tmp_path / "model.onnx"
    oracles.precompile(onnx_models.model(nodes, [value("x", [2, 2])], [value("y", [])]), path)
    model = onnx.load(path)
    model.graph.node.append(node("Mul", ["y", "w"], ["z"]))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(999, dtype="f"), "w"))
    model.graph.output.append(value("z", [999]))
    onnx.save(model, path, save_as_external_data=True, location="data")
    with npuasync.compile_sync(path) as session:
        (tmp_path / "data").unlink()
        shim["restarts"] = 1
        assert session.run_sync(np.eye(2, dtype="f"))["z"] == pytest.approx(range(999), 1e-3)


def test_a_stream_keeps_its_state_over_a_restart(driver):
    with on_npu(onnx_models.add_one(), driver.backend) as session, session.stream({"y": "x"}) as it:
        for step in range(1, 4):
            driver["restarts"] = step
            it.run_sync({})
        assert it.state["x"].tolist() == [[3] * 4]


@pytest.mark.parametrize("failing_call", ["run", "load"])
def test_a_device_that_stays_lost_is_an_error_until_it_is_back(driver, failing_call):
    control = f"error.{getattr(driver, failing_call)}"
    with on_npu(MODEL, driver.backend) as session:
        driver.reset()
        driver["restarts"], driver[control] = 1, driver.lost
        for future in [session.submit(case()[0]) for _ in range(200)]:
            with pytest.raises(DeviceLostError, match="has not come back") as caught:
                future.result()
            assert (caught.value.backend, caught.value.code) == (driver.backend, driver.lost)
        assert driver[f"calls.{driver.load}"] < 20
        driver[control] = 0
        assert_right(session, *case())


def test_the_cpu_stands_in_until_the_device_is_back(driver):
    with on_npu(MODEL, driver.backend, fallback=True) as session:
        device, driver[f"error.{driver.run}"] = session.device, driver.lost
        with pytest.warns(FallbackWarning, match=f"until {device} is back") as warned:
            assert_answers([session.submit(case(number)[0]) for number in range(50)])
        assert (len(warned), session.device) == (1, "cpu")
        assert "has not come back" in session.placement[0].nodes[0].reason
        driver[f"error.{driver.run}"] = 0
        until_sync(lambda: assert_right(session, *case()) or session.device == device)


def test_a_new_shape_waits_for_a_restart(driver):
    with on_npu(FREE_MODEL, driver.backend) as session:
        driver.reset()
        driver[f"error.{driver.load}"] = driver.lost
        future = session.submit(case()[0])
        until_sync(lambda: driver[f"calls.{driver.load}"] >= 2)
        driver[f"error.{driver.load}"] = 0
        assert_answers([future])


def test_a_device_that_is_lost_during_a_compile_is_taken_up_later(driver):
    driver[f"error.{driver.load}"] = driver.lost
    with pytest.warns(FallbackWarning, match="is back"):
        session = on_npu(MODEL, driver.backend, fallback=True)
    with session:
        assert session.device == "cpu"
        driver[f"error.{driver.load}"] = 0
        until_sync(lambda: assert_right(session, *case()) or session.device != "cpu")


@pytest.mark.parametrize("fallback", [True, False])
def test_a_request_that_kills_the_device_costs_only_itself(shim, fallback):
    with on_npu(onnx_models.add_one(), "qnn", fallback=fallback) as session:
        shim["fatal"] = 13
        futures = {number: session.submit(row(number)) for number in (12, 13, 14)}
        with pytest.warns(FallbackWarning) if fallback else pytest.raises(DeviceLostError):
            assert futures[13].result()["y"][0, 0] == 14
        assert [futures[number].result()["y"][0, 0] for number in (12, 14)] == [13, 15]
        assert session.device == "qnn:htp"


@pytest.mark.anyio
@pytest.mark.parametrize("stuck_in", ["run", "load"])
async def test_a_hung_driver_holds_up_nothing_else(driver, stuck_in, mlp, shim, sim):
    other = "nnapi" if driver.backend == "qnn" else "qnn"
    session, call = on_npu(MODEL, driver.backend), getattr(driver, stuck_in)
    driver["restarts"] = 1
    with driver.holding(call):
        running, queued = (session.submit(case(number)[0]) for number in (0, 1))
        await driver.entered(call)
        with pytest.raises(TimeoutError):
            await session.run(case()[0], timeout=0.05)
        assert (await mlp.run(np.ones((1, 64))))["y"].shape == (1, 10)
        with on_npu(MODEL, other) as elsewhere:
            assert_right(elsewhere, *case())
        with anyio.move_on_after(0.01):
            await session.aclose()
        with pytest.raises(npuasync.ClosedError):
            await queued
    assert_answers([running])
    await until(lambda: not is_holding(driver, driver.backend))


@pytest.mark.asyncio
async def test_a_cancelled_block_does_not_wait_for_a_hung_driver(shim, add_one):
    async def serve():
        async with await npuasync.compile(add_one) as session:
            await session.run(row(1))

    with shim.holding():
        task = asyncio.create_task(serve())
        await shim.entered()
        task.cancel()
        await until(task.cancelled)


def test_closing_a_buffer_does_not_wait_for_a_hung_driver(shim, add_one):
    with npuasync.compile_sync(add_one) as session:
        buffer = session.buffer("x")
        session.run_sync(buffer)
        with shim.holding("memDeRegister"):
            buffer.close()
            until_sync(lambda: shim["inside.memDeRegister"])
        until_sync(lambda: shim["live.rpcmem"] == 0)
