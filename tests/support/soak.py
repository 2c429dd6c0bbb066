"""Mixed requests on every backend, with cancellations, deadlines, faults and session churn.

Every model adds one to its input, exactly, so each answer is checked against its own request.
"""

import asyncio
import collections
import contextlib
import ctypes
import gc
import json
import os
import random
import sys
import time
import warnings

import numpy as np
import psutil

import npuasync

from support import onnx_models, tflite_models
from support.drivers import Driver, is_holding
from support.waiting import until_sync

CALLERS = 32
# The codes for a failed run and for a lost device.
FAULTS = {"qnn": (6004, 1007), "nnapi": (5, 14), "nnrt": (1, 14)}
# A shape is compiled on its first use, which a fault may hit as well.
REFUSALS = (npuasync.DeviceError, npuasync.ModelError)
ALLOWED = (*REFUSALS, TimeoutError, MemoryError, npuasync.ClosedError, npuasync.OverloadedError)


def onnx_model():
    ends = [onnx_models.value(name, ["rows", 4]) for name in "xy"]
    nodes = [onnx_models.node("Add", ["x", "one"], ["y"])]
    return onnx_models.encoded(nodes, ends[:1], ends[1:], {"one": np.ones(4, "f")})


def tflite_model():
    b = tflite_models.Builder()
    inputs = [b.input("x", [None, 4]), b.constant(np.ones(4, "f"))]
    b.op("ADD", inputs, [b.output("y", [None, 4])], "AddOptions")
    return b.encode()


KINDS = [
    (model, device, batching)
    for model in (onnx_model(), tflite_model())
    for device in ("cpu", *FAULTS)
    for batching in (None, npuasync.Batching(4))
]


class HeapInfo(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _fields_ = [
        (name, ctypes.c_size_t)
        for name in ["a", "b", "c", "d", "mapped", "e", "f", "used", "g", "h"]
    ]


class Soak:
    def __init__(self, drivers):
        self.drivers, self.chance = drivers, random.Random(0)
        self.outcomes, self.sessions, self.left = collections.Counter(), [], 0

    async def open(self, kind):
        model, device, batching = KINDS[kind]
        while True:
            with contextlib.suppress(*REFUSALS):
                fallback = self.chance.random() < 0.5
                return await npuasync.compile(
                    model, device=device, batching=batching, fallback=fallback, max_queue=8
                )

    async def request(self, session, x):
        chance = self.chance
        terms = {"timeout": chance.choice([None, None, 60, 0.002]), "priority": chance.randrange(3)}
        match chance.choices(["run", "submit", "cancel", "thread", "buffer"], [70, 10, 17, 2, 1])[
            0
        ]:
            case "run":
                return await session.run(x, **terms)
            case "submit":
                return await session.submit(x, **terms)
            case "cancel":
                return await asyncio.wait_for(session.run(x, **terms), chance.uniform(0, 0.003))
            case "thread":
                return await asyncio.to_thread(session.run_sync, x, **terms)
        with session.buffer("x", x.shape) as given, session.buffer("y", x.shape) as made:
            given.numpy()[...] = x
            return await session.run(given, out=made, **terms)

    async def call(self):
        while self.left > 0:
            self.left -= 1
            session, first = self.chance.choice(self.sessions), self.chance.randrange(2000)
            x = np.arange(first, first + 4 * self.chance.randint(1, 2), dtype="f").reshape(-1, 4)
            try:
                y = (await self.request(session, x))["y"]
            except ALLOWED as error:
                self.outcomes[type(error).__name__] += 1
            else:
                assert (y.shape, abs(y - x - 1).max() < 0.01) == (x.shape, True), (session, x, y)
                self.outcomes[f"right on {session.device}"] += 1
            if self.left % 250 == 0:
                await self.disturb()

    async def disturb(self):
        chance = self.chance
        if chance.random() < 0.5:
            name = chance.choice(list(FAULTS))
            driver, number = self.drivers[name], self.drivers[name]["calls"] + chance.randint(5, 50)
            driver["restarts"] += chance.random() < 0.2
            driver["fail_with"] = chance.choice(FAULTS[name])
            driver["fail_from"], driver["fail_to"] = number, number + chance.choice([0, 0, 3])
            self.outcomes["faults"] += 1
            return
        kind = chance.randrange(len(KINDS))
        new = await self.open(kind)
        old, self.sessions[kind] = self.sessions[kind], new
        self.outcomes["sessions"] += 1
        if chance.random() < 0.7:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(old.aclose(), chance.choice([None, 0.0001]))

    async def round(self, requests):
        self.sessions, self.left = [await self.open(kind) for kind in range(len(KINDS))], requests
        await asyncio.gather(*(self.call() for _ in range(CALLERS)))
        for session in self.sessions:
            await session.aclose()
            assert (session.stats().queued, session.stats().running) == (0, 0)

    def rest(self):
        """Resident and allocated megabytes, threads and descriptors, once all is freed."""
        self.sessions, process = [], psutil.Process()
        gc.collect()
        until_sync(lambda: not any(is_holding(it, name) for name, it in self.drivers.items()))
        # The thread of deadlines is the last to leave.
        time.sleep(1.2)
        assert not any(driver["violations"] for driver in self.drivers.values())
        libc = ctypes.CDLL(None)
        libc.mallinfo2.restype = HeapInfo
        heap = libc.mallinfo2()
        sizes = process.memory_info().rss, heap.mapped + heap.used
        return *(round(it / 2**20, 1) for it in sizes), process.num_threads(), process.num_fds()


if __name__ == "__main__":
    warnings.simplefilter("ignore", npuasync.FallbackWarning)
    rounds, requests = map(int, sys.argv[1:])
    soak = Soak({name: Driver(os.environ[f"NPUASYNC_{name.upper()}_LIBRARY"]) for name in FAULTS})
    levels = [(asyncio.run(soak.round(requests)), soak.rest())[1] for _ in range(rounds)]
    print(json.dumps([levels, soak.outcomes]))
