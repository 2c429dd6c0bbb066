"""HTTP servers under wrk, which shares the cores with them."""

import contextlib
import json
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from peers import CORES

CONNECTIONS = 64
DATATYPES = {"f": "FP32", "i": "INT64"}
# Sends the requests of a file in turn. Each has a line with its lengths before it.
SCRIPT = """
local all, at = {}, 0
function init(arguments)
  local file = io.open(arguments[1], "rb")
  for line in file:lines() do
    local size, json = line:match("(%d+) (%d+)")
    local headers = {["Inference-Header-Content-Length"] = json ~= "0" and json or nil}
    all[#all + 1] = wrk.format("POST", nil, headers, file:read(tonumber(size)))
  end
end
function request() at = at % #all + 1 return all[at] end
function done(summary, latency)
  local errors = summary.errors.status + summary.errors.timeout + summary.errors.read
  io.write(string.format('{"requests/s": %f, "p50, ms": %f, "p99, ms": %f, "errors": %d}\\n',
    summary.requests / summary.duration * 1e6, latency:percentile(50) / 1e3,
    latency:percentile(99) / 1e3, errors))
end
"""


def as_bytes(inputs):
    return b"".join(array.tobytes() for array in inputs.values()), 0


def as_protocol(inputs, is_binary=True):
    def describe(name, array):
        size = {"parameters": {"binary_data_size": array.nbytes}}
        data = size if is_binary else {"data": array.ravel().tolist()}
        return {"name": name, "shape": array.shape, "datatype": DATATYPES[array.dtype.kind]} | data

    tensors = [describe(*item) for item in inputs.items()]
    header = json.dumps({"inputs": tensors, "parameters": {"binary_data_output": is_binary}})
    if is_binary:
        return header.encode() + as_bytes(inputs)[0], len(header)
    return header.encode(), 0


def contenders(workload, model, folder, port):
    """For each, its command, its path and its wire format."""
    ours = [sys.executable, "-m", "npuasync", "serve", model, "--port", port]
    batched = [*ours, "--batch", 32, *(f"--pad={name}=0" for name in workload.padded)]
    path, peer = (
        f"/v2/models/{model.stem}/infer",
        [sys.executable, Path(__file__).with_name("servers.py")],
    )
    (folder / "lean.toml").write_text(f"[{model.stem}]\nworkers = 1\nthreads = 1")
    lean = [*batched, "--config", folder / "lean.toml"]
    found = {
        "npuasync batched": (batched, path, as_protocol),
        "npuasync batched, 1x1": (lean, path, as_protocol),
        "npuasync batched, JSON": (batched, path, lambda inputs: as_protocol(inputs, False)),
        "npuasync": (ours, path, as_protocol),
    }
    for workers in (1, CORES):
        layout = f"{workers}x{CORES // workers}"
        found[f"FastAPI {layout}"] = (
            [*peer, "fastapi", workers, model, port],
            "/inference",
            as_bytes,
        )
        for size in (8, 32):
            command = [*peer, "mosec", workers, model, port, size]
            found[f"mosec {layout}, {size}"] = command, "/inference", as_bytes
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(url, body, json_length):
    headers = {"Inference-Header-Content-Length": json_length} if json_length else {}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(600):
        with contextlib.suppress(OSError), opener.open(urllib.request.Request(url, body, headers)):
            return
        time.sleep(0.1)
    sys.exit(f"{url} never answered")


def load(path, encode, requests, folder, port, seconds):
    bodies, url = [encode(inputs) for inputs in requests], f"http://127.0.0.1:{port}{path}"
    (folder / "bodies").write_bytes(b"".join(b"%d %d\n%b" % (len(a), b, a) for a, b in bodies))
    (folder / "wrk.lua").write_text(SCRIPT)
    wait_for(url, *bodies[0])
    wrk = ["wrk", "-t1", f"-c{CONNECTIONS}", f"-d{round(seconds)}", "-s", folder / "wrk.lua", url]
    return json.loads(subprocess.check_output([*wrk, "--", folder / "bodies"]).splitlines()[-1])


def measure(contender, requests, folder, port, seconds):
    command, path, encode = contender
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), **quiet) as server:
        try:
            return [load(path, encode, requests, folder, port, it) for it in (1, 3 * seconds)][-1]
        finally:
            server.terminate()
