"""The `npuasync` command."""

import argparse
import dataclasses
import json
import sys
import time
import zipfile
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray

import npuasync
from npuasync._devices import survey

_NOT_BUILT_IN = "This version of npuasync has no backend for it, so nothing was looked for."


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        options.command(options)
    except (npuasync.NpuError, OSError, MemoryError) as error:
        print(*map(_as_text, f"npuasync: {error}".split("\n")), sep="\n", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="npuasync", description=npuasync.__doc__)
    parser.add_argument("--version", action="version", version=npuasync.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    devices = commands.add_parser("devices", help="list devices, and why the others are absent")
    devices.set_defaults(command=_devices)

    run = commands.add_parser("run", help="run a model once")
    run.set_defaults(command=_run)
    run.add_argument("model", type=Path, help="an ONNX or TFLite model, or a QNN context binary")
    run.add_argument("--device", default="auto", help="auto, cpu, qnn or a device's id")
    run.add_argument("--graph", help="a graph of a context binary, or a TFLite signature")
    run.add_argument(
        "--input",
        action="append",
        default=[],
        metavar="NAME=FILE.npy",
        help="an input; the others are generated. NAME= is optional if the model has only one",
    )
    run.add_argument("--output", type=Path, metavar="FILE.npz", help="where to save the outputs")
    for command in (devices, run):
        command.add_argument("--json", action="store_true", help="report as JSON")
    return parser


def _devices(options: argparse.Namespace) -> None:
    devices, absent = survey()
    absent |= {"nnapi": _NOT_BUILT_IN, "nnrt": _NOT_BUILT_IN}
    if options.json:
        found = [dataclasses.asdict(device) for device in devices]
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


def _run(options: argparse.Namespace) -> None:
    model = options.model
    with npuasync.compile_sync(model, device=options.device, graph=options.graph) as session:
        given = _read_inputs(options.input, session.inputs)
        inputs = _generate_inputs(session.inputs, given) | given
        started = time.perf_counter()
        outputs = session.run_sync(inputs)
        seconds = time.perf_counter() - started
    if options.output:
        _save(options.output, outputs)
    report: dict[str, Any] = {
        "device": session.device,
        "seconds": seconds,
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


def _read_inputs(
    assignments: list[str], specs: Sequence[npuasync.TensorSpec]
) -> dict[str, NDArray[Any]]:
    inputs: dict[str, NDArray[Any]] = {}
    for assignment in assignments:
        # Matched against the model's names, as names and paths may both contain "=".
        names = [spec.name for spec in specs if assignment.startswith(f"{spec.name}=")]
        if names:
            name = max(names, key=len)
            file = assignment.removeprefix(f"{name}=")
        elif len(specs) == 1 and ("=" not in assignment or Path(assignment).exists()):
            name, file = specs[0].name, assignment
        else:
            known = [spec.name for spec in specs]
            raise npuasync.InputError(f"--input {assignment!r} names none of the inputs {known}")
        if name in inputs:
            raise npuasync.InputError(f"input {name!r} is given twice")
        with Path(file).expanduser().open("rb") as stream:
            try:
                inputs[name] = np.lib.format.read_array(stream, allow_pickle=False)
            except ValueError as error:
                raise npuasync.InputError(f"{file} is not a numeric .npy file: {error}") from error
    return inputs


def _generate_inputs(
    specs: Sequence[npuasync.TensorSpec], given: dict[str, NDArray[Any]]
) -> dict[str, NDArray[Any]]:
    """Seeded noise for floats and bytes; ones, valid as indices and masks, for the rest."""
    sizes = {
        dim: size
        for spec in specs
        if spec.name in given
        for dim, size in zip(spec.shape or (), given[spec.name].shape, strict=False)
        if dim is not None
    }
    random = np.random.default_rng(0)
    inputs: dict[str, NDArray[Any]] = {}
    for spec in specs:
        # One row; 64 suits the lengths of text models and the strides of image models.
        shape = [
            dim if isinstance(dim, int) else sizes.get(dim or "", 64 if axis else 1)
            for axis, dim in enumerate(spec.shape or ())
        ]
        if spec.dtype.kind == "f":
            inputs[spec.name] = np.asarray(random.random(shape), spec.dtype)
        elif spec.quantization or spec.dtype == np.uint8:
            limits = np.iinfo(spec.dtype)
            noise = random.integers(limits.min, limits.max, shape, endpoint=True)
            inputs[spec.name] = np.asarray(noise, spec.dtype)
        else:
            inputs[spec.name] = np.ones(shape, spec.dtype)
    return inputs


def _save(path: Path, outputs: dict[str, NDArray[Any]]) -> None:
    """As `numpy.savez`, which would take some names for its own arguments."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in outputs.items():
            as_path = PureWindowsPath(name)
            escapes = as_path.anchor or ".." in as_path.parts or not name.isprintable()
            member = quote(name, safe="") if escapes else name
            with archive.open(f"{member}.npy", "w", force_zip64=True) as stream:
                np.lib.format.write_array(stream, array)


def _describe(name: str, array: NDArray[Any]) -> dict[str, Any]:
    return {"name": name, "dtype": array.dtype.name, "shape": array.shape}


def _say(line: str) -> None:
    print(_as_text(line))


def _as_text(line: str) -> str:
    """Names come from the model, and must not steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
