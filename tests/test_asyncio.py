"""asyncio's own tools work on `run` and on futures."""

import asyncio
import concurrent.futures
import contextvars

import pytest

import npuasync

from support.checks import assert_same, row

pytestmark = pytest.mark.asyncio

X = [[1.0] * 64]


async def test_tasks_gather_wait_for_and_task_groups(mlp):
    expected = mlp.run_sync(X)
    async with asyncio.TaskGroup() as group:
        task = group.create_task(mlp.run(X))
    results = await asyncio.gather(mlp.run(X), mlp.submit(X), asyncio.wait_for(mlp.submit(X), 60))
    results += [await done for done in asyncio.as_completed([mlp.submit(X), mlp.run(X)])]
    done, pending = await asyncio.wait([mlp.submit(X), mlp.submit(X)])
    assert (len(done), pending) == (2, set())
    for result in [task.result(), *results, *(future.result() for future in done)]:
        assert_same(result, expected)


async def test_a_task_keeps_its_identity_and_context(mlp):
    variable = contextvars.ContextVar("variable")

    async def call(number):
        variable.set(number)
        task = asyncio.current_task()
        for _ in range(20):
            await mlp.run(X)
        return variable.get(), asyncio.current_task() is task

    assert await asyncio.gather(*map(call, range(9))) == [(number, True) for number in range(9)]


async def test_cancel_withdraws_the_request_before_the_loop_turns(shim, add_one):
    async with await npuasync.compile(add_one) as session:
        with shim.holding():
            session.submit(row(1))
            task = asyncio.create_task(session.run(row(2)))
            await asyncio.sleep(0)
            task.cancel("enough")
        session.run_sync(row(3))
        with pytest.raises(asyncio.CancelledError, match="enough"):
            await task
    assert shim.seen() == [1, 3]


async def test_timeouts_of_asyncio_cancel_the_request(shim, add_one):
    async with await npuasync.compile(add_one) as session:
        with shim.holding():
            session.submit(row(1))
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(session.run(row(2)), 0.01)
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.01):
                    await session.run(row(3))
    assert shim.seen() == [1]


async def test_a_cancelled_future_raises_what_each_side_expects(shim, add_one):
    async with await npuasync.compile(add_one) as session:
        with shim.holding():
            future = session.submit(row(1))
            asyncio.get_running_loop().call_soon(future.cancel)
            with pytest.raises(asyncio.CancelledError):
                await future
            with pytest.raises(concurrent.futures.CancelledError):
                future.result()
