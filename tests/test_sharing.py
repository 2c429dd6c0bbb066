"""One session among threads and loops, at once and in turn."""

import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import trio
import uvloop

import npuasync

from support.checks import row

X = [[1.0] * 64]


def runners():
    return [lambda call: asyncio.run(call()), lambda call: uvloop.run(call()), trio.run]


def test_loops_and_threads_at_once(shim, add_one):
    def on_loop(run, numbers):
        async def call():
            return [(await session.run(row(number)))["y"][0, 0] for number in numbers]

        return run(call)

    def on_thread(numbers):
        return [session.run_sync(row(number))["y"][0, 0] for number in numbers]

    shares = [range(start, start + 100) for start in range(0, 800, 100)]
    with npuasync.compile_sync(add_one) as session, ThreadPoolExecutor(8) as pool:
        jobs = [pool.submit(on_loop, *pair) for pair in zip(runners() * 2, shares, strict=False)]
        jobs += [pool.submit(on_thread, share) for share in shares[6:]]
        assert [answer for job in jobs for answer in job.result()] == list(range(1, 801))
        assert (shim["live.context"], shim["live.backend"]) == (1, 1)


def test_loops_in_turn_leave_no_descriptor(mlp):
    expected = mlp.run_sync(X)["y"].tolist()

    def descriptors_after(rounds):
        for run in runners() * rounds:
            assert run(lambda: mlp.run(X))["y"].tolist() == expected
        gc.collect()
        return psutil.Process().num_fds()

    assert descriptors_after(1) == descriptors_after(20)


def test_trio_inside_an_asyncio_task(mlp):
    async def notebook_cell():
        await mlp.run(X)
        return trio.run(mlp.run, X)

    assert asyncio.run(notebook_cell())["y"].shape == (1, 10)


def test_a_future_passes_between_loops_and_threads(shim, add_one):
    async def submit():
        return session.submit(row(1))

    async def wait():
        return await future

    with npuasync.compile_sync(add_one) as session:
        with shim.holding():
            future = asyncio.run(submit())
            with pytest.raises(TimeoutError):
                future.result(0.01)
            assert not future.done()
        assert trio.run(wait) is future.result()


def test_run_sync_has_deadlines(shim, add_one):
    with npuasync.compile_sync(add_one) as session, shim.holding(), pytest.raises(TimeoutError):
        session.run_sync(row(1), timeout=0.01)


def test_a_task_that_exits_the_loop_loses_no_other_result(mlp):
    async def leave():
        await mlp.run(X)
        raise SystemExit

    loop = asyncio.new_event_loop()
    tasks = [loop.create_task(call) for call in (leave(), *(mlp.run(X) for _ in "abc"))]
    loop.call_soon(mlp.close)
    with pytest.raises(SystemExit):
        loop.run_forever()
    results = loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
    loop.close()
    assert [type(result) for result in results] == [SystemExit, dict, dict, dict]


def test_run_without_a_loop_names_the_way_out(mlp):
    with pytest.raises(RuntimeError, match="sync forms"):
        mlp.run(X).send(None)


def test_a_loop_that_drops_a_callback_still_delivers(mlp):
    """As when `KeyboardInterrupt` strikes between the loop's taking a callback and calling it."""

    async def main():
        for _ in range(50):
            await mlp.run(X)
        for handle in asyncio.get_running_loop()._ready:
            handle.cancel()
        await asyncio.sleep(0)
        return await asyncio.wait_for(mlp.run(X), 30)

    assert asyncio.run(main())["y"].shape == (1, 10)
