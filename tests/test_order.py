"""Priorities, turns and deadlines, by what reaches the driver."""

import anyio
import pytest

import npuasync
from npuasync import Batching

from support.batched_models import counter, device_busy
from support.checks import on_qnn, row
from support.waiting import until, until_sync


def test_a_higher_priority_goes_first_and_equals_keep_their_order(shim, add_one):
    with npuasync.compile_sync(add_one) as session, device_busy(shim, session, row(0)):
        for number, priority in enumerate([0, -1, 5, 0, 5, 2**62], 1):
            session.submit(row(number), priority=priority)
    assert shim.seen() == [0, 6, 3, 5, 1, 4, 2]


def test_sessions_of_a_device_go_by_priority_and_then_take_turns(shim, add_one):
    with (
        npuasync.compile_sync(add_one) as offline,
        npuasync.compile_sync(add_one) as online,
        device_busy(shim, offline, row(0)),
    ):
        for number in (1, 2, 3):
            offline.submit(row(number))
        for number, priority in [(11, 0), (12, 0), (18, 1), (19, 1)]:
            online.submit(row(number), priority=priority)
    assert shim.seen() == [0, 18, 19, 1, 11, 2, 12, 3]


@pytest.mark.anyio
async def test_priority_holds_among_callers_that_wait_at_a_full_queue(shim, add_one):
    async with (
        await npuasync.compile(add_one, max_queue=1) as session,
        anyio.create_task_group() as group,
    ):
        with shim.holding():
            for number in range(5):
                group.start_soon(lambda n=number: session.run(row(n), priority=n == 4))
                await until(
                    lambda n=number: (session.stats().queued, session.stats().running) == (n, 1)
                )
    assert shim.seen() == [0, 4, 1, 2, 3]


def test_a_higher_priority_joins_the_next_batch(shim):
    with on_qnn(counter(4), batching=Batching()) as session:
        shim.reset()
        with device_busy(shim, session, row(0)):
            session.submit(row(1).repeat(12, 0))
            for number in (2, 3):
                session.submit(row(number), priority=number)
    assert shim.seen() == [0, 3, 1, 1, 1]
    assert session.stats().batch_sizes == {1: 1, 4: 3, 2: 1}


def test_an_odd_length_does_not_starve(shim):
    model, shapes = counter(width="length"), [{"x": (2, 8)}, {"x": (1, 32)}]
    with on_qnn(model, shapes=shapes, pad={"x": 0}, batching=Batching()) as session:
        shim.reset()
        with device_busy(shim, session, row(0)):
            for length in (2, 30, 3, 4, 5):
                session.submit(row(length, length))
    assert shim.seen() == [0, 2, 30, 4]


def test_expired_work_never_runs_and_holds_up_no_batch(shim):
    with on_qnn(counter(4), batching=Batching()) as session:
        shim.reset()
        with device_busy(shim, session, row(0)):
            expired, kept = (
                session.submit(row(1).repeat(9, 0), timeout=0.01),
                session.submit(row(2)),
            )
            assert isinstance(expired.exception(), TimeoutError)
            assert session.stats().queued == 1
        assert kept.result()["y"][0, 0] == 3
    assert shim.seen() == [0, 2]


def test_a_request_that_would_end_too_late_makes_way(shim, add_one):
    with npuasync.compile_sync(add_one) as session:
        shim["delay_us.graphExecute"] = 300_000
        for _ in range(2):
            session.run_sync(row(0))
        shim["delay_us.graphExecute"] = 0
        with device_busy(shim, session, row(0)):
            session.submit(row(1), timeout=0.4)
            session.submit(row(2), timeout=60)
    assert shim.seen()[3] == 2


def test_stats_count_each_outcome(shim, add_one):
    with npuasync.compile_sync(add_one, max_queue=2) as session:
        before = session.stats()
        with device_busy(shim, session, row(0)):
            session.submit(row(1)).cancel()
            session.submit(row(2), timeout=0).exception()
            waiting = [session.submit(row(3)), session.submit(row(4))]
            for inputs in (row(5), row(5, 3)):
                with pytest.raises(npuasync.NpuError):
                    session.submit(inputs)
            during = session.stats()
        waiting[1].result()
        shim["error.graphExecute"] = 6004
        session.submit(row(6)).exception()
    stats = session.stats()
    assert (before.completed, before.batch_sizes, before.execute_time.p99) == (0, {}, 0)
    assert (during.queued, during.running, stats.queued, stats.running) == (2, 1, 0, 0)
    assert (stats.completed, stats.failed, stats.cancelled, stats.timed_out) == (3, 1, 1, 1)
    assert (stats.rejected, stats.invalid, stats.batch_sizes) == (1, 1, {1: 4})
    # Seven inputs on their way in, and the two outputs that were asked for.
    assert stats.bytes_copied == 9 * row(0).nbytes
    with pytest.raises(AttributeError):
        stats.completed = 0


def test_stats_tell_waiting_from_running(shim, add_one):
    shim["delay_us.graphExecute"] = 5000
    with npuasync.compile_sync(add_one) as session, device_busy(shim, session, row(0)):
        for number in range(4):
            session.submit(row(number))
        until_sync(lambda: session.stats().queued == 4)
    waits, runs = session.stats().queue_time, session.stats().execute_time
    assert (waits.count, runs.count) == (5, 5)
    assert 0.005 <= runs.p50 <= runs.p90 <= runs.p99 <= runs.max <= runs.total
    assert waits.max >= 4 * 0.005
