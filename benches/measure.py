"""Times one contender on one workload, in this process, and prints the figures as JSON."""

import asyncio
import itertools
import json
import os
import sys
import time
from pathlib import Path

from peers import contender
from workloads import WORKLOADS


async def closed_loop(infer, requests, callers, seconds):
    """Microseconds a request, with each caller sending its next as soon as it has an answer."""
    source, count = itertools.cycle(requests), 0

    async def call():
        nonlocal count
        while time.perf_counter() < end:
            await infer(next(source))
            count += 1

    start = time.perf_counter()
    end = start + seconds
    await asyncio.gather(*(call() for _ in range(callers)))
    return (time.perf_counter() - start) / count * 1e6


async def main(name, who, model, seconds, *crowds):
    workload = WORKLOADS[name]
    requests = workload.requests()
    infer = contender(workload, who)(Path(model))
    figures = {}
    for callers in map(int, crowds):
        await closed_loop(infer, requests, min(callers, 8), float(seconds) / 3)
        figures[f"{callers} calling, us"] = await closed_loop(
            infer, requests, callers, float(seconds)
        )
    print(json.dumps(figures), flush=True)
    # Some peers hang or crash in their destructors.
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
