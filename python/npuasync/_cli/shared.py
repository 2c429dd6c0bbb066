"""What several commands make of their arguments."""

import argparse
import importlib
from dataclasses import asdict
from types import ModuleType
from typing import Any

from numpy.typing import NDArray

import npuasync
from npuasync._cli.npy import read_inputs


def extra(module: str, name: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ValueError(f"{error}; install npuasync with its extra `{name}`") from None


def compile_options(options: argparse.Namespace, **overrides: object) -> dict[str, Any]:
    vendor = npuasync.Qnn(options.soc_model, getattr(options, "share_weights", None))
    return {"device": options.device, "graph": options.graph, "options": vendor} | overrides


def placement_report(placement: npuasync.Placement) -> dict[str, Any]:
    return {"placement": [asdict(partition) for partition in placement], "check": placement.check}


def given_sample(options: argparse.Namespace) -> dict[str, NDArray[Any]] | None:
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
    if len(given) == len(session.inputs):
        return {spec.name: given[spec.name] for spec in session.inputs}
    return session._core.generate([shapes.get(spec.name) for spec in session.inputs]) | given
