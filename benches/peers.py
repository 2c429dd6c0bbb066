"""Each way to await a model. A contender takes a model's path and returns `infer(inputs)`."""

import asyncio
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import npuasync

from interpreters import interpreter_per_thread
from support import oracles
from support.drivers import SIMULATORS

CORES = len(os.sched_getaffinity(0))
# Workers and threads for each.
SPLITS = sorted({(1, 1), (1, CORES), (CORES, 1)})


def ours(model):
    return npuasync.compile_sync(model).run


def ours_on_an_instant_driver(backend, model):
    name = backend.upper()
    os.environ |= {f"NPUASYNC_{name}_LIBRARY": str(SIMULATORS[backend]), f"{name}_SIM_INSTANT": "1"}
    return npuasync.compile_sync(model, device=backend, fallback=False, cache=False).run


def in_pool(workers, call):
    return partial(asyncio.get_running_loop().run_in_executor, ThreadPoolExecutor(workers), call)


def ort_pool(workers, threads, model):
    return in_pool(workers, partial(oracles.onnx_session(model, threads).run, None))


def ort_qnn_pool(workers, model):
    return in_pool(workers, partial(oracles.qnn_session(model).run, None))


def ort_run_async(threads, model):
    """Requests run on the intra-op pool, which has one thread fewer than asked for."""
    session, loop = oracles.onnx_session(model, threads + 1), asyncio.get_running_loop()

    def finished(outputs, future, _error):
        loop.call_soon_threadsafe(future.set_result, outputs)

    def infer(inputs):
        future = loop.create_future()
        session.run_async(None, inputs, finished, future)
        return future

    return infer


def litert_pool(workers, threads, model):
    return in_pool(workers, interpreter_per_thread(model, threads))


def openvino_queue(streams, model):
    # Importing OpenVINO's converter sends a usage event. The runtime does without it.
    sys.modules["openvino.tools.ovc"] = sys.modules["openvino_telemetry"] = None
    import openvino

    # In float32 like the rest: on some CPUs its default is bfloat16.
    config = {"NUM_STREAMS": streams, "INFERENCE_PRECISION_HINT": "f32"}
    queue = openvino.AsyncInferQueue(openvino.Core().compile_model(model, "CPU", config), 64)
    loop = asyncio.get_running_loop()

    def finished(request, future):
        outputs = [tensor.data.copy() for tensor in request.output_tensors]
        loop.call_soon_threadsafe(future.set_result, outputs)

    def infer(inputs):
        future = loop.create_future()
        queue.start_async(inputs, future, share_inputs=True)
        return future

    queue.set_callback(finished)
    return infer


def ours_batched(padded, model):
    batching = npuasync.Batching()
    return npuasync.compile_sync(model, batching=batching, pad=dict.fromkeys(padded, 0)).run


def ort_batcher(workers, threads, padded, model):
    """Each worker takes up to 32 waiting requests, and pads them to the longest."""
    session, waiting = oracles.onnx_session(model, threads), asyncio.Queue()
    loop = asyncio.get_running_loop()

    def run(requests):
        if not padded:
            inputs = {name: np.concatenate([it[name] for it in requests]) for name in requests[0]}
            return session.run(None, inputs)[0][:, None]
        lengths = [inputs[padded[0]].shape[1] for inputs in requests]
        inputs = {name: np.zeros((len(requests), max(lengths)), "int64") for name in padded}
        for row, (request, length) in enumerate(zip(requests, lengths, strict=True)):
            for name in padded:
                inputs[name][row, :length] = request[name]
        output = session.run(None, inputs)[0]
        return [output[row : row + 1, :length] for row, length in enumerate(lengths)]

    async def work(pool):
        while True:
            batch = [await waiting.get()]
            batch += [waiting.get_nowait() for _ in range(min(waiting.qsize(), 31))]
            requests, futures = zip(*batch, strict=True)
            for future, output in zip(futures, await pool(requests), strict=True):
                future.set_result(output)

    def infer(inputs):
        future = loop.create_future()
        waiting.put_nowait((inputs, future))
        return future

    infer.tasks = [asyncio.create_task(work(in_pool(1, run))) for _ in range(workers)]
    return infer


def batchers(padded):
    theirs = {f"ORT batcher {w}x{t}": partial(ort_batcher, w, t, padded) for w, t in SPLITS}
    return {"npuasync batched": partial(ours_batched, padded)} | theirs


def contender(workload, name):
    return (contenders(workload.engine) | batchers(workload.padded))[name]


def contenders(engine):
    ends = sorted({1, CORES})
    if engine in SIMULATORS:
        return contenders("onnx") | {"npuasync": partial(ours_on_an_instant_driver, engine)}
    if engine == "qnn":
        return {"npuasync": ours} | {f"ORT QNN pool {n}": partial(ort_qnn_pool, n) for n in ends}
    pool, name = {"onnx": (ort_pool, "ORT"), "tflite": (litert_pool, "LiteRT")}[engine]
    found = {"npuasync": ours} | {f"{name} pool {w}x{t}": partial(pool, w, t) for w, t in SPLITS}
    if engine == "onnx":
        found |= {f"ORT run_async {n}": partial(ort_run_async, n) for n in ends}
    return found | {f"OpenVINO queue {n}": partial(openvino_queue, n) for n in ends}
