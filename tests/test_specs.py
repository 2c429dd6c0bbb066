"""Quantizing by a spec, against ONNX Runtime's QuantizeLinear and DequantizeLinear."""

import numpy as np
import pytest

from npuasync import InputError, Quantization, TensorSpec

from support import oracles
from support.checks import assert_same
from support.onnx_models import encoded, node, value


@pytest.mark.parametrize(
    ("dtype", "quantization"),
    [
        ("uint8", Quantization(0.25, 128)),
        ("int8", Quantization(0.0123, -5)),
        ("int8", Quantization((0.5, 0.25, 0.1), (0, 3, -3), axis=1)),
    ],
)
def test_quantize_and_dequantize_match_onnx(dtype, quantization):
    real = np.linspace(-40, 40, 2 * 3 * 641, dtype="f").reshape(2, 3, -1)
    real[0, :, :4] = [0.125, 0.375, -0.125, 0.25]
    weights = {"s": np.float32(quantization.scale), "z": np.array(quantization.zero_point, dtype)}
    nodes = [
        node("QuantizeLinear", ["x", "s", "z"], ["q"]),
        node("DequantizeLinear", ["q", "s", "z"], ["y"]),
    ]
    outputs = [value("q", None, dtype), value("y", None)]
    expected = oracles.run_onnx(encoded(nodes, [value("x", None)], outputs, weights), {"x": real})
    spec = TensorSpec("q", np.dtype(dtype), real.shape, quantization)
    assert_same({"q": spec.quantize(real), "y": spec.dequantize(expected["q"])}, expected)


def test_extremes_saturate_and_nan_is_refused():
    spec = TensorSpec("x", np.dtype("int32"), None, Quantization(1e-3, 0))
    assert spec.quantize([np.inf, -1e38]).tolist() == [2**31 - 1, -(2**31)]
    with pytest.raises(InputError, match="NaN"):
        spec.quantize(np.nan)


def test_a_tensor_without_quantization_keeps_its_values():
    spec = TensorSpec("x", np.dtype("float32"), (1,))
    assert_same({"x": spec.dequantize(spec.quantize([1.5]))}, {"x": np.float32([1.5])})
    assert TensorSpec("x", np.dtype("uint8"), (2,)).quantize([1.6, 300]).tolist() == [2, 255]
