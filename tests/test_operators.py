"""Each operator, wholly on each NPU, gives what its engine gives on the CPU."""

import collections
import functools
import re

import numpy as np
import pytest

import npuasync

from support import node_suite, onnx_operators, oracles, tflite_operators
from support.checks import assert_right, on_npu

SEEDS = range(3)
ENGINES = {onnx_operators: oracles.run_onnx, tflite_operators: oracles.run_tflite}
# What the engine has no kernel for.
MISSING = {
    "float16": "Celu",
    "uint8": "ABS BATCH_MATMUL EXP RSQRT SQUARED_DIFFERENCE",
    "int16": "DEPTH_TO_SPACE HARD_SWISH SPACE_TO_DEPTH SQUARED_DIFFERENCE",
}
LACKING = r"not compute in uint16|no Atan|\((?i:CumSum|(Floor_)?(Div|Mod))\): .* on integers"
ROWS = [
    pytest.param(table, row, storage, id=f"{name}-{storage}")
    for table in ENGINES
    for rows, storages in ((table.SMOOTH, table.STORAGES), (table.EXACT, ["float32"]))
    for name, row in rows.items()
    for storage in storages
    if name not in MISSING.get(storage, "").split()
]


@functools.cache
def case_and_answer(table, row, seed, storage):
    model, inputs = table.case(row, seed, storage)
    return model, inputs, ENGINES[table](model, inputs)


def compare(device, table, row, seed, storage):
    model, inputs, expected = case_and_answer(table, row, seed, storage)
    with on_npu(model, device, cache=False, sample=inputs) as session:
        is_exact = all(it.dtype.kind != "f" and not it.quantization for it in session.outputs)
        assert_right(
            session, inputs, expected, 0 if is_exact else 0.03 if "float" in storage else 0.06
        )


@pytest.mark.parametrize(("table", "row", "storage"), ROWS)
def test_an_operator(npu, table, row, storage):
    refusals = []
    for seed in SEEDS:
        try:
            compare(npu, table, row, seed, storage)
        except npuasync.UnsupportedError as error:
            refusals.append(str(error))
    assert [it for it in refusals if npu == "qnn" or not re.search(LACKING, it)] == []
    if len(refusals) == len(SEEDS):
        pytest.skip(f"{npu} has no such operation")


@pytest.mark.parametrize("level", [29, 30])
def test_operators_on_an_older_nnapi_device(new_sim, level):
    new_sim(f"npu:4:{level}")
    for name in ("MatMul", "HardSwish", "Elu", "attention"):
        compare("nnapi", onnx_operators, onnx_operators.SMOOTH[name], 0, "float32")


