"""What one model costs a fresh process, through npuasync or its engine's own package.

Prints JSON: memory, the loop's longest stall and the CPU used at rest. Nothing is imported that
would load a library early.
"""

import asyncio
import json
import pickle
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


async def through_npuasync(_engine, model):
    return (await sys.modules["npuasync"].compile(model)).run


async def through_engine(engine, model):
    if engine == "tflite":
        from interpreters import interpreter_per_thread

        call = interpreter_per_thread(model)
    elif engine == "onnx":
        import onnxruntime

        call = partial(onnxruntime.InferenceSession(model).run, None)
    else:
        from support.oracles import qnn_session

        call = partial(qnn_session(model).run, None)
    return partial(asyncio.get_running_loop().run_in_executor, ThreadPoolExecutor(2), call)


async def main(who, engine, model):
    requests, figures, gaps = pickle.load(sys.stdin.buffer), {}, []
    before = megabytes("VmRSS")
    if who == "npuasync":
        __import__("npuasync")

    async def tick():
        while True:
            start = time.perf_counter()
            await asyncio.sleep(0.001)
            gaps.append(time.perf_counter() - start - 0.001)

    async def call():
        for inputs in requests:
            await infer(inputs)

    ticker = asyncio.create_task(tick())
    await asyncio.sleep(0)
    start = time.perf_counter()
    infer = await (through_npuasync if who == "npuasync" else through_engine)(engine, model)
    await infer(requests[0])
    figures["first answer, ms"] = (time.perf_counter() - start) * 1e3
    await call()
    await asyncio.gather(call(), call())
    await asyncio.sleep(0.003)
    ticker.cancel()
    figures["longest stall, ms"] = max(gaps) * 1e3
    figures["memory, MB"] = megabytes("VmRSS") - before
    figures["peak, MB"] = megabytes("VmHWM") - before
    await asyncio.sleep(0.2)
    start = time.process_time()
    await asyncio.sleep(1)
    figures["idle CPU, ms/s"] = (time.process_time() - start) * 1e3
    print(json.dumps(figures))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
