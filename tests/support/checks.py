"""Assertions and helpers that several test files need."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest

from support.oracles import SHARED


def assert_same(actual, expected, tolerance=0):
    """With equal names, dtypes and shapes; by default, exactly."""
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        if tolerance:
            np.testing.assert_allclose(actual[name], array, tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(actual[name], array, err_msg=name, strict=True)


def public_model(name):
    path = SHARED / "models" / name
    if not path.exists():
        pytest.skip(f"the public model {path} is absent")
    return path


def row(number, width=4):
    return np.full((1, width), number, np.int32)


def python(source, *arguments, **options):
    """Runs a script in a new interpreter."""
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=90, **options)


def output_of(source, *arguments, **options):
    done = python(source, *arguments, **options)
    assert (done.returncode, done.stderr) == (0, ""), done
    return done.stdout
