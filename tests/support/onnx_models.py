"""Small ONNX models, built in memory."""

import itertools

import numpy as np
from onnx import TensorProto, helper, numpy_helper

node = helper.make_node


def value(name, shape, dtype="float32"):
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element_type, shape)


def model(nodes, inputs, outputs, weights=None):
    tensors = [numpy_helper.from_array(np.asarray(v), k) for k, v in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, tensors)
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("ai.onnx.ml", 3)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def encoded(*arguments):
    return model(*arguments).SerializeToString()


def mlp(widths=(64, 64, 10), rows="rows", seed=0):
    random = np.random.default_rng(seed)
    nodes, weights, last = [], {}, "x"
    for i, (before, after) in enumerate(itertools.pairwise(widths)):
        weights[f"w{i}"] = random.normal(0, before**-0.5, (before, after)).astype("f")
        weights[f"b{i}"] = random.normal(0, 0.1, after).astype("f")
        made = "y" if i == len(widths) - 2 else f"h{i}"
        nodes.append(node("Gemm", [last, f"w{i}", f"b{i}"], [made]))
        if made != "y":
            nodes.append(node("Relu", [made], [last := f"r{i}"]))
    return model(nodes, [value("x", [rows, widths[0]])], [value("y", [rows, widths[-1]])], weights)


MLP = mlp(rows=1).SerializeToString()
ROW = {"x": np.linspace(-1, 1, 64, dtype="f")[None]}


def identity(dtype="float32", shape=None):
    ends = [value(name, shape, dtype) for name in "xy"]
    return encoded([node("Identity", ["x"], ["y"])], ends[:1], ends[1:])


def add_one(width=4, dtype="int32"):
    """By default on integers, which the HTP adds exactly."""
    weights = {"one": np.ones((1, width), dtype)}
    ends = [value(name, [1, width], dtype) for name in "xy"]
    return model([node("Add", ["x", "one"], ["y"])], ends[:1], ends[1:], weights)


def two_parts(name=None):
    """No NPU has `Det`."""
    nodes = [node("MatMul", ["x", "w"], ["a"]), node("Det", ["a"], ["y"], name=name)]
    weights = {"w": np.float32(np.tri(16) + np.eye(16))}
    return model(nodes, [value("x", [1, 16, 16])], [value("y", [1])], weights)


def repeated_matmul(size=256):
    """Takes as long as its input `turns` says."""
    body = helper.make_graph(
        [node("MatMul", ["a", "eye"], ["b"]), node("Identity", ["go"], ["go_on"])],
        "body",
        [value("i", [], "int64"), value("go", [], "bool"), value("a", [size, size])],
        [value("go_on", [], "bool"), value("b", [size, size])],
    )
    loop = node("Loop", ["turns", "", "eye"], ["y"], body=body)
    weights = {"eye": np.eye(size, dtype="f")}
    return encoded([loop], [value("turns", [], "int64")], [value("y", [size, size])], weights)


def quantized_conv(dtype="uint8"):
    """QDQ, with scale 1/64 and zero point 100 at the input, and 1/16 and 120 at the output."""
    random = np.random.default_rng(1)
    weights = {"wq": random.integers(0, 256, (4, 2, 3, 3), np.uint8), "wz": np.uint8(128)}
    weights |= {"xs": np.float32(1 / 64), "ws": np.float32(1 / 256), "ys": np.float32(1 / 16)}
    weights |= {"xz": np.array(100, dtype), "yz": np.array(120, dtype)}
    nodes = [
        node("QuantizeLinear", ["x", "xs", "xz"], ["xq"]),
        node("DequantizeLinear", ["xq", "xs", "xz"], ["xd"]),
        node("DequantizeLinear", ["wq", "ws", "wz"], ["w"]),
        node("Conv", ["xd", "w"], ["c"], pads=[1] * 4),
        node("QuantizeLinear", ["c", "ys", "yz"], ["yq"]),
        node("DequantizeLinear", ["yq", "ys", "yz"], ["y"]),
    ]
    return model(nodes, [value("x", [1, 2, 32, 32])], [value("y", [1, 4, 32, 32])], weights)


def resnet50():
    """The architecture of He et al. with batch norms folded in, and random weights."""
    random = np.random.default_rng(0)
    nodes, weights = [], {}

    def add(op, inputs, **attributes):
        nodes.append(node(op, inputs, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def conv(x, before, after, size, stride=1):
        w, b = f"w{len(nodes)}", f"b{len(nodes)}"
        spread = (before * size * size) ** -0.5
        weights[w] = random.normal(0, spread, (after, before, size, size)).astype("f")
        weights[b] = random.normal(0, 0.1, after).astype("f")
        return add("Conv", [x, w, b], strides=[stride] * 2, pads=[size // 2] * 4)

    x = add("Relu", [conv("x", 3, 64, 7, 2)])
    x, channels = add("MaxPool", [x], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            y = add("Relu", [conv(x, channels, width, 1)])
            y = conv(add("Relu", [conv(y, width, width, 3, stride)]), width, 4 * width, 1)
            shortcut = x if block else conv(x, channels, 4 * width, 1, stride)
            x, channels = add("Relu", [add("Add", [y, shortcut])]), 4 * width
    weights["head"] = random.normal(0, 0.02, (2048, 1000)).astype("f")
    nodes.append(node("MatMul", [add("Flatten", [add("GlobalAveragePool", [x])]), "head"], ["y"]))
    return model(nodes, [value("x", [1, 3, 224, 224])], [value("y", [1, 1000])], weights)


def with_output_of_kind(kind):
    x = [value("x", [1, 2])]
    if kind == "sequence":
        y = helper.make_tensor_sequence_value_info("y", TensorProto.FLOAT, None)
        return encoded([node("SequenceConstruct", ["x"], ["y"])], x, [y])
    if kind == "zipmap":
        zipmap = node("ZipMap", ["x"], ["y"], domain="ai.onnx.ml", classlabels_int64s=[0, 1])
        return encoded([zipmap], x, [helper.make_empty_tensor_value_info("y")])
    to = {"string": TensorProto.STRING, "bfloat16": TensorProto.BFLOAT16}[kind]
    y = helper.make_tensor_value_info("y", to, [1, 2])
    return encoded([node("Cast", ["x"], ["y"], to=to)], x, [y])
