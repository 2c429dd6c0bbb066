"""Models for the tests of batching, and a way to make requests meet."""

import contextlib

import numpy as np

from support.onnx_models import encoded, node, value
from support.waiting import until_sync

TABLE = np.random.default_rng(0).normal(size=(50, 16)).astype("f")
PAD = {"ids": 0, "mask": 0}


def single(op, shape, *constants, output_shape=None, **attributes):
    weights = {f"c{index}": constant for index, constant in enumerate(constants)}
    nodes = [node(op, ["x", *weights], ["y"], **attributes)]
    return encoded(nodes, [value("x", shape)], [value("y", output_shape)], weights)


def counter(rows="rows", width=4):
    """y = x + 1, which every device computes exactly."""
    ends = [value(name, [rows, width], "int32") for name in "xy"]
    return encoded([node("Add", ["x", "one"], ["y"])], ends[:1], ends[1:], {"one": np.int32(1)})


def encoder(masked=True):
    """Gives a vector for each token, and their sum."""
    nodes = [
        node("Gather", ["table", "ids"], ["words"]),
        node("MatMul", ["words", "mix"], ["tokens"]),
        node("Cast", ["mask"], ["weights"], to=1),
        node("Unsqueeze", ["weights", "last"], ["column"]),
        node("Mul", ["tokens", "column"], ["kept"]),
        node("ReduceSum", ["kept" if masked else "tokens", "one"], ["sum"], keepdims=0),
    ]
    inputs = [value(name, ["batch", "length"], "int32") for name in PAD]
    outputs = [value("tokens", ["batch", "length", 16]), value("sum", ["batch", 16])]
    weights = {"table": TABLE, "mix": TABLE[:16] / 4, "last": [-1], "one": [1]}
    return encoded(nodes, inputs, outputs, weights)


def sentence(length, rows=1, seed=0):
    ids = np.random.default_rng([length, seed]).integers(1, len(TABLE), (rows, length), "int32")
    return {"ids": ids, "mask": np.ones_like(ids)}


def lstm(names=("time", "lanes")):
    """Its input and state have their rows on axis 1, and its output on axis 2."""
    random = np.random.default_rng(0)
    weights = {"w": random.normal(size=(1, 24, 3)), "r": random.normal(size=(1, 24, 6))}
    nodes = [node("LSTM", ["x", "w", "r", "", "", "h", "c"], ["y", "hn", "cn"], hidden_size=6)]
    inputs = [value("x", [*names, 3]), *(value(name, [1, names[1], 6]) for name in "hc")]
    outputs = [value(name, None) for name in ("y", "hn", "cn")]
    return encoded(nodes, inputs, outputs, {k: v.astype("f") for k, v in weights.items()})


@contextlib.contextmanager
def device_busy(driver, session, inputs):
    """What is submitted meanwhile waits in the queue."""
    with driver.holding():
        first = session.submit(inputs)
        until_sync(lambda: driver[f"inside.{driver.run}"] == 1)
        yield
    first.result()
