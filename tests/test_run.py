"""The request path on the CPU, on every kind of loop."""

import gc
import inspect

import anyio
import numpy as np
import pytest

import npuasync

from support import onnx_models, oracles
from support.checks import assert_same

pytestmark = pytest.mark.anyio

X = np.random.default_rng(0).normal(size=(200, 1, 64)).astype("f")


async def test_a_session_compiles_runs_and_closes(mlp_bytes):
    async with await npuasync.compile(mlp_bytes) as session:
        assert session.device == "cpu"
        assert inspect.iscoroutinefunction(session.run)
        assert_same(await session.run({"x": X[0]}), oracles.run_onnx(mlp_bytes, {"x": X[0]}))
    with pytest.raises(npuasync.ClosedError):
        await session.run(X[0])
    with pytest.raises(npuasync.ClosedError):
        session.submit(X[0])
    await session.aclose()


@pytest.mark.parametrize("callers", [1, 3, 64])
async def test_each_caller_gets_its_own_answers(mlp, mlp_bytes, callers):
    reference = oracles.onnx_session(mlp_bytes)
    expected, checked = [oracles.run_session(reference, {"x": x})["y"].tobytes() for x in X], []

    async def call(start):
        for i in range(start, start + 100):
            checked.append((await mlp.run(X[i]))["y"].tobytes() == expected[i])

    async with anyio.create_task_group() as group:
        for start in range(callers):
            group.start_soon(call, start)
    assert checked == [True] * 100 * callers


@pytest.mark.parametrize("size", [4, 10_000, 1_000_000])
async def test_outputs_are_the_callers_for_good(size):
    async with await npuasync.compile(onnx_models.identity()) as session:
        source = np.arange(size, dtype="f")
        kept = (await session.run(source))["y"]
        source[:] = -1
        for _ in range(20):
            (await session.run(source))["y"][:] = -2
    del session
    gc.collect()
    np.testing.assert_array_equal(kept, np.arange(size))


async def test_a_busy_caller_lets_other_tasks_run(mlp):
    turns = 0

    async def other():
        nonlocal turns
        while True:
            turns += 1
            await anyio.lowlevel.checkpoint()

    async with anyio.create_task_group() as group:
        group.start_soon(other)
        for _ in range(200):
            await mlp.run(X[0])
        group.cancel_scope.cancel()
    assert turns >= 100


async def test_bad_inputs_leave_the_session_usable(mlp):
    before = await mlp.run(X[0])
    for bad in ({"z": X[0]}, X[0][:, :3], X[0].astype(int)):
        with pytest.raises(npuasync.InputError):
            await mlp.run(bad)
    assert_same(await mlp.run(X[0]), before)


async def test_a_future_can_be_awaited_often_and_by_many(mlp):
    future, results = mlp.submit(X[0]), []

    async def wait():
        results.append(await future)

    async with anyio.create_task_group() as group:
        group.start_soon(wait)
        group.start_soon(wait)
    assert results[0] is results[1] is await future is future.result()
    assert_same(results[0], await mlp.run(X[0]))
    assert future.done()
    assert (future.cancel(), future.cancelled(), future.exception()) == (False, False, None)


async def test_done_callbacks_run_on_the_loop_and_may_fail(mlp, caplog):
    future, called, removed = mlp.submit(X[0]), anyio.Event(), []
    future.add_done_callback(lambda _: 1 / 0)
    future.add_done_callback(removed.append)
    future.add_done_callback(lambda _: called.set())
    assert future.remove_done_callback(removed.append) == 1
    await called.wait()
    assert removed == []
    assert "ZeroDivisionError" in caplog.text


async def test_a_request_outlives_every_reference_to_its_session():
    session = await npuasync.compile(onnx_models.repeated_matmul())
    future = session.submit(50)
    del session
    gc.collect()
    np.testing.assert_array_equal((await future)["y"], np.eye(256))


async def test_devices_lists_the_cpu():
    cpu = next(device for device in await npuasync.devices() if device.id == "cpu")
    assert (cpu.backend, cpu.is_hardware) == ("cpu", False)
    assert oracles.ort.__version__ in cpu.version
    assert "libLiteRt" in cpu.library


async def test_a_missing_file_is_the_built_in_error(tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        await npuasync.compile(tmp_path / "absent.onnx")
    assert caught.value.filename == str(tmp_path / "absent.onnx")
