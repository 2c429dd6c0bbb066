"""What each command of the command line does. It returns the exit status, unless that is 0."""

import argparse
import json
import math
import time
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

import npuasync
from npuasync._devices import ray_resources, survey
from npuasync._npy import read_inputs, save_outputs
from npuasync._options import absolute
from npuasync._text import as_text


def devices(options: argparse.Namespace) -> None:
    devices, absent = survey()
    if options.ray:
        print(json.dumps(ray_resources(devices)))
        return
    if options.json:
        found = [asdict(device) for device in devices]
        print(json.dumps({"devices": found, "absent": absent}, indent=2))
        return
    for device in devices:
        _say(f"{device.id}: {device.name}{' (hardware)' if device.is_hardware else ''}")
        _say(f"  {device.version}")
        _say(f"  {device.library}")
    for name, reason in absent.items():
        _say(f"{name}: absent")
        for line in reason.split("\n"):
            _say(f"  {line}")


def _common(options: argparse.Namespace) -> dict[str, Any]:
    vendor = npuasync.Qnn(options.soc_model, getattr(options, "share_weights", None))
    return {"device": options.device, "graph": options.graph, "options": vendor}


def run(options: argparse.Namespace) -> None:
    model = options.model
    with npuasync.compile_sync(model, fallback=options.fallback, **_common(options)) as session:
        given = read_inputs(options.input, session.inputs)
        inputs = _completed(given, session)
        if not session.placement:  # The first run compiles for these shapes.
            session.run_sync(inputs)
        started = time.perf_counter()
        outputs = session.run_sync(inputs)
        seconds = time.perf_counter() - started
    if options.output:
        save_outputs(options.output, outputs)
    report: dict[str, Any] = {
        "device": session.device,
        "seconds": seconds,
        **_placement(session.placement),
        "inputs": [
            _describe(name, array) | {"generated": name not in given}
            for name, array in inputs.items()
        ],
        "outputs": [_describe(name, array) for name, array in outputs.items()],
    }
    if options.json:
        print(json.dumps(report, indent=2))
        return
    _say(f"{model.name} ran on {session.device} in {seconds * 1000:.2f} ms")
    for name, array in inputs.items():
        origin = "" if name in given else ", generated"
        _say(f"input  {name}: {array.dtype} {array.shape}{origin}")
    for name, array in outputs.items():
        values = np.array2string(array.ravel(), precision=4, threshold=12, max_line_width=10**6)
        _say(f"output {name}: {array.dtype} {array.shape} {values}")


def compile(options: argparse.Namespace) -> None:
    if options.output.exists() and options.output.samefile(options.model):
        raise ValueError("the output would replace the model")
    with npuasync.compile_sync(
        options.model,
        fallback=False if options.context_binary else options.fallback,
        shapes=options.shape,
        performance=options.performance,
        sample=_sample(options),
        **_common(options),
    ) as session:
        if not session.placement and any(
            not isinstance(size, int)
            for spec in session.inputs
            for size in ([None] if spec.shape is None else spec.shape)
        ):
            shapes = ", ".join(f"{spec.name!r} {spec.shape}" for spec in session.inputs)
            raise ValueError(f"the model has free dimensions, so it needs --shape: {shapes}")
        session._core.export(absolute(options.output), options.context_binary).join()
    size = options.output.stat().st_size
    if options.json:
        report = {"device": session.device, "bytes": size, **_placement(session.placement)}
        print(json.dumps(report, indent=2))
        return
    print(session.placement)
    _say(f"wrote {options.output}, {size:,} bytes")


def verify(options: argparse.Namespace) -> int:
    model, sample = options.model, _sample(options)
    report = npuasync.verify_sync(model, sample, shapes=options.shape, **_common(options))
    if options.json:
        node = report.first_divergence
        outputs = [
            # JSON has no infinity.
            {"name": name} | {k: None if v == math.inf else v for k, v in asdict(output).items()}
            for name, output in report.outputs.items()
        ]
        described = {"ok": report.ok, "precision": report.precision, "outputs": outputs}
        described |= {"first_divergence": node and asdict(node), **_placement(report.placement)}
        print(json.dumps(described, indent=2))
    else:
        print(report)
    return 0 if report.ok else 1


def serve(options: argparse.Namespace) -> None:
    try:
        from npuasync.serve._command import run
    except ModuleNotFoundError as error:
        raise ValueError(f"{error}; install npuasync with its extra `serve`") from None
    run(options)


def _placement(placement: npuasync.Placement) -> dict[str, Any]:
    return {"placement": [asdict(partition) for partition in placement], "check": placement.check}


def _sample(options: argparse.Namespace) -> dict[str, NDArray[Any]] | None:
    if not options.input:
        return None
    with npuasync.compile_sync(options.model, device="cpu", graph=options.graph) as session:
        return _completed(read_inputs(options.input, session.inputs), session)


def _completed(
    given: dict[str, NDArray[Any]], session: npuasync.Session
) -> dict[str, NDArray[Any]]:
    shapes = [given[spec.name].shape if spec.name in given else None for spec in session.inputs]
    return session._core.generate(shapes) | given


def _describe(name: str, array: NDArray[Any]) -> dict[str, Any]:
    return {"name": name, "dtype": array.dtype.name, "shape": array.shape}


def _say(line: str) -> None:
    print(as_text(line))
