"""Each way to call npuasync, beside the usual way to call the engine from the same place.

One caller, in one process; the figures are medians of alternating rounds. The peer is the better of
the engine on one thread and on all cores.
"""

import asyncio
import collections
import re
import statistics
import time
import warnings
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnxruntime
import trio
import uvloop

import npuasync

from peers import CORES
from support import onnx_models, oracles
from support.onnx_models import encoded, node, value

ROUNDS, SECONDS = 5, 0.2
# An engine's threads spin on after a run, and would slow the next contender.
REST = 0.06
# With fewer, the time is that of filling the window with fresh memory.
FEWEST_MAPPED = 32


@dataclass(frozen=True)
class Case:
    model: bytes
    inputs: dict[str, np.ndarray]
    device: str = "cpu"

    def references(self):
        if self.device == "qnn":
            return [oracles.qnn_session(self.model)]
        return [oracles.onnx_session(self.model, threads) for threads in {1, CORES}]


def alternating(count):
    """Layers for the NPU, with a `Det` for the CPU between each two."""
    nodes, last = [], "x"
    weights = {"w": np.eye(16, dtype="f"), "rows": np.int64([1, 16]), "cells": np.int64([16, 1, 1])}
    for i in range(count):
        steps = [("Reshape", "rows"), ("MatMul", "w"), ("Reshape", "cells"), ("Det",)]
        for op, *operands in steps:
            nodes.append(node(op, [last, *operands], [last := f"{op}{i}.{len(nodes)}"]))
    return encoded(nodes, [value("x", [16])], [value(last, [16])], weights)


def cases():
    random = np.random.default_rng(0)
    frame = random.random((1, 2160, 3840, 3), "f")
    negate = encoded([node("Neg", ["x"], ["y"])], [value("x", None)], [value("y", None)])
    pixels, octets = (frame * 255).astype("B"), [[value(name, None, "uint8")] for name in "xy"]
    invert = encoded([node("BitwiseNot", ["x"], ["y"])], *octets)
    ends = [[value(f"{side}{i}", [8]) for i in range(32)] for side in "xy"]
    wide = encoded([node("Neg", [f"x{i}"], [f"y{i}"]) for i in range(32)], *ends)
    ranker = onnx_models.mlp((512, 1024, 1024, 256, 1)).SerializeToString()
    return {
        "tiny MLP": Case(onnx_models.mlp().SerializeToString(), {"x": np.ones((1, 64), "f")}),
        "32 inputs and outputs": Case(wide, {f"x{i}": np.ones(8, "f") for i in range(32)}),
        "ranker, one row": Case(ranker, {"x": random.random((1, 512), "f")}),
        "ranker, 32 rows": Case(ranker, {"x": random.random((32, 512), "f")}),
        "32 partitions": Case(alternating(16), {"x": np.ones(16, "f")}, "qnn"),
        "4K uint8 frame, channels first": Case(invert, {"x": pixels.transpose(0, 3, 1, 2)}),
        "4K frame": Case(negate, {"x": frame}),
        "4K frame, channels reversed": Case(negate, {"x": frame[..., ::-1]}),
        "4K frame, channels first": Case(negate, {"x": frame.transpose(0, 3, 1, 2)}),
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
        start, count = time.perf_counter(), 0

        def source():
            while count < FEWEST_MAPPED or time.perf_counter() < start + SECONDS:
                yield inputs

        async for _ in run(source()):
            count += 1
        return (time.perf_counter() - start) / count * 1e6

    return asyncio.run(consume())


async def asynchronous(source):
    for item in source:
        yield item


def on(run, call):
    return lambda: run(awaited(call))


def ours(session, inputs):
    run = partial(session.run, inputs)

    async def results(source):
        async with session.map(source) as mapping:
            async for outputs in mapping:
                yield outputs

    def in_buffers(arrays):
        buffers = {name: session.buffer(name, array.shape) for name, array in arrays.items()}
        for name, array in arrays.items():
            buffers[name].numpy()[...] = array
        return buffers

    given, out = in_buffers(inputs), in_buffers(session.run_sync(inputs))
    return {
        "run, asyncio": on(asyncio.run, run),
        "run, uvloop": on(uvloop.run, run),
        "run, trio": partial(trio.run, awaited, run),
        "submit": on(asyncio.run, partial(session.submit, inputs)),
        "map": partial(mapped, results, inputs),
        "map, async source": partial(mapped, lambda it: results(asynchronous(it)), inputs),
        "stream": lambda: asyncio.run(awaited(partial(session.stream().run, inputs))),
        "buffers": on(asyncio.run, partial(session.run, given, out=out)),
        "run_sync": partial(blocking, partial(session.run_sync, inputs)),
    }


def theirs(session, inputs):
    run = partial(session.run, None, inputs)

    def in_executor(call=run):
        return asyncio.get_running_loop().run_in_executor(None, call)

    def copy_then_in_executor():
        copies = {name: array.copy() for name, array in inputs.items()}
        return in_executor(partial(session.run, None, copies))

    async def results(width, source):
        window = collections.deque()
        for _ in source:
            window.append(copy_then_in_executor())
            if len(window) == width:
                yield await window.popleft()
        for future in window:
            yield await future

    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, np.ascontiguousarray(array))
    for name, array in oracles.run_session(session, inputs).items():
        binding.bind_ortvalue_output(name, onnxruntime.OrtValue.ortvalue_from_numpy(array.copy()))
    # A user would not hold 16 copies of a large frame.
    width = 16 if sum(array.nbytes for array in inputs.values()) < 1 << 20 else 2 * CORES
    mapping = partial(mapped, partial(results, width), inputs)
    return {
        "run, asyncio": on(asyncio.run, in_executor),
        "run, uvloop": on(uvloop.run, in_executor),
        "run, trio": partial(trio.run, awaited, partial(trio.to_thread.run_sync, run)),
        "submit": on(asyncio.run, copy_then_in_executor),
        "map": mapping,
        "map, async source": mapping,
        "stream": on(asyncio.run, in_executor),
        "buffers": on(
            asyncio.run, partial(in_executor, partial(session.run_with_iobinding, binding))
        ),
        "run_sync": partial(blocking, run),
    }


def rested(measure):
    time.sleep(REST)
    return measure()


def compare(wanted):
    """Yields each case with the figures of each interface, where "case: interface" matches."""
    warnings.simplefilter("ignore", npuasync.FallbackWarning)
    for title, case in cases().items():
        rows = {}
        with npuasync.compile_sync(case.model, device=case.device, cache=False) as session:
            sides = [ours(session, case.inputs)]
            sides += [theirs(reference, case.inputs) for reference in case.references()]
            for name in (it for it in sides[0] if re.search(wanted, f"{title}: {it}")):
                # Untimed: a virtual machine takes far longer over memory that is new to it.
                for side in sides * 2:
                    side[name]()
                rounds = [[rested(side[name]) for side in sides] for _ in range(ROUNDS)]
                own, *peers = map(statistics.median, zip(*rounds, strict=True))
                rows[name] = {
                    "npuasync, us": own,
                    "peer, us": min(peers),
                    "ratio": min(peers) / own,
                }
        if rows:
            yield title, rows
