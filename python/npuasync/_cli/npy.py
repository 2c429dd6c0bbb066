"""The command line's `.npy` and `.npz` files."""

from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray

import npuasync


def read_inputs(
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


def save_outputs(path: Path, outputs: dict[str, NDArray[Any]]) -> None:
    """As `numpy.savez`, which would take some names for its own arguments."""
    import zipfile

    with zipfile.ZipFile(path, "w") as archive:
        for name, array in outputs.items():
            as_path = PureWindowsPath(name)
            escapes = as_path.anchor or ".." in as_path.parts or not name.isprintable()
            member = quote(name, safe="") if escapes else name
            with archive.open(f"{member}.npy", "w", force_zip64=True) as stream:
                np.lib.format.write_array(stream, array)
