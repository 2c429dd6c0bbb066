"""`npuasync inspect`: what a model holds, and where it would run."""

import argparse
import warnings
from collections import Counter
from dataclasses import asdict
from typing import Any

import npuasync
from npuasync import _core
from npuasync._cli.shared import compile_options, completed, extra, placement_report
from npuasync._cli.terminal import print_json, say, spinner
from npuasync._libraries import prepare_libraries
from npuasync._options import absolute
from npuasync._text import table


def inspect(options: argparse.Namespace) -> None:
    names = _core.graphs(absolute(options.model), prepare_libraries())
    graphs = [options.graph] if options.graph or not names else names
    if options.picture and len(graphs) > 1:
        raise ValueError(f"a picture shows one graph; choose one of {names} with --graph")
    plots = options.picture and extra("npuasync._cli.plots", "plot")
    with spinner(f"compiling {options.model.name}"):
        sessions = {graph: _placed(options, graph) for graph in graphs}
    if plots:
        plots.draw_placement(sessions[graphs[0]].placement, options.model.name, options.picture)
    if options.json:
        print_json({"graphs": [_report(*item, options.device) for item in sessions.items()]})
        return
    for graph, session in sessions.items():
        if graph is not None:
            say(f"graph {graph}")
        sides = ("input", session.inputs), ("output", session.outputs)
        print(table([_row(role, spec) for role, specs in sides for spec in specs]))
        counts = _operators(session)
        say(f"{counts.total()} nodes: " + ", ".join(f"{op} {n}" for op, n in counts.most_common()))
        if options.device:
            print(session.placement)


def _placed(options: argparse.Namespace, graph: str | None) -> npuasync.Session:
    """A closed session. On a device, free dimensions get the sizes of generated inputs."""
    settings = compile_options(
        options, graph=graph, shapes=options.shape, device=options.device or "cpu"
    )
    with warnings.catch_warnings(action="ignore", category=npuasync.FallbackWarning):
        try:
            session = npuasync.compile_sync(options.model, **settings)
        except npuasync.UnsupportedError:
            if options.device:
                raise
            # It may be precompiled.
            settings["device"] = "auto"
            session = npuasync.compile_sync(options.model, **settings)
        with session:
            if not session.placement:
                session.run_sync(completed({}, session))
    return session


def _operators(session: npuasync.Session) -> Counter[str]:
    return Counter(node.op for partition in session.placement for node in partition.nodes)


def _row(role: str, spec: npuasync.TensorSpec) -> tuple[str, ...]:
    sizes = ("?" if size is None else str(size) for size in spec.shape or ())
    shape = "any shape" if spec.shape is None else f"({', '.join(sizes)})"
    scaling = ""
    if (stored := spec.quantization) and stored.axis is None:
        scaling = f"scale {stored.scale:.6g}, zero point {stored.zero_point}"
    elif stored:
        scaling = f"scales along axis {stored.axis}"
    return role, spec.name, spec.dtype.name, shape, scaling


def _report(graph: str | None, session: npuasync.Session, device: str | None) -> dict[str, Any]:
    inputs, outputs = (
        [asdict(spec) | {"dtype": spec.dtype.name} for spec in specs]
        for specs in (session.inputs, session.outputs)
    )
    report = {"name": graph, "inputs": inputs, "outputs": outputs, "operators": _operators(session)}
    return report | (
        {"device": session.device, **placement_report(session.placement)} if device else {}
    )
