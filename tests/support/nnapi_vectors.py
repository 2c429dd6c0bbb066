"""The test vectors of the Android Open Source Project, which lie beside the checkout."""

import io
import json
import zipfile

import numpy as np

from support import oracles

FOLDER = oracles.SHARED / "nnapi_vectors"


def cases():
    """Each entry of the index with its blob, its inputs and its expected outputs."""
    with zipfile.ZipFile(FOLDER / "cases.zip") as archive:
        for entry in json.loads((FOLDER / "index.json").read_text()):
            arrays = dict(np.load(io.BytesIO(archive.read(f"{entry['name']}.npz"))))
            inputs, outputs = (
                tuple(
                    arrays[key]
                    for index in range(len(arrays))
                    if (key := f"{side}{index}") in arrays
                )
                for side in ("in", "out")
            )
            yield entry, arrays["model"].tobytes(), inputs, outputs


def is_right(entry, outputs, expected):
    return all(
        (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
        and np.allclose(actual.astype("d"), wanted.astype("d"), equal_nan=True, **tolerance)
        for actual, wanted, tolerance in zip(
            outputs.values(), expected, entry["tolerance"], strict=True
        )
    )
