"""A model that reads one element of its input, given 1 KB and 25 MB as buffers and as arrays."""

import asyncio
import json
import os
import statistics
import time
from functools import partial

import numpy as np

import npuasync

from interfaces import ROUNDS, awaited
from support import tflite_models
from support.drivers import SIMULATORS
from support.onnx_models import encoded, node, value

SIZES = {"1 KB": 256, "25 MB": 25 << 18}


def first_element(count, kind):
    if kind == "tflite":
        b = tflite_models.Builder()
        bounds = [b.constant(np.int32(it)) for it in ([0, 0], [1, 1])]
        b.op("SLICE", [b.input("x", [count // 256, 256]), *bounds], [b.output("y", [1, 1])])
        return b.encode()
    bounds = {"start": [0, 0], "end": [1, 1]}
    nodes = [node("Slice", ["x", *bounds], ["y"])]
    return encoded(nodes, [value("x", [count // 256, 256])], [value("y", [1, 1])], bounds)


async def figures(session):
    x, y = session.buffer("x"), session.buffer("y")
    array, spare = np.ones(x.shape, "f"), np.ones(x.shape, "f")
    x.numpy()[:] = array

    async def copy():
        spare[:] = array

    calls = {
        "buffer, us": partial(session.run, x, out=y),
        "array, us": partial(session.run, array),
        "one copy, us": copy,
    }
    rounds = [{name: await awaited(call) for name, call in calls.items()} for _ in range(ROUNDS)]
    before, start = session.stats().bytes_copied, time.thread_time()
    for _ in range(100):
        await session.run(array)
    return {name: statistics.median(it[name] for it in rounds) for name in calls} | {
        "array: on loop, us": (time.thread_time() - start) / 100 * 1e6,
        "array: copies": (session.stats().bytes_copied - before) / 100 / x.nbytes,
    }


def measure():
    """The simulators take no time, which leaves what npuasync does."""
    for backend, library in SIMULATORS.items():
        name = backend.upper()
        os.environ |= {f"NPUASYNC_{name}_LIBRARY": str(library), f"{name}_SIM_INSTANT": "1"}
    rows = {}
    for kind, device in [("onnx", "cpu"), ("tflite", "cpu"), ("onnx", "nnapi"), ("onnx", "nnrt")]:
        for size, count in SIZES.items():
            with npuasync.compile_sync(
                first_element(count, kind), device=device, fallback=False, cache=False
            ) as session:
                rows[f"{kind} on {device}, {size}"] = asyncio.run(figures(session))
    return rows


if __name__ == "__main__":
    print(json.dumps(measure()))