@pytest.mark.parametrize(
    ("table", "name", "storage"),
    [
        *((tflite_operators, name, "float32") for name in ("ADD", "SUB", "REDUCE_MAX")),
        *((tflite_operators, name, "int8") for name in ("ADD", "RELU6", "TRANSPOSE_CONV")),
        *((tflite_operators, f"{name}_POOL_2D", "int8") for name in ("AVERAGE", "MAX")),
        (onnx_operators, "Round", "float32"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_the_flaws_of_mindspore_lite_are_avoided(new_sim, table, name, storage):
    new_sim("npu:3:flawed", backend="nnrt")
    for seed in range(10):
        compare("nnrt", table, (table.SMOOTH | table.EXACT)[name], seed, storage)


def test_operators_that_an_nnrt_device_lacks_are_written_in_others(new_sim):
    gaps = "ABS CEIL CLIP COS ERF GELU HSWISH LAYER_NORM LEAKY_RELU NEG PAD PRELU RESIZE_BILINEAR"
    new_sim(f"npu:3:{gaps.replace(' ', '+')}", backend="nnrt")
    rows = onnx_operators.SMOOTH | onnx_operators.EXACT
    for name in [
        "Abs",
        "Ceil",
        "Clip",
        "Cos",
        "Gelu",
        "HardSwish",
        "LayerNormalization",
        "Pad",
        "PRelu",
        "Resize",
    ]:
        for seed in SEEDS:
            compare("nnrt", onnx_operators, rows[name], seed, "float32")


@pytest.mark.parametrize("first", ["LeakyRelu", "Relu", "Mish"])
@pytest.mark.parametrize("last", ["LeakyRelu", "Relu", "Identity"])
def test_activations_and_joins_between_quantized_layers(npu, first, last):
    row = functools.partial(onnx_operators.fake_quantized_layers, first=first, last=last)
    for seed in SEEDS:
        compare(npu, onnx_operators, row, seed, "float32")


def rectified_by_saturation(d):
    rounded = d.QuantizeLinear(d.Sin(d.x((4, 8))), 0.01, np.uint8(0))
    return d.Cos(d.DequantizeLinear(rounded, 0.01, np.uint8(0)))


def qdq(d, x, scale, dtype="uint8"):
    middle = np.array(np.iinfo(dtype).max // 2 + 1, dtype)
    return d.DequantizeLinear(d.QuantizeLinear(x, scale, middle), scale, middle)


def saturated_then_joined(d):
    x = qdq(d, d.x((1, 4, 4, 8)), 0.03)
    return qdq(d, d.Concat(x, qdq(d, d.Add(x, x), 0.005), axis=1), 0.03)


def strided_depthwise_point(d):
    weights = d.DequantizeLinear(np.int8([50, -70, 90]).reshape(3, 1, 1, 1), 0.01, np.int8(0))
    return qdq(d, d.Conv(qdq(d, d.x((1, 3, 8, 8)), 0.03), weights, group=3, strides=[2, 2]), 0.03)


def guarded_softmax(d):
    """As PyTorch exports attention. The mask hides the first row wholly."""
    weights = d.Softmax(
        d.Add(d.x((2, 4, 4)), d.Where(d.input(np.tri(4, k=-1) > 0), 0.0, -np.inf)), axis=-1
    )
    return d.Where(d.IsNaN(weights), 0.0, weights)


def padded_pool(op, size, pads, stride=1, shape=(1, 32, 16, 16)):
    return lambda d: getattr(d, op)(d.x(shape), kernel_shape=size, pads=pads, strides=[stride] * 2)


def channels_last(d, shape, use):
    return d.Transpose(use(d.Transpose(d.x(shape), perm=[0, 3, 1, 2])), perm=[0, 2, 3, 1])


# Each of these goes wrong if it reaches the HTP as it is written.
QUIRKS = {
    "Quantize before Dequantize": rectified_by_saturation,
    "large kernel on an input": lambda d: channels_last(
        d,
        (1, 49, 10, 1),
        lambda x: d.Conv(x, d.kernel((8, 1, 10, 4)), pads=[4, 1, 5, 1], strides=[2, 2]),
    ),
    "dilation on few channels": lambda d: d.Relu(
        d.Conv(d.x((1, 3, 14, 9)), d.kernel((6, 3, 1, 2)), dilations=[2, 2], strides=[2, 2])
    ),
    "leading pad of a maximum": padded_pool("MaxPool", [2, 2], [1, 1, 1, 1], stride=2),
    "uneven pads of a maximum": padded_pool("MaxPool", [3, 3], [1, 0, 1, 1]),
    "pads of an average": padded_pool("AveragePool", [2, 2], [0, 0, 1, 1]),
    "average over a batch": padded_pool("AveragePool", [2, 1], [0] * 4, shape=(2, 1, 15, 7)),
    "pad before a maximum": lambda d: d.MaxPool(
        d.Pad(d.input(-abs(d.floats((1, 3, 8, 8)))), [0, 0, 1, 0, 0, 0, 1, 1]), kernel_shape=[3, 3]
    ),
    "pad at the end of the last axis": lambda d: d.Pad(d.x((3, 5, 2)), [1, 0, 0, 1, 2, 1]),
    "edge pad": lambda d: d.Pad(d.x((1, 2)), [0, 1, 0, 0], mode="edge"),
    "exponential far below zero": lambda d: d.Exp(d.input(np.float32([-1000, -100, -40, 1]))),
    "softplus far from zero": lambda d: d.Softplus(d.input(np.float32([-100, -1, 1, 100]))),
    "wide logarithmic softmax": lambda d: d.LogSoftmax(d.input(np.float32([[0, -10, -100]]))),
    "large arc tangent": lambda d: d.Atan(d.input(np.float32([-6e4, 1, 6e4]))),
    "large divisor": lambda d: d.Div(d.input(np.float32([3e4, 1])), d.input(np.float32([2e4, 2]))),
    "slopes before a Quantize": lambda d: qdq(d, d.PRelu(d.x((4, 6)), d.floats((4, 1))), 0.03),
    "negative part before a Quantize": lambda d: qdq(
        d, d.Add(d.Relu(x := d.x((4, 6))), d.Mul(d.Clip(x, "", 0.0), d.floats((4, 1)))), 0.03
    ),
    "more channels": lambda d: qdq(
        d, d.Pad(qdq(d, d.x((1, 8, 8, 16)), 0.03), [0] * 7 + [16]), 0.03
    ),
    "join of two ranges": saturated_then_joined,
    "zero beside 16 bits": lambda d: qdq(
        d, d.Max(qdq(d, d.x([64]), 1e-4, "uint16"), 0.0), 1e-4, "uint16"
    ),
    "strided depthwise kernel of one": strided_depthwise_point,
    "padded average of a row": lambda d: d.AveragePool(
        d.x((1, 4, 6)), kernel_shape=[2], strides=[2], pads=[1, 1], count_include_pad=1
    ),
    "truth of a quantized value": lambda d: d.Cast(qdq(d, d.x([64]), 0.5), to=9),
    "softmax of one": lambda d: d.Softmax(d.x((3, 1))),
    "softmax at rank 5": lambda d: d.Softmax(d.x((2, 3, 5, 2, 3)), axis=1),
    "gather on the last axis": lambda d: d.Gather(d.x((33, 5, 33)), [[18, 24, 8]], axis=2),
    "RMS norm on a batch": lambda d: (
        vars(d).update(opset=23) or d.RMSNormalization(d.x((8, 33, 1, 33)), d.floats([33]))
    ),
}


@pytest.mark.parametrize("quirk", QUIRKS)
def test_a_quirk_of_the_driver(npu, quirk):
    if npu != "qnn" and quirk in ("large arc tangent", "zero beside 16 bits"):
        pytest.skip(f"{npu} has no such operation")
    compare(npu, onnx_operators, QUIRKS[quirk], 0, "float32")


@pytest.mark.parametrize(
    "quirk", ["pad before a maximum", "gather on the last axis", "pads of an average"]
)
def test_a_quirk_of_the_driver_when_quantized(npu, quirk):
    compare(npu, onnx_operators, QUIRKS[quirk], 0, "uint8")


# Our own rewrites must leave these as they are.
LOOKALIKES = {
    "clip before GELU": lambda d: d.Gelu(d.Clip(d.input(np.float32([1, 2000])), -1000.0, 1000.0)),
    "mask behind a product": lambda d: d.Softmax(
        d.Add(d.MatMul(d.x((2, 8)), d.kernel((8, 4))), [0, 0, -1e9, 0])
    ),
    "tiny vector": lambda d: d.LpNormalization(d.input(d.floats((2, 8)) * 3e-5)),
    "integer clip without a top": lambda d: d.Clip(d.input(np.int64([-3, 5])), 0, 2**63 - 1),
    "dequantized weight as an output": lambda d: [
        d.Neg(d.x([2])),
        d.DequantizeLinear(np.int8([1, 2]), 0.5),
    ],
    "softmax that may be NaN": guarded_softmax,
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike(npu, name):
    compare(npu, onnx_operators, LOOKALIKES[name], 0, "float32")


@pytest.mark.parametrize("storage", ["int8", "int16"])
def test_a_clip_at_the_top_of_a_quantized_range(npu, storage):
    if npu != "qnn" and storage == "int16":
        pytest.skip(f"{npu} has no such operation")

    def row(d):
        fields = {"padding": 1, "strideH": 1, "strideW": 1, "filterHeight": 3, "filterWidth": 3}
        d.AVERAGE_POOL_2D(
            d.input(d.floats((1, 9, 9, 8)) + 1),
            options="Pool2D",
            fusedActivationFunction=3,
            **fields,
        )

    compare(npu, tflite_operators, row, 0, storage)


@pytest.fixture(scope="module")
def node_cases():
    return list(node_suite.cases())


def test_onnx_node_suite(npu, node_cases):
    outcomes = collections.defaultdict(list)
    for case in node_cases:
        try:
            session = on_npu(case.model, npu, cache=False)
        except npuasync.UnsupportedError as error:
            outcomes["caught" if "the check of" in str(error) else "refused"].append(case.name)
            continue
        with session:
            is_right = case.is_answered_by(session.run_sync(case.inputs))
        outcomes["right" if is_right else "wrong"].append(case.name)
    print({outcome: len(names) for outcome, names in outcomes.items()})
    assert outcomes["wrong"] == outcomes["caught"] == []
    assert len(outcomes["right"]) >= {"qnn": 700, "nnapi": 710, "nnrt": 710}[npu]
