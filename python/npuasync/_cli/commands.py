"""`npuasync run`, `compile`, `verify` and `serve`, and what the other commands share with them."""

import argparse
import importlib
import time
from dataclasses import asdict
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

import npuasync
from npuasync._cli.npy import read_inputs, save_outputs
from npuasync._cli.terminal import print_json, progress, say
from npuasync._options import absolute


def extra(module: str, name: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ValueError(f"{error}; install npuasync with its extra `{name}`") from None


def vendor(options: argparse.Namespace) -> npuasync.Qnn:
    return npuasync.Qnn(options.soc_model, getattr(options, "share_weights", None))


def _common(options: argparse.Namespace) -> dict[str, Any]:
    return {"device": options.device, "graph": options.graph, "options": vendor(options)}


def run(options: argparse.Namespace) -> None:
    model = options.model
    with (
        progress(f"running {model.name}"),
        npuasync.compile_sync(model, fallback=options.fallback, **_common(options)) as session,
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
    report: dict[str, Any] = {
        "device": session.device,
        "seconds": seconds,
        **placement_report(session.placement),
        "inputs": [
            _describe(name, array) | {"generated": name not in given}
            for name, array in inputs.items()
        ],
        "outputs": [_describe(name, array) for name, array in outputs.items()],
    }
    if options.json:
        print_json(report)
        return
    say(f"{model.name} ran on {session.device} in {seconds * 1000:.2f} ms")
    for name, array in inputs.items():
        origin = "" if name in given else ", generated"
        say(f"input  {name}: {array.dtype} {array.shape}{origin}")
    for name, array in outputs.items():
        values = np.array2string(array.ravel(), precision=4, threshold=12, max_line_width=10**6)
        say(f"output {name}: {array.dtype} {array.shape} {values}")


def compile(options: argparse.Namespace) -> None:
    if options.output.exists() and options.output.samefile(options.model):
        raise ValueError("the output would replace the model")
    with (
        progress(f"compiling {options.model.name}"),
        npuasync.compile_sync(
            options.model,
            fallback=False if options.context_binary else options.fallback,
            shapes=options.shape,
            performance=options.performance,
            sample=_sample(options),
            **_common(options),
        ) as session,
    ):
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
        report = {"device": session.device, "bytes": size, **placement_report(session.placement)}
        print_json(report)
        return
    print(session.placement)
    say(f"wrote {options.output}, {size:,} bytes")


def verify(options: argparse.Namespace) -> int:
    model, sample = options.model, _sample(options)
    with progress(f"verifying {model.name}"):
        report = npuasync.verify_sync(model, sample, shapes=options.shape, **_common(options))
    if options.json:
        node = report.first_divergence
        outputs = [{"name": name} | asdict(output) for name, output in report.outputs.items()]
        described = {"ok": report.ok, "precision": report.precision, "outputs": outputs}
        described |= {
            "first_divergence": node and asdict(node),
            **placement_report(report.placement),
        }
        print_json(described)
    else:
        print(report)
    return 0 if report.ok else 1


def serve(options: argparse.Namespace) -> None:
    extra("npuasync.serve._command", "serve").run(options)


def placement_report(placement: npuasync.Placement) -> dict[str, Any]:
    return {"placement": [asdict(partition) for partition in placement], "check": placement.check}


def _sample(options: argparse.Namespace) -> dict[str, NDArray[Any]] | None:
    if not options.input:
        return None
    with npuasync.compile_sync(options.model, device="cpu", graph=options.graph) as session:
        return completed(read_inputs(options.input, session.inputs), session)


def completed(
    given: dict[str, NDArray[Any]],
    session: npuasync.Session,
    variants: list[dict[str, tuple[int, ...]]] | None = None,
) -> dict[str, NDArray[Any]]:
    """With generated inputs for the rest, at the first of `variants`."""
    shapes = (variants[0] if variants else {}) | {name: it.shape for name, it in given.items()}
    if unknown := shapes.keys() - {spec.name for spec in session.inputs}:
        raise npuasync.InputError(f"--shape names {sorted(unknown)}, which are no inputs")
    return session._core.generate([shapes.get(spec.name) for spec in session.inputs]) | given


def _describe(name: str, array: NDArray[Any]) -> dict[str, Any]:
    return {"name": name, "dtype": array.dtype.name, "shape": array.shape}
