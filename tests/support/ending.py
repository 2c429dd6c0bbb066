"""A program that ends in one of five ways, under load or during a compile on each model given."""

import asyncio
import ctypes
import gc
import os
import random
import signal
import sys
import threading

import npuasync

way, moment, seed, slow_model, *models = sys.argv[1:]
signal.signal(signal.SIGINT, signal.default_int_handler)
tasks = []


def hammer(sessions):
    while True:
        for session in sessions:
            session.run_sync([[0] * 4])


async def call(session):
    while True:
        await session.run([[0] * 4], timeout=60)


async def own(model):
    async with await npuasync.compile(model) as session:
        await call(session)


async def begin():
    if moment == "load":
        sessions = [await npuasync.compile(model) for model in models]
        sessions += [await npuasync.compile(models[0], device=it) for it in ("nnapi", "nnrt")]
        threading.Thread(target=hammer, args=[sessions], daemon=True).start()
        tasks.extend(asyncio.create_task(call(session)) for session in sessions * 50)
        tasks.append(asyncio.create_task(own(models[0])))
    else:
        for device in ("qnn", "cpu", "nnapi", "nnrt"):
            compiling = npuasync.compile(slow_model, device=device, cache=False)
            tasks.append(asyncio.create_task(compiling))
        shim = ctypes.CDLL(os.environ["NPUASYNC_QNN_LIBRARY"])
        while not shim.driver_get(b"calls.graphFinalize"):
            await asyncio.sleep(0.001)
    await asyncio.sleep(random.Random(seed).uniform(0, 0.03))


async def main():
    await begin()
    if way == "dropped":
        for model in models:
            cycle = [await npuasync.compile(model)]
            cycle += [cycle, *(cycle[0].submit([[0] * 4]) for _ in range(100))]
            (await npuasync.compile(model)).submit([[0] * 4])
        del cycle
        gc.collect()
    if way == "exception":
        raise LookupError("on purpose")
    if way == "interrupt":
        async with await npuasync.compile(models[0]) as session:
            threading.Timer(0.005, os.kill, [os.getpid(), signal.SIGINT]).start()
            await call(session)


if way == "closed-loop":
    loop = asyncio.new_event_loop()
    loop.run_until_complete(begin())
    # asyncio itself would report each task that is left.
    loop.set_exception_handler(lambda _, context: "pending" in context["message"] or print(context))
    loop.close()
    tasks.clear()
else:
    asyncio.run(main())
