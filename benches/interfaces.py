"""Each way to call npuasync, beside the usual way to call ONNX Runtime from the same place.

One caller, in one process; the figures are medians of alternating rounds.
"""

import asyncio
import collections
import statistics
import time
from functools import partial

import numpy as np
import trio
import uvloop

import npuasync

from support import onnx_models, oracles
from support.onnx_models import encoded, node, value

ROUNDS, SECONDS = 5, 0.25


def cases():
    frame = np.random.default_rng(0).random((1, 2160, 3840, 3), "f")
    negate = encoded([node("Neg", ["x"], ["y"])], [value("x", None)], [value("y", None)])
    ends = [[value(f"{side}{i}", [8]) for i in range(32)] for side in "xy"]
    wide = encoded([node("Neg", [f"x{i}"], [f"y{i}"]) for i in range(32)], *ends)
    return {
        "tiny MLP": (onnx_models.mlp().SerializeToString(), {"x": np.ones((1, 64), "f")}),
        "32 inputs and outputs": (wide, {f"x{i}": np.ones(8, "f") for i in range(32)}),
        "4K frame": (negate, {"x": frame}),
        "4K frame, channels reversed": (negate, {"x": frame[..., ::-1]}),
        "4K frame, channels first": (negate, {"x": frame.transpose(0, 3, 1, 2)}),
    }


async def awaited(call):
    await call()
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < SECONDS:
        await call()
        count += 1
    return elapsed / count * 1e6


def blocking(call):
    async def as_coroutine():
        call()

    return asyncio.run(awaited(as_coroutine))


def mapped(run, inputs):
    """`run` takes a source of requests, and yields their results."""

    async def consume():
        end, count = time.perf_counter() + SECONDS, 0
        async for _ in run(iter(lambda: time.perf_counter() < end and inputs, False)):
            count += 1
        return (time.perf_counter() - end + SECONDS) / count * 1e6

    return asyncio.run(consume())


def pairs(session, reference, inputs):
    ours, theirs = partial(session.run, inputs), partial(reference.run, None, inputs)

    def in_executor(call=theirs):
        return asyncio.get_running_loop().run_in_executor(None, call)

    def copy_then_in_executor():
        copies = {name: array.copy() for name, array in inputs.items()}
        return in_executor(partial(reference.run, None, copies))

    async def our_map(source):
        async with session.map(source) as results:
            async for outputs in results:
                yield outputs

    async def asynchronous(source):
        for item in source:
            yield item

    async def their_map(source):
        window = collections.deque()
        for _ in source:
            window.append(copy_then_in_executor())
            if len(window) == 16:
                yield await window.popleft()
        for future in window:
            yield await future

    def on(run, call):
        return lambda: run(awaited(call))

    return {
        "run, asyncio": (on(asyncio.run, ours), on(asyncio.run, in_executor)),
        "run, uvloop": (on(uvloop.run, ours), on(uvloop.run, in_executor)),
        "run, trio": (
            partial(trio.run, awaited, ours),
            partial(trio.run, awaited, partial(trio.to_thread.run_sync, theirs)),
        ),
        "submit, asyncio": (
            on(asyncio.run, partial(session.submit, inputs)),
            on(asyncio.run, copy_then_in_executor),
        ),
        "map": (partial(mapped, our_map, inputs), partial(mapped, their_map, inputs)),
        "map, async source": (
            partial(mapped, lambda source: our_map(asynchronous(source)), inputs),
            partial(mapped, their_map, inputs),
        ),
        "stream": (
            lambda: asyncio.run(awaited(partial(session.stream().run, inputs))),
            on(asyncio.run, in_executor),
        ),
        "run_sync": (
            partial(blocking, partial(session.run_sync, inputs)),
            partial(blocking, theirs),
        ),
    }


def compare():
    """Yields each case with, for each interface, its figures."""
    for case, (model, inputs) in cases().items():
        rows = {}
        with npuasync.compile_sync(model) as session:
            for name, sides in pairs(session, oracles.onnx_session(model), inputs).items():
                rounds = [[side() for side in sides] for _ in range(ROUNDS)]
                ours, theirs = map(statistics.median, zip(*rounds, strict=True))
                rows[name] = {"npuasync, us": ours, "ORT, us": theirs, "ratio": theirs / ours}
        yield case, rows
