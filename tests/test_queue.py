"""Cancellation, deadlines, overflow and closing, with the driver held still by the shim."""

import pickle
import random
import weakref
from functools import partial

import anyio
import numpy as np
import pytest

import npuasync

from support.checks import row
from support.waiting import until

pytestmark = pytest.mark.anyio


@pytest.fixture
def session(shim, add_one):
    with npuasync.compile_sync(add_one, max_queue=2) as session:
        yield session
        shim["hold.graphExecute"] = 0


async def started(group, function, *arguments):
    """Starts a task, lets it reach its wait, and returns its cancel scope and its outcomes."""
    scope, outcomes = anyio.CancelScope(), []

    async def call():
        with scope:
            try:
                outcomes.append(await function(*arguments))
            except (npuasync.NpuError, TimeoutError) as error:
                outcomes.append(type(error))
        if scope.cancelled_caught:
            outcomes.append("cancelled")

    group.start_soon(call)
    await anyio.wait_all_tasks_blocked()
    return scope, outcomes


async def test_a_request_cancelled_in_the_queue_never_reaches_the_driver(shim, session):
    async with anyio.create_task_group() as group:
        with shim.holding():
            session.submit(row(1))
            await shim.entered()
            scope, outcomes = await started(group, session.run, row(2))
            future = session.submit(row(3))
            scope.cancel()
            assert future.cancel()
            await until(lambda: outcomes == ["cancelled"])
            last = [session.submit(row(4)), session.submit(row(5))]
    await last[1]
    assert shim.seen() == [1, 4, 5]
    assert future.cancelled()


async def test_cancelling_the_task_that_awaits_a_future_cancels_it(shim, session):
    with shim.holding():
        session.submit(row(1))
        future = session.submit(row(2))
        with anyio.move_on_after(0.01):
            await future
        assert future.cancelled()
    await session.aclose()
    assert shim.seen() == [1]


async def test_deadlines_fire_while_the_device_is_stuck(shim, session):
    with shim.holding():
        running = session.submit(row(1), timeout=0.5)
        await shim.entered()
        for timeout in (0.02, 0, -1):
            with pytest.raises(TimeoutError):
                await session.run(row(2), timeout=timeout)
        with pytest.raises(TimeoutError):
            await running
    np.testing.assert_array_equal((await session.run(row(3), timeout=60))["y"], row(4))
    with pytest.raises(TimeoutError):
        await session.run(row(4), timeout=0)
    await session.run(row(5), timeout=float("inf"))
    assert shim.seen() == [1, 3, 5]


async def test_a_running_request_frees_its_caller_but_keeps_its_memory(shim, wide_add_one):
    held = [np.full((1, 8192), 7, "f")]
    array = weakref.ref(held[0])
    async with await npuasync.compile(wide_add_one) as session:
        with shim.holding():
            async with anyio.create_task_group() as group:
                scope, outcomes = await started(group, lambda: session.run(held.pop()))
                await shim.entered()
                scope.cancel()
            assert outcomes == ["cancelled"]
            assert shim["inside.graphExecute"] == 1
            assert array() is not None
        if not hasattr(anyio.lowlevel.current_token().native_token, "_npuasync_bridge"):
            # A loop without readers listens only while it waits, so it lets go at the next call.
            await until(lambda: array() is None)
        await session.run(np.ones((1, 8192)))
        assert array() is None
        assert shim.seen() == np.float32([7, 1]).view("uint32").tolist()


async def test_submit_takes_a_copy(shim, wide_add_one):
    frame, futures = np.zeros((1, 8192), "f"), []
    async with await npuasync.compile(wide_add_one) as session:
        with shim.holding():
            for number in range(3):
                frame[:] = number
                futures.append(session.submit(frame))
            frame[:] = -1
        assert [(await future)["y"][0, -1] for future in futures] == pytest.approx([1, 2, 3])


async def test_at_a_full_queue_callers_wait_their_turn(shim, session):
    async with anyio.create_task_group() as group:
        with shim.holding():
            calls = [await started(group, session.run, row(number)) for number in range(6)]
            await shim.entered()
            with pytest.raises(npuasync.OverloadedError, match="max_queue=2"):
                session.submit(row(9))
    assert [outcomes[0]["y"][0, 0] for _, outcomes in calls] == [1, 2, 3, 4, 5, 6]
    assert shim.seen() == [0, 1, 2, 3, 4, 5]


async def test_reject_refuses_exactly_the_request_past_the_limit(shim, add_one):
    async with await npuasync.compile(add_one, max_queue=2, overflow="reject") as session:
        with shim.holding():
            session.submit(row(0))
            await shim.entered()
            accepted = [session.submit(row(1)), session.submit(row(2))]
            with pytest.raises(npuasync.OverloadedError):
                await session.run(row(3))
            with pytest.raises(npuasync.OverloadedError):
                session.run_sync(row(3))
        await accepted[1]
        await session.run(row(4))
    assert shim.seen() == [0, 1, 2, 4]


