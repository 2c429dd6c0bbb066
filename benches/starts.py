"""A new process that loads a model on the CPU, runs it once and ends: its whole time."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

# What `npuasync run` does, as a user would write it.
PRELUDE = """
import argparse, numpy
parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--input", action="append")
options = parser.parse_args()
model, files = options.model, dict(it.split("=") for it in options.input)
inputs = {name: numpy.load(file) for name, file in files.items()}
"""
PROGRAMS = {
    "npuasync": "import npuasync; npuasync.compile_sync(model).run_sync(inputs)",
    "onnx": "import onnxruntime; onnxruntime.InferenceSession(model).run(None, inputs)",
    "tflite": "import interpreters; interpreters.interpreter_per_thread(model)(inputs)",
}


def timed(folder, *arguments):
    # As in an installed package, whose modules are compiled already.
    settings = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    settings["PYTHONPATH"] = str(Path(__file__).parent)
    started = time.perf_counter()
    command = [sys.executable, *arguments]
    subprocess.run(command, env=os.environ | settings, capture_output=True, check=True)
    return {"ms": (time.perf_counter() - started) * 1e3}


def contenders(workload, model, folder):
    """For each, the arguments of its interpreter."""
    arguments = [model]
    for index, (name, array) in enumerate(workload.requests()[0].items()):
        np.save(file := folder / f"{index}.npy", array)
        arguments.append(f"--input={name}={file}")
    return {
        "npuasync run": ["-m", "npuasync", "run", *arguments],
        "a script with npuasync": ["-c", PRELUDE + PROGRAMS["npuasync"], *arguments],
        "a script with the engine": ["-c", PRELUDE + PROGRAMS[workload.engine], *arguments],
    }
