"""How the time and memory of a compile grow with the model. Prints one load as JSON."""

import json
import os
import sys
import time
import warnings

from footprint import megabytes

NODES = (12_500, 50_000)
# Of 320 MiB each.
TABLES, TABLE_ROWS = (2, 8), 80 << 10


def cases(folder):
    """A title, the model's path, and who loads it."""
    from support import large_models

    graphs = {"onnx_chain": "cpu ORT", "onnx_parts": "cpu ORT nnrt", "tflite_chain": "cpu"}
    for kind, sides in graphs.items():
        for nodes in NODES:
            (folder / "model").write_bytes(getattr(large_models, kind)(nodes))
            yield f"{kind}, {nodes} nodes", folder / "model", sides.split()
    for kind in ("onnx_tables", "tflite_tables"):
        for count in TABLES:
            path = getattr(large_models, kind)(folder, count, TABLE_ROWS)
            yield f"{kind}, {count * 320} MiB", path, ["cpu"]


if __name__ == "__main__":
    model, side = sys.argv[1:]
    if side == "ORT":
        from onnxruntime import InferenceSession as load
    else:
        import npuasync

        from support.drivers import SIMULATORS

        os.environ["NPUASYNC_NNRT_LIBRARY"] = str(SIMULATORS["nnrt"])
        warnings.simplefilter("ignore", npuasync.FallbackWarning)
        npuasync.devices_sync()

        def load(model):
            return npuasync.compile_sync(model, device=side, cache=False)

    before, started = megabytes("VmRSS"), time.perf_counter()
    session = load(model)
    print(json.dumps({"s": time.perf_counter() - started, "peak, MB": megabytes("VmHWM") - before}))
