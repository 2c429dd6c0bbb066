"""What the driver is given for a whole network."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from support import oracles, tflite_models
from support.checks import assert_like_onnx_runtime, assert_right, on_qnn
from support.onnx_operators import Draw, fake_quantized_layers


def test_a_convolutional_network_has_transposes_only_at_its_edges(shim):
    d = Draw(0)

    def conv(x, before, after):
        return d.Conv(x, d.kernel((after, before, 3, 3)), pads=[1] * 4)

    x = d.PRelu(conv(d.x((1, 3, 16, 16)), 3, 8), d.floats((8, 1, 1)))
    gate = d.Sigmoid(d.Conv(d.GlobalAveragePool(x), d.kernel((8, 8, 1, 1))))
    pooled = d.MaxPool(d.Mul(x, gate), kernel_shape=[2, 2], strides=[2, 2])
    left, right = d.Split(d.Resize(pooled, "", "", [1, 8, 16, 16]), [3, 5], axis=1, outputs=2)
    joined = d.Pad(d.Concat(right, x, left, axis=1), [0, 0, 1, 1] * 2, mode="reflect")
    model = d.model(conv(joined, 16, 4))
    with on_qnn(model) as session:
        assert_like_onnx_runtime(session, model, d.inputs)
    assert shim["nodes.Transpose"] == 2


def layer_norm(d, x):
    centered = d.Sub(x, d.ReduceMean(x, [-1]))
    deviation = d.Sqrt(d.Add(d.ReduceMean(d.Pow(centered, 2.0), [-1]), 1e-5))
    return d.Add(d.Mul(d.Div(centered, deviation), d.floats([64])), d.floats([64]))


def keras_layer_norm(d, x):
    mean = d.ReduceMean(x, [-1])
    centered = d.Sub(x, mean)
    variance = d.ReduceMean(d.Mul(centered, centered), [-1])
    factor = d.Mul(d.Reciprocal(d.Sqrt(d.Add(variance, 1e-3))), d.floats([64]))
    return d.Add(d.Mul(x, factor), d.Sub(d.floats([64]), d.Mul(mean, factor)))


def rms_norm(d, x):
    deviation = d.Sqrt(d.Add(d.ReduceMean(d.Pow(x, 2.0), [-1]), 1e-6))
    return d.Mul(d.floats([64]), d.Mul(x, d.Div(1.0, deviation)))


def gelu(d, x):
    return d.Mul(d.Mul(x, d.Add(d.Erf(d.Div(x, 2**0.5)), 1.0)), 0.5)


def tanh_gelu(d, x):
    inner = d.Mul(d.Add(x, d.Mul(d.Pow(x, 3.0), 0.044715)), (2 / np.pi) ** 0.5)
    return d.Mul(d.Mul(x, 0.5), d.Add(d.Tanh(inner), 1.0))


@pytest.mark.parametrize(
    ("spelling", "fused"),
    [
        (layer_norm, "LayerNorm"),
        (keras_layer_norm, "LayerNorm"),
        (rms_norm, "RmsNorm"),
        (gelu, "Gelu"),
        (tanh_gelu, "Gelu"),
    ],
)
def test_what_would_overflow_float16_is_fused(shim, spelling, fused):
    d = Draw(0)
    model = d.model(spelling(d, d.input(d.floats((1, 8, 64)) * 400)))
    with on_qnn(model) as session:
        assert_like_onnx_runtime(session, model, d.inputs)
    assert shim[f"nodes.{fused}"] == shim["calls.graphAddNode"] - shim["nodes.Reshape"] == 1


def test_a_quantized_network_stays_quantized(shim):
    d = Draw(2)
    model = d.model(fake_quantized_layers(d))
    with on_qnn(model) as session:
        assert_like_onnx_runtime(session, model, d.inputs, 0.05)
    assert (shim["nodes.Quantize"], shim["nodes.Dequantize"]) == (1, 1)


def test_an_attention_mask_of_the_lowest_float(emulator):
    d = Draw(0)
    mask = d.Cast(d.input(np.int64([[1, 1, 1, 0, 0]])), to=1)
    hidden = d.Mul(d.Sub(1.0, mask), np.finfo("f").min)
    model = d.model(d.Softmax(d.Add(d.x((4, 5)), hidden)))
    with on_qnn(model) as session:
        assert_like_onnx_runtime(session, model, d.inputs)


def sparse_float16_dense():
    weights = np.random.default_rng(0).normal(size=(4, 8)).astype("float16")
    weights[abs(weights) < 0.7] = 0
    b = tflite_models.Builder()
    packed = b.constant(weights[weights != 0])
    rows, columns = schema.DimensionMetadataT(), schema.DimensionMetadataT()
    rows.denseSize, columns.format = 4, schema.DimensionType.SPARSE_CSR
    columns.arraySegmentsType = columns.arrayIndicesType = schema.SparseIndexVector.Int32Vector
    columns.arraySegments, columns.arrayIndices = schema.Int32VectorT(), schema.Int32VectorT()
    columns.arraySegments.values = [0, *np.count_nonzero(weights, 1).cumsum().tolist()]
    columns.arrayIndices.values = np.nonzero(weights)[1].tolist()
    tensor = b.graph.tensors[packed]
    tensor.shape, tensor.sparsity = [4, 8], schema.SparsityParametersT()
    tensor.sparsity.traversalOrder, tensor.sparsity.dimMetadata = [0, 1], [rows, columns]
    dense, widened = b.tensor("dense", [4, 8], "float16"), b.tensor("widened", [4, 8])
    b.op("DENSIFY", [packed], [dense])
    b.op("DEQUANTIZE", [dense], [widened])
    operands = [b.input("x", [2, 8]), widened, -1]
    b.op("FULLY_CONNECTED", operands, [b.output("y", [2, 4])], "FullyConnectedOptions")
    return b.encode(), weights


def test_sparse_float16_weights(emulator):
    model, weights = sparse_float16_dense()
    x = np.random.default_rng(1).normal(size=(2, 8)).astype("f")
    with on_qnn(model) as session:
        assert_right(session, x, {"y": x @ weights.T})


def test_tflite_sizes_that_operators_compute(emulator):
    b = tflite_models.Builder()
    x, shape, total = (
        b.input("x", [None, 2, 3]),
        b.tensor("shape", [3], "int32"),
        b.tensor("", [1, 2, 3]),
    )
    b.op("SHAPE", [x], [shape], "ShapeOptions", outType=schema.TensorType.INT32)
    b.op("FILL", [shape, b.constant(np.array(2, "f"))], [total])
    b.op("MUL", [x, total], [b.output("y", [None, 2, 3])], "MulOptions")
    inputs = {"x": np.random.default_rng(0).normal(size=(5, 2, 3)).astype("f")}
    with on_qnn(b.encode()) as session:
        assert_right(session, inputs, oracles.run_tflite(b.encode(), inputs))


def test_tflite_shapes_that_the_file_leaves_out(emulator):
    b = tflite_models.dense(rows=2)
    b.graph.tensors[-1].shape, inputs = [], {"x": np.ones((2, 8), "f")}
    with on_qnn(b.encode()) as session:
        assert_right(session, inputs, oracles.run_tflite(b.encode(), inputs))
