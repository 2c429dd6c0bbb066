"""The scheduler alone, on a simulated NPU that takes a set time for each call."""

import asyncio
import contextlib
import os
import time
from collections import Counter
from functools import partial

import numpy as np
import psutil

import npuasync

from measure import closed_loop
from open_loop import arrivals
from support import onnx_models
from support.drivers import SIMULATORS, Driver
from support.waiting import until_sync

RUN = "Execution_burstCompute"
REQUEST = {"x": np.ones((1, 64), "f")}


def on_the_simulator(rows, **options):
    batching = npuasync.Batching() if rows > 1 else None
    model = onnx_models.mlp(rows=rows).SerializeToString()
    return npuasync.compile_sync(model, device="nnapi", batching=batching, cache=False, **options)


async def busy_share(sim, session):
    before, start = sim[f"busy_us.{RUN}"], time.perf_counter()
    each = await closed_loop(session.run, [REQUEST], 64, 2)
    busy = (sim[f"busy_us.{RUN}"] - before) / 1e6 / (time.perf_counter() - start)
    return {"busy, %": 100 * busy, "requests a second": 1e6 / each}


async def overload(session, capacity):
    """Ten times what it can serve, each with 50 ms to live, for six seconds."""
    answers, memory, process = Counter(), [], psutil.Process()

    async def call():
        with contextlib.suppress(TimeoutError):
            await session.run(REQUEST, timeout=0.05)
            answers[int(time.perf_counter() - start)] += 1

    start = time.perf_counter()
    async with asyncio.TaskGroup() as group:
        async for due in arrivals(10 * capacity, 6):
            group.create_task(call())
            if due - start > len(memory) + 1:
                memory.append(process.memory_info().rss / 2**20)
    useful = 100 * np.mean([answers[second] for second in range(1, 5)]) / capacity
    return {"useful, %": useful, "MB after 1 s": memory[0], "MB after 5 s": memory[4]}


def cost(sim, session, waiting):
    """Of submitting and serving requests that overtake so many others."""
    sim[f"hold.{RUN}"] = 1
    backlog = [session.submit(REQUEST, timeout=600, priority=-1) for _ in range(waiting)]
    until_sync(lambda: sim[f"inside.{RUN}"] == 1)
    chance, times = np.random.default_rng(0), []
    for priorities in chance.integers(0, 4, (41, 256)).tolist():
        start = time.perf_counter()
        futures = [session.submit(REQUEST, timeout=600, priority=it) for it in priorities]
        sim[f"hold.{RUN}"] = 0
        for future in futures:
            future.result()
        sim[f"hold.{RUN}"] = 1
        times.append((time.perf_counter() - start) / len(futures))
        missing = waiting - session.stats().queued
        backlog += [session.submit(REQUEST, timeout=600, priority=-1) for _ in range(missing)]
    sim[f"hold.{RUN}"] = 0
    for future in backlog:
        future.cancel()
    return np.median(times) * 1e6


def measure():
    os.environ["NPUASYNC_NNAPI_LIBRARY"] = str(SIMULATORS["nnapi"])
    sim = Driver(SIMULATORS["nnapi"])
    loaded, overloaded, costs = {}, {}, {}
    for name, rows in {"unbatched": 1, "batches of 8": 8}.items():
        with on_the_simulator(rows, max_queue=200_000) as session:
            sim[f"delay_us.{RUN}"] = 2000
            loaded[name] = asyncio.run(busy_share(sim, session))
            overloaded[name] = asyncio.run(overload(session, loaded[name]["requests a second"]))
            sim[f"delay_us.{RUN}"] = 0
            among = partial(cost, sim, session)
            costs[name] = {f"{count:,} wait, us": among(count) for count in (100, 100_000)}
    return {
        "2 ms a call": loaded,
        "tenfold overload": overloaded,
        "a request's cost": costs,
    }.items()
