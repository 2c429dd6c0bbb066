"""Compiling a model for the HTP emulator, through npuasync or ONNX Runtime's QNN provider.

As a script it measures one side on a model that `prepare` wrote, and prints JSON.
"""

import json
import os
import pickle
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import onnx
import onnxruntime_qnn
from onnxruntime.tools.onnx_model_utils import make_input_shape_fixed

import npuasync

from support import drivers, onnx_models, oracles, public_models

RUNS = 9
MODELS = ["minilm-32", "minilm-128", "resnet50", *public_models.ENTRIES]


def prepare(name, folder):
    """Writes the model with fixed shapes, a request and its answer. Returns who can run it."""
    path, entry = folder / "model", public_models.ENTRIES.get(name)
    if entry:
        shutil.copy(public_models.path_of(entry), path)
    elif name == "resnet50":
        onnx.save(onnx_models.resnet50(), path, "protobuf")
        entry = {"inputs": [{"dtype": "float32", "shape": (1, 3, 224, 224)}]}
    else:
        shutil.copy(oracles.minilm_file(), path)
    with npuasync.compile_sync(path) as session:
        names = [spec.name for spec in session.inputs]
    if entry:
        inputs = public_models.photograph_requests(entry, names)[0]
    else:
        inputs = public_models.minilm_request(public_models.SENTENCES[1], int(name.split("-")[1]))
    is_onnx = not name.endswith(".tflite")
    expected = (oracles.run_onnx if is_onnx else oracles.run_tflite)(path, inputs)
    (folder / "request").write_bytes(pickle.dumps((inputs, expected)))
    if not is_onnx:
        return ["npuasync"]
    model = onnx.load(path, "protobuf")
    # The provider cannot load its own EPContext model if weights are listed as inputs.
    kept = [end for end in model.graph.input if end.name in inputs]
    del model.graph.input[:]
    model.graph.input.extend(kept)
    model.ir_version = max(model.ir_version, 4)
    for input_name, array in inputs.items():
        make_input_shape_fixed(model.graph, input_name, array.shape)
    onnx.save(model, path, "protobuf")
    oracles.precompile(model, folder / "context.onnx")
    return list(SIDES)


class Ours:
    def __init__(self, model, inputs=None, cache=False):
        shapes = inputs and {name: array.shape for name, array in inputs.items()}
        self.session = npuasync.compile_sync(model, device="qnn", shapes=shapes, cache=cache)
        self.run = self.session.run_sync
        self.quantizations = {spec.name: spec.quantization for spec in self.session.outputs}

    def nodes_on_cpu(self):
        return sum(len(part.nodes) for part in self.session.placement if part.device == "cpu")


class Provider:
    def __init__(self, model, inputs=None, cache=False, **config):
        config["session.record_ep_graph_assignment_info"] = "1"
        library = os.environ.get("NPUASYNC_QNN_LIBRARY")
        self.session = oracles.qnn_session(model, config=config, library=library)
        self.run, self.quantizations = partial(oracles.run_session, self.session), {}

    def nodes_on_cpu(self):
        parts = self.session.get_provider_graph_assignment_info()
        return sum(len(part.get_nodes()) for part in parts if "CPU" in part.ep_name)


SIDES = {"npuasync": Ours, "provider": Provider}


def timed(call, *arguments):
    start = time.perf_counter()
    result = call(*arguments)
    return result, (time.perf_counter() - start) * 1e3


def start(side, model, inputs, cache, load=None):
    # Neither side is charged for loading the libraries.
    _started = side(onnx_models.mlp(rows=1).SerializeToString())
    return timed(load or side, model, inputs, cache)[1]


def cold(side, folder, inputs, _expected, load=None):
    shutil.rmtree(folder / "cache", ignore_errors=True)
    return {"cold, ms": start(side, folder / "model", inputs, folder / "cache", load)}


def save_and_check(model, inputs, cache):
    """What our cold start does besides compiling, with the provider."""
    cache.mkdir()
    saving = {"ep.context_enable": "1", "ep.context_file_path": str(cache / "context.onnx")}
    loaded = Provider(model, **saving)
    return loaded, loaded.run(inputs), oracles.run_onnx(model, inputs)


def checked(side, *arguments):
    [taken] = cold(side, *arguments, save_and_check if side is Provider else None).values()
    return {"saved, checked, ms": taken}


def warm(side, folder, inputs, _expected):
    """After `cold`."""
    source = folder / ("model" if side is Ours else "context.onnx")
    return {"warm, ms": start(side, source, inputs, folder / "cache")}


def run_in_turns(folder, names):
    """Both sides in one process, as the host's speed drifts."""
    inputs, expected = pickle.loads((folder / "request").read_bytes())
    with warnings.catch_warnings(action="ignore", category=npuasync.FallbackWarning):
        sides = {name: SIDES[name](folder / "model", inputs) for name in names}
    turns = [{name: timed(side.run, inputs) for name, side in sides.items()} for _ in range(RUNS)]

    def figures(name):
        outputs, quantizations = turns[0][name][0], sides[name].quantizations
        errors = (
            oracles.error_of(outputs[output], array, quantizations.get(output))
            for output, array in expected.items()
        )
        run = statistics.median(turn[name][1] for turn in turns)
        return {"run, ms": run, "error, %": 100 * max(errors)}

    return {name: figures(name) for name in sides}


def count(side, folder, inputs, _expected):
    with tempfile.TemporaryDirectory() as place:
        library = drivers.install(Path(place), onnxruntime_qnn.get_qnn_htp_path())
        os.environ["NPUASYNC_QNN_LIBRARY"], counts = str(library), drivers.Driver(library)
        loaded = side(folder / "model", inputs)
    return {
        "device graphs": counts["calls.graphFinalize"],
        "nodes on CPU": loaded.nodes_on_cpu(),
        "transposes": counts["nodes.Transpose"],
    }


def main(folder, side, part):
    warnings.simplefilter("ignore", npuasync.FallbackWarning)
    request = pickle.loads(Path(folder, "request").read_bytes())
    measure = {"cold": cold, "checked": checked, "warm": warm, "count": count}[part]
    print(json.dumps(measure(SIDES[side], Path(folder), *request)))


if __name__ == "__main__":
    main(*sys.argv[1:])
