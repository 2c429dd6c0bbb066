"""`map`, on every kind of loop and with both kinds of source."""

import itertools
import queue

import anyio
import pytest

import npuasync

from support.batched_models import counter
from support.checks import row
from support.onnx_models import repeated_matmul
from support.waiting import until

pytestmark = pytest.mark.anyio


@pytest.fixture
def session():
    with npuasync.compile_sync(counter()) as session:
        yield session


@pytest.fixture(params=["sync", "async"])
def as_source(request):
    async def asynchronous(items):
        for item in items:
            yield item

    return asynchronous if request.param == "async" else lambda items: items


def first(outputs):
    return outputs["y"][0, 0]


@pytest.mark.parametrize("concurrency", [1, 3, None])
async def test_results_keep_the_order_of_a_source_that_reuses_its_array(
    session, as_source, concurrency
):
    def frames():
        frame = row(0).repeat(2000, 0)
        for number in range(200):
            frame[:] = number
            yield frame

    async with session.map(as_source(frames()), concurrency=concurrency) as results:
        assert [outputs["y"][-1, -1] async for outputs in results] == list(range(1, 201))
        assert await anext(results, None) is None


async def test_an_empty_source(session, as_source):
    async with session.map(as_source([])) as results:
        assert [outputs async for outputs in results] == []


async def test_it_reads_no_further_ahead_than_its_concurrency(session, as_source):
    taken = itertools.count()
    async with session.map(as_source(map(row, taken)), concurrency=4) as results:
        await anext(results)
        await until(lambda: session.stats().completed == 5)
        await anyio.sleep(0.01)
    assert next(taken) == 5


async def test_a_result_comes_while_a_live_source_is_silent(session):
    send, receive = anyio.create_memory_object_stream(1)
    blocking = queue.Queue()
    with send, receive:
        for source, put in [(receive, send.send_nowait), (iter(blocking.get, "end"), blocking.put)]:
            async with session.map(source) as results:
                for number in range(3):
                    with anyio.move_on_after(0.001):
                        await anext(results)
                    put({"x": row(number)})
                    assert first(await anext(results)) == number + 1
    blocking.put("end")


async def test_unordered_results_come_as_they_are_ready(as_source):
    async with (
        await npuasync.compile(repeated_matmul(), workers=2) as session,
        session.map(as_source([1000, 1, 1]), ordered=False) as results,
    ):
        assert [outputs.index async for outputs in results] == [1, 2, 0]


async def test_chained_maps_overlap(shim, add_one, session, as_source):
    async def renamed(results):
        async for outputs in results:
            yield outputs["y"]

    async with await npuasync.compile(add_one) as second:
        source = as_source(map(row, range(50)))
        async with (
            session.map(source, concurrency=4) as middle,
            second.map(renamed(middle), concurrency=2) as results,
        ):
            with shim.holding():
                await until(lambda: session.stats().completed == 6)
                await shim.entered()
            assert [first(outputs) async for outputs in results] == list(range(2, 52))


async def test_leaving_early_cancels_the_rest_and_closes_the_source(shim, add_one, as_source):
    source = as_source(row(number) for number in itertools.count())
    async with await npuasync.compile(add_one) as session:
        with shim.holding():
            with pytest.raises(KeyError):  # noqa: PT012
                async with session.map(source, concurrency=5) as results:
                    await until(lambda: session.stats().queued == 4)
                    await shim.entered()
                    raise KeyError
            await until(lambda: session.stats().cancelled == 5)
        with pytest.raises(npuasync.ClosedError):
            await anext(results)
    assert shim.seen() == [0]
    assert (source.ag_frame if hasattr(source, "ag_frame") else source.gi_frame) is None


async def test_cancelling_the_consumer_cancels_the_rest(shim, add_one, as_source):
    async with await npuasync.compile(add_one) as session:
        with shim.holding(), anyio.CancelScope() as scope:
            async with session.map(as_source([row(1), row(2)])) as results:
                await until(lambda: session.stats().queued == session.stats().running == 1)
                scope.cancel()
                await anext(results)
        assert session.stats().cancelled == 2


def failing_source():
    yield from (row(0), row(1))
    raise OSError("the camera is gone")


@pytest.mark.parametrize(
    ("source", "kind", "message"),
    [
        (failing_source, OSError, "camera"),
        (lambda: [row(0), row(1), row(2, 3), row(3)], npuasync.InputError, "in item 2"),
    ],
)
async def test_an_error_comes_after_the_results_before_it(
    session, as_source, source, kind, message
):
    async with session.map(as_source(source())) as results:
        assert [first(await anext(results)) for _ in range(2)] == [1, 2]
        with pytest.raises(kind, match=message):
            await anext(results)


async def test_a_failed_run_ends_the_map(shim, add_one, as_source):
    async with await npuasync.compile(add_one) as session:
        with shim.holding():
            source = as_source(map(row, itertools.count()))
            async with session.map(source, concurrency=3, timeout=0.01) as results:
                with pytest.raises(TimeoutError, match="in item 0"):
                    await anext(results)
                with pytest.raises(npuasync.ClosedError):
                    await anext(results)


async def test_a_map_fills_batches_and_outlasts_a_short_queue(as_source):
    options = {"batching": npuasync.Batching(8, 60), "max_queue": 1, "overflow": "reject"}
    async with (
        await npuasync.compile(counter(), **options) as session,
        session.map(as_source(map(row, range(64)))) as results,
    ):
        assert [first(outputs) async for outputs in results] == list(range(1, 65))
    assert session.stats().batch_sizes == {8: 8}


async def test_bad_arguments(session):
    with pytest.raises(ValueError, match="concurrency must be from 1"):
        session.map([], concurrency=0)
    with pytest.raises(TypeError, match="one request"):
        session.map({"x": row(1)})
    with pytest.raises(TypeError, match="not iterable"):
        async with session.map(3):
            pass


async def test_it_reads_few_large_items_ahead(as_source):
    taken, frame = itertools.count(1), row(0).repeat(2**21, 0)
    with npuasync.compile_sync(counter(), workers=1) as session:
        async with session.map(as_source(frame for _ in taken)) as results:
            for _ in range(3):
                assert first(await anext(results)) == 1
            await anyio.sleep(0.1)
    assert next(taken) <= 3 + 2 + 1
