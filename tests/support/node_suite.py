"""ONNX's own test of each operator, as models that a device could compile."""

import copy
import warnings
from dataclasses import dataclass

import numpy as np
from onnx import numpy_helper

from support import oracles

TOLERANCE = 0.02


@dataclass(frozen=True)
class Case:
    name: str
    model: bytes
    inputs: dict
    expected: list

    def is_answered_by(self, outputs):
        return all(map(is_close, outputs.values(), self.expected, strict=True))


def is_close(actual, expected):
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    tolerance = TOLERANCE if expected.dtype.kind == "f" else 0
    return np.allclose(actual, expected, tolerance, tolerance)


def fits_float16(value):
    is_numeric = isinstance(value, np.ndarray | np.generic) and value.dtype.isbuiltin == 1
    return is_numeric and value.dtype.kind in "biuf" and np.all(np.abs(value.astype("d")) <= 65504)


def cases():
    """Those on plain numbers that the CPU passes, with each input but the first made a weight."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        collected = collect_testcases()
    for test in collected:
        given, expected = test.data_sets[0]
        if "_expanded" in test.name or not all(map(fits_float16, [*given, *expected])):
            continue
        model = copy.deepcopy(test.model)
        graph = model.graph
        arrays = {end.name: np.asarray(it) for end, it in zip(graph.input, given, strict=True)}
        graph.initializer.extend(
            numpy_helper.from_array(arrays.pop(end.name), end.name) for end in graph.input[1:]
        )
        del graph.input[1:]
        case = Case(test.name, model.SerializeToString(), arrays, [*map(np.asarray, expected)])
        try:
            outputs = oracles.run_onnx(case.model, case.inputs)
        except Exception:  # ONNX Runtime's errors have no common base.
            continue
        if case.is_answered_by(outputs):
            yield case
