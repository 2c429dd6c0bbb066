"""One contender's latency under Poisson arrivals, at rising rates until it falls behind."""

import asyncio
import itertools
import json
import os
import sys
import time
from pathlib import Path

import numpy as np

from measure import closed_loop
from peers import contender
from workloads import WORKLOADS

LOWEST_RATES = {"ranker": 2000, "minilm-queries": 100}
HOPELESS_MS = 300


async def arrivals(rate, seconds):
    """Yields the time at which each request is due, once that has come."""
    start = time.perf_counter()
    gaps = np.random.default_rng(0).exponential(1 / rate, int(rate * seconds))
    for count, due in enumerate((start + gaps.cumsum()).tolist()):
        # A sender that is behind must still let the loop turn.
        if due > time.perf_counter() or count % 64 == 0:
            await asyncio.sleep(due - time.perf_counter())
        yield due


async def latencies(infer, requests, rate, seconds):
    """From when each was due, so that a sender who falls behind is counted too."""
    source, taken = itertools.cycle(requests), []

    async def call(due):
        await infer(next(source))
        taken.append(time.perf_counter() - due)

    async with asyncio.TaskGroup() as group:
        async for due in arrivals(rate, seconds):
            group.create_task(call(due))
    p50, p99 = np.percentile(taken, [50, 99]) * 1e3
    return {"p50, ms": p50, "p99, ms": p99}


async def main(name, who, model, seconds):
    requests, curve = WORKLOADS[name].requests(), {}
    infer = contender(WORKLOADS[name], who)(Path(model))
    await closed_loop(infer, requests, 8, 0.3)
    for step in itertools.count():
        rate = round(LOWEST_RATES[name] * 1.5**step)
        curve[rate] = await latencies(infer, requests, rate, float(seconds))
        if curve[rate]["p99, ms"] > HOPELESS_MS:
            break
    print(json.dumps(curve), flush=True)
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
