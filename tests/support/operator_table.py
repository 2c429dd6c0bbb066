"""Writes docs/operators.md, by compiling each operator for each backend."""

import os
from pathlib import Path

import onnx

import npuasync

from support import onnx_operators, tflite_operators
from support.checks import on_npu
from support.drivers import SIMULATORS

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
BACKENDS = ("qnn", "nnapi", "nnrt")
HEAD = """# Operators

`make operators` writes this page. It compiles a small model of each operator for Qualcomm's
emulator and the two simulators, and checks it against the CPU. A cell names the types in which the
whole model was on the device; `yes` is for operators that were tried on one type.

A real NNAPI or NNRt device may take fewer, and some attributes and ranks keep a node on the CPU.
What only computes shapes or constants is folded away. `npuasync inspect MODEL --device D` answers
for your model.
"""


def runs(backend, model, inputs):
    try:
        on_npu(model, backend, cache=False, sample=inputs).close()
    except npuasync.UnsupportedError:
        return False
    return True


def section(title, table, is_operator):
    yield f"\n## {title}\n\n| Operator | QNN | NNAPI | NNRt |\n|---|---|---|---|"
    for name in sorted(filter(is_operator, table.SMOOTH | table.EXACT)):
        storages = {"yes": "float32"}
        if name in table.SMOOTH:
            storages = {"float": "float32", "8 bits": "int8"}
        row = (table.EXACT | table.SMOOTH)[name]
        cases = {label: table.case(row, 0, storage) for label, storage in storages.items()}
        cells = (", ".join(it for it in cases if runs(backend, *cases[it])) for backend in BACKENDS)
        yield f"| {name} | " + " | ".join(cell or "CPU" for cell in cells) + " |"


def page():
    lines = [
        *section("ONNX", onnx_operators, onnx.defs.has),
        *section("TFLite", tflite_operators, lambda it: it.isupper() and " " not in it),
    ]
    return HEAD + "\n".join(lines) + "\n"


if __name__ == "__main__":
    for backend, library in SIMULATORS.items():
        os.environ[f"NPUASYNC_{backend.upper()}_LIBRARY"] = str(library)
    PAGE.write_text(page())
