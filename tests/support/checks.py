"""Assertions and helpers that several test files need."""

import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import npuasync

from support import oracles


def assert_same(actual, expected, tolerance=0):
    """With equal names, dtypes and shapes; by default, exactly."""
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        if tolerance:
            np.testing.assert_allclose(actual[name], array, tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(actual[name], array, err_msg=name, strict=True)


def on_npu(model, device, **options):
    """By default wholly."""
    if not isinstance(model, bytes | Path):
        model = model.SerializeToString()
    return npuasync.compile_sync(model, device=device, **{"fallback": False} | options)


def on_qnn(model, device="qnn", **options):
    return on_npu(model, device, **options)


def partly_on_qnn(model, match=None, **options):
    with pytest.warns(npuasync.FallbackWarning, match=match) as warned:
        session = on_qnn(model, fallback=True, **options)
    assert len(warned) == 1
    return session


def assert_right(session, inputs, expected, tolerance=0.01):
    outputs = session.run_sync(inputs)
    assert outputs.keys() == expected.keys()
    for spec in session.outputs:
        error = oracles.error_of(outputs[spec.name], expected[spec.name], spec.quantization)
        assert error <= tolerance, spec.name


def assert_like_onnx_runtime(session, model, inputs, tolerance=0.01):
    encoded = model if isinstance(model, bytes | Path) else model.SerializeToString()
    assert_right(session, inputs, oracles.run_onnx(encoded, inputs), tolerance)


def public_model(name):
    path = oracles.SHARED / "models" / name
    if not path.exists():
        pytest.skip(f"the public model {path} is absent")
    return path


def load_arrays(path):
    with np.load(path) as arrays:
        return dict(arrays)


def minilm_path():
    try:
        oracles.minilm_file("tokenizer.json")
        return oracles.minilm_file()
    except OSError as error:
        pytest.skip(f"all-MiniLM-L6-v2 cannot be downloaded: {error}")


def row(number, width=4):
    return np.full((1, width), number, np.int32)


def python(source, *arguments, under=(), **options):
    """Runs a script in a new interpreter, perhaps `under` another command."""
    command = [*under, sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=90, **options)


def output_of(source, *arguments, **options):
    done = python(source, *arguments, **options)
    assert (done.returncode, done.stderr) == (0, ""), done
    return done.stdout
