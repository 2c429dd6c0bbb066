"""Each way to await a model. A contender takes a model's path and returns `infer(inputs)`."""

import asyncio
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import npuasync

from interpreters import interpreter_per_thread
from support import oracles
from support.shim import SIMULATORS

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
