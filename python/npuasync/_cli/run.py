"""`npuasync run`: one request, on given or generated inputs."""

import argparse
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

import npuasync
from npuasync._cli.npy import read_inputs, save_outputs
from npuasync._cli.shared import compile_options, completed, placement_report
from npuasync._cli.terminal import print_json, say, spinner


def run(options: argparse.Namespace) -> None:
    model = options.model
    with (
        spinner(f"running {model.name}"),
        npuasync.compile_sync(
            model, fallback=options.fallback, **compile_options(options)
        ) as session,
    ):
        given = read_inputs(options.input, session.inputs)
        inputs = completed(given, session)
        if not session.placement:  # The first run compiles for these shapes.
            session.run_sync(inputs)
        started = time.perf_counter()
        outputs = session.run_sync(inputs)
        seconds = time.perf_counter() - started
    if options.output:
        save_outputs(options.output, outputs)
    if options.json:
        report = {
            "device": session.device,
            "seconds": seconds,
            **placement_report(session.placement),
            "inputs": [
                _describe(name, array) | {"generated": name not in given}
                for name, array in inputs.items()
            ],
            "outputs": [_describe(name, array) for name, array in outputs.items()],
        }
        print_json(report)
        return
    say(f"{model.name} ran on {session.device} in {seconds * 1000:.2f} ms")
    for name, array in inputs.items():
        origin = "" if name in given else ", generated"
        say(f"input  {name}: {array.dtype} {array.shape}{origin}")
    for name, array in outputs.items():
        values = np.array2string(array.ravel(), precision=4, threshold=12, max_line_width=10**6)
        say(f"output {name}: {array.dtype} {array.shape} {values}")


def _describe(name: str, array: NDArray[Any]) -> dict[str, Any]:
    return {"name": name, "dtype": array.dtype.name, "shape": array.shape}
