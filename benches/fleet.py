"""What Ray adds for each replica and actor. It runs under `support.cluster`, and prints JSON."""

import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import ray
from ray import serve

import npuasync
import npuasync.ray

import serving
from measure import closed_loop
from support import cluster
from workloads import WORKLOADS

ROWS, BLOCKS = 100_000, 20


def cpu_seconds(title):
    """Of the processes that have it in their name."""
    every = psutil.process_iter(["cmdline", "cpu_times"])
    return sum(
        sum(it.info["cpu_times"][:2]) for it in every if title in " ".join(it.info["cmdline"] or ())
    )


async def online(infer, requests, seconds, title):
    await closed_loop(infer, requests, 64, 1)
    figures = {"1 calling, us": await closed_loop(infer, requests, 1, seconds)}
    before, own, started = cpu_seconds(title), time.process_time(), time.perf_counter()
    figures["64 calling, us"] = each = await closed_loop(infer, requests, 64, seconds)
    share = each / (time.perf_counter() - started)
    replica, caller = cpu_seconds(title) - before, time.process_time() - own
    return figures | {"replica CPU, us": replica * share, "caller CPU, us": caller * share}


def over_http(requests, folder, seconds):
    path = "/v2/models/model/infer"
    titles = ("ServeReplica", "ProxyActor")
    before, started = [cpu_seconds(it) for it in titles], time.perf_counter()
    each = (
        1e6 / serving.load(path, serving.as_protocol, requests, folder, 8000, seconds)["requests/s"]
    )
    share = each / (time.perf_counter() - started)
    replica, proxy = (
        (cpu_seconds(it) - was) * share for it, was in zip(titles, before, strict=True)
    )
    return {
        "1 calling, us": np.nan,
        "64 calling, us": each,
        "replica CPU, us": replica,
        "caller CPU, us": proxy,
    }


def offline(model):
    x = np.random.default_rng(0).random((ROWS, 512), "f")
    with npuasync.compile_sync(
        model, batching=npuasync.Batching(), workers=1, threads=1
    ) as session:
        started = time.perf_counter()
        session.run_sync(x)
        alone = time.perf_counter() - started

    def job(times):
        dataset = ray.data.from_numpy(np.split(x, BLOCKS) * times).materialize()
        started = time.perf_counter()
        npuasync.ray.infer(dataset, model, columns={"x": "data"}).select_columns("y").materialize()
        return time.perf_counter() - started

    job(1)
    short, long = job(1), job(3)
    each = (long - short) / 2
    return {
        "session": {"a row, us": alone / ROWS * 1e6, "start, s": 0},
        "Ray Data": {"a row, us": each / ROWS * 1e6, "start, s": short - each},
    }


def main(folder, seconds):
    workload, batching = WORKLOADS["ranker"], npuasync.Batching()
    model, requests = workload.prepare(folder), workload.requests()
    with npuasync.compile_sync(model, batching=batching, workers=1, threads=1) as session:
        rows = {"session": asyncio.run(online(session.run, requests, seconds, "no process"))}
    with cluster.two_nodes(folder, {}):
        quiet = {"logging_config": {"enable_access_log": False}}
        handle = serve.run(npuasync.ray.deployment(model, batching=batching), **quiet)
        rows["Ray Serve, handle"] = asyncio.run(
            online(handle.run.remote, requests, seconds, "ServeReplica")
        )
        rows["Ray Serve, HTTP"] = over_http(requests, folder, seconds)
        serve.shutdown()
        print(json.dumps({"ranker, one replica": rows, "ranker, one actor": offline(model)}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), 3 * float(sys.argv[1]))
