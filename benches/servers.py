"""The servers that `npuasync serve` is timed against: `servers.py KIND WORKERS MODEL PORT`.

Their wire format is the leanest there is: the bytes of each input, one after another.
"""

import asyncio
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from mosec import Server, Worker

from support.oracles import onnx_session

CORES = os.cpu_count()


def decode(session, body):
    names = [it.name for it in session.get_inputs()]
    rows = np.frombuffer(body, "f" if len(names) == 1 else "q").reshape(len(names), 1, -1)
    return dict(zip(names, rows, strict=True))


def serve_fastapi(workers, model, port):
    import uvicorn
    from fastapi import FastAPI, Request, Response

    app, pool = FastAPI(), ThreadPoolExecutor(workers)
    session = onnx_session(model, CORES // workers)

    @app.post("/inference")
    async def infer(request: Request):
        inputs = decode(session, await request.body())
        outputs = await asyncio.get_running_loop().run_in_executor(pool, session.run, None, inputs)
        return Response(outputs[0].tobytes())

    uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning", access_log=False)


class Batched(Worker):
    def __init__(self):
        super().__init__()
        self.session = onnx_session(os.environ["MODEL"], int(os.environ["THREADS"]))

    def deserialize(self, data):
        return decode(self.session, data)

    def serialize(self, data):
        return data.tobytes()

    def forward(self, requests):
        lengths = [next(iter(request.values())).shape[1] for request in requests]
        batch = {}
        for name, first in requests[0].items():
            batch[name] = np.zeros((len(requests), max(lengths)), first.dtype)
            for row, request, length in zip(batch[name], requests, lengths, strict=True):
                row[:length] = request[name]
        rows = self.session.run(None, batch)[0]
        return [row[:length] for row, length in zip(rows, lengths, strict=True)]


def serve_mosec(workers, model, port, max_size):
    sys.argv[1:] = ["--address", "127.0.0.1", "--port", str(port), "--log-level", "error"]
    os.environ.update(MODEL=model, THREADS=str(CORES // workers))
    server = Server()
    server.append_worker(Batched, num=workers, max_batch_size=max_size, max_wait_time=1)
    server.run()


if __name__ == "__main__":
    kind, workers, model, port, *sizes = sys.argv[1:]
    globals()[f"serve_{kind}"](int(workers), model, int(port), *map(int, sizes))
