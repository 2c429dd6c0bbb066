"""Writes small models in PyTorch's serialized NNAPI format."""

import struct

import numpy as np

INT32, FLOATS, INTS = 1, 3, 4
ADD, FULLY_CONNECTED, TILE = 0, 9, 89
IMMEDIATE, BUFFER, MEMORY = 0, 2, 3


def words(*numbers):
    return struct.pack(f"<{len(numbers)}i", *numbers)


def blob(operands, values, operations, inputs, outputs):
    """Operands are (type, dims), values (operand, source, data), operations (type, ins, outs)."""
    parts = [words(1, *map(len, (operands, values, operations, inputs, outputs)))]
    parts += [words(code, len(dims), 0, 0) for code, dims in operands]
    parts += [words(operand, source, len(data)) for operand, source, data in values]
    parts += [words(code, len(ins), len(outs)) for code, ins, outs in operations]
    parts += [words(*dims) for _, dims in operands]
    parts += [data + bytes(-len(data) % 4) for *_, data in values]
    parts += [words(*ins, *outs) for _, ins, outs in operations]
    return b"".join([*parts, words(*inputs, *outputs)])


WEIGHTS = np.random.default_rng(0).normal(size=(8, 16)).astype("f")
BIAS = np.arange(8, dtype="f")


def dense(rows=2, weights=None, bias=None):
    """relu(x @ WEIGHTS.T + BIAS). `weights` and `bias` are a source and its data."""
    return blob(
        [(FLOATS, [rows, 16]), (FLOATS, [8, 16]), (FLOATS, [8]), (INT32, []), (FLOATS, [rows, 8])],
        [
            (1, *(weights or (IMMEDIATE, WEIGHTS.tobytes()))),
            (2, *(bias or (IMMEDIATE, BIAS.tobytes()))),
            (3, IMMEDIATE, words(1)),
        ],
        [(FULLY_CONNECTED, [0, 1, 2, 3], [4])],
        [0],
        [4],
    )


def dense_case(rows=2):
    x = np.random.default_rng(rows).normal(size=(rows, 16)).astype("f")
    return x, {"output_0": np.maximum(x @ WEIGHTS.T + BIAS, 0)}


def tile_by_input():
    """The size of its output follows from the values of its second input."""
    return blob(
        [(FLOATS, [2, 3]), (INTS, [2]), (FLOATS, [0, 0])], [], [(TILE, [0, 1], [2])], [0, 1], [2]
    )