async def test_bad_inputs_are_refused_before_queueing(shim, session):
    with shim.holding():
        for bad in ({"z": row(1)}, row(1, 3), row(1).astype(np.float32)):
            with pytest.raises(npuasync.InputError):
                await session.run(bad)
    assert shim["calls.graphExecute"] == 0


async def test_aclose_lets_accepted_requests_finish_then_frees(shim, session):
    async with anyio.create_task_group() as group:
        with shim.holding():
            futures = [session.submit(row(1)), session.submit(row(2))]
            _, closed = await started(group, session.aclose)
            with pytest.raises(npuasync.ClosedError):
                await session.run(row(3))
            assert (closed, shim["live.context"]) == ([], 1)
    assert shim["live.context"] == 0
    assert [future.result(0)["y"][0, 0] for future in futures] == [2, 3]


async def test_a_cancelled_aclose_fails_what_is_queued(shim, session):
    with shim.holding():
        running = session.submit(row(1))
        await shim.entered()
        queued = session.submit(row(2))
        with anyio.CancelScope() as scope:
            scope.cancel()
            await session.aclose()
        with pytest.raises(npuasync.ClosedError):
            await queued
        assert shim["live.context"] == 1
    np.testing.assert_array_equal((await running)["y"], row(2))
    await until(lambda: shim["live.context"] == 0)
    assert shim.seen() == [1]


async def test_a_cancelled_compile_leaves_no_handle(shim, add_one):
    with shim.holding("contextCreateFromBinary"):
        async with anyio.create_task_group() as group:
            scope, outcomes = await started(group, npuasync.compile, add_one)
            await shim.entered("contextCreateFromBinary")
            scope.cancel()
        assert outcomes == ["cancelled"]
    await until(lambda: shim["calls.contextFree"] == 1 and shim["live.context"] == 0)


async def test_a_dropped_session_is_freed(shim, add_one):
    session = await npuasync.compile(add_one)
    await session.run(row(1))
    del session
    await until(lambda: shim["live.context"] == 0)


@pytest.mark.parametrize(("workers", "most"), [(None, 1), (3, 3)])
async def test_workers_bounds_concurrent_runs(shim, add_one, workers, most):
    async with await npuasync.compile(add_one, workers=workers) as session:
        with shim.holding():
            futures = [session.submit(row(number)) for number in range(8)]
            await shim.entered(calls=most)
        assert [(await future)["y"][0, 0] for future in futures] == list(range(1, 9))
    assert shim["peak.graphExecute"] == most


async def test_a_stuck_accelerator_does_not_hold_up_the_cpu(shim, session, mlp):
    with shim.holding():
        session.submit(row(1))
        await shim.entered()
        assert (await mlp.run(np.ones((1, 64))))["y"].shape == (1, 10)


@pytest.mark.parametrize(
    ("code", "name", "kind"),
    [
        (6004, "QNN_GRAPH_ERROR_INVALID_TENSOR", npuasync.DeviceError),
        (1007, "QNN_COMMON_ERROR_SYSTEM_COMMUNICATION", npuasync.DeviceLostError),
    ],
)
async def test_a_driver_error_says_all_that_is_known(shim, session, caplog, code, name, kind):
    shim["error.graphExecute"] = 0x1234_0000 + code
    with pytest.raises(kind, match=f"(?s)graphExecute failed with {code}.*the shim") as caught:
        await session.run(row(1))
    error = pickle.loads(pickle.dumps(caught.value))
    assert (type(error), error.backend, error.call) == (kind, "qnn", "graphExecute")
    assert (error.code, error.code_name) == (code, name)
    assert error.log == ("the shim failed graphExecute",)
    assert ("npuasync", 40, "qnn: the shim failed graphExecute") in caplog.record_tuples
    shim["error.graphExecute"] = 0
    np.testing.assert_array_equal((await session.run(row(1)))["y"], row(2))


async def test_random_cancellations_and_deadlines_spare_the_rest(shim, session):
    shim["delay_us.graphExecute"] = 100
    chance, answers = random.Random(0), {}

    async def call(number, patience, timeout):
        with anyio.move_on_after(patience):
            try:
                answers[number] = (await session.run(row(number), timeout=timeout))["y"][0, 0]
            except TimeoutError:
                assert timeout is not None

    limit = partial(chance.choice, [None, None, 0, 0.002, 0.02])
    plans = [(number, limit(), limit()) for number in range(1000)]
    async with anyio.create_task_group() as group:
        for plan in plans:
            group.start_soon(call, *plan)
    assert all(answer == number + 1 for number, answer in answers.items())
    assert {number for number, *limits in plans if limits == [None, None]} <= answers.keys()
    assert len(set(shim.seen())) == len(shim.seen()) < len(plans)
