"""Random uses of each ONNX operator that reaches a device.

A row draws a use from its `Draw`, on which every operator is a method that adds a node. Arrays
among the operands become weights.
"""

import functools

import numpy as np
import onnx

from support import onnx_models, oracles
from support.draws import Draws


class Draw(Draws):
    def __init__(self, seed, dtype="float32"):
        super().__init__(seed, dtype)
        self.nodes, self.weights, self.opset = [], {}, 21

    def __getattr__(self, op):
        def add(*operands, outputs=1, **attributes):
            names = [self.name_of(operand) for operand in operands]
            made = [f"{op}{len(self.nodes)}_{i}" for i in range(outputs)]
            self.nodes.append(onnx_models.node(op, names, made, name=made[0], **attributes))
            return made[0] if outputs == 1 else made

        return add

    def name_of(self, operand):
        if isinstance(operand, str):
            return operand
        name = f"weight{len(self.weights)}"
        self.weights[name] = self.constant(operand, "int64")
        return name

    def input(self, array):
        self.inputs[name := f"x{len(self.inputs)}"] = np.asarray(array)
        return name

    def image(self, axes=None, channels=None, least=4):
        sizes = [self.between(least, 20) for _ in range(axes or self.pick(1, 2, 2, 2))]
        return (self.pick(1, 1, 2), channels or self.pick(1, 3, 8, 33), *sizes)

    def model(self, outputs):
        inputs = [onnx_models.value(name, it.shape, it.dtype) for name, it in self.inputs.items()]
        names = [outputs] if isinstance(outputs, str) else outputs
        ends = [onnx.helper.make_empty_tensor_value_info(name) for name in names]
        model = onnx_models.model(self.nodes, inputs, ends, self.weights)
        model.opset_import[0].version, model.ir_version = self.opset, 11
        return onnx.shape_inference.infer_shapes(model)


def unary(op, positive=False, **attributes):
    def draw(d):
        x = d.floats(d.shape(least_rank=0))
        return getattr(d, op)(d.input(abs(x) + 0.25 if positive else x), **attributes)

    return draw


def binary(op, values=Draw.floats):
    def draw(d):
        left, right = d.broadcasting()
        operands = [d.input(values(d, left)), d.pick(d.input, np.asarray)(values(d, right))]
        return getattr(d, op)(*operands[:: d.pick(1, -1)])

    return draw


def reduction(op, values=Draw.floats):
    def draw(d):
        shape = d.shape()
        axes = d.random.permutation(len(shape))[: d.between(1, len(shape))]
        return getattr(d, op)(d.input(values(d, shape)), axes, keepdims=d.pick(0, 1))

    return draw


def along_axis(op, values=Draw.floats, **choices):
    def draw(d):
        shape = d.shape()
        attributes = {name: d.pick(*options) for name, options in choices.items()}
        return getattr(d, op)(d.input(values(d, shape)), axis=d.axis(shape), **attributes)

    return draw


def window(d, shape, largest):
    size = [d.between(1, min(largest, side)) for side in shape[2:]]
    return {
        "kernel_shape": size,
        "strides": [d.pick(1, 1, 2, 3) for _ in size],
        "pads": [d.between(0, side // 2) * d.pick(0, 1, 1) for side in size * 2],
    }


def conv(d):
    groups = d.pick(1, 1, 2, 8)
    shape = d.image(d.pick(1, 2, 2, 2, 2, 3), groups * d.pick(1, 1, 3, 8))
    attributes, outputs = window(d, shape, d.pick(3, 5, 11)), groups * d.pick(1, 1, 2, 16)
    size = attributes["kernel_shape"]
    if d.pick(0, 0, 1) and all(2 * k <= side for k, side in zip(size, shape[2:], strict=True)):
        attributes["dilations"] = [2] * len(size)
    operands = [d.kernel((outputs, shape[1] // groups, *size)), d.floats([outputs])]
    result = d.Conv(d.x(shape), *operands[: d.pick(1, 2)], group=groups, **attributes)
    return d.pick(d.Relu, d.LeakyRelu, str)(result)


def conv_transpose(d):
    groups = d.pick(1, 1, 2)
    shape = d.image(channels=groups * d.pick(1, 3, 8))
    attributes, outputs = window(d, shape, 4), d.pick(1, 2, 8)
    attributes["output_padding"] = [d.between(0, stride - 1) for stride in attributes["strides"]]
    attributes["dilations"] = [d.pick(1, 1, 1, 2) for _ in shape[2:]]
    weights = d.kernel((shape[1], outputs, *attributes["kernel_shape"]))
    bias = d.floats([outputs * groups])
    return d.ConvTranspose(d.x(shape), weights, bias, group=groups, **attributes)


def pool(op, *flags):
    def draw(d):
        shape = d.image(d.pick(1, 2, 2, 2, 2, 3))
        attributes = window(d, shape, d.pick(3, 7)) | {flag: d.pick(0, 1) for flag in flags}
        attributes["strides"] = list(
            map(min, attributes["strides"], attributes["kernel_shape"], strict=True)
        )
        return getattr(d, op)(d.x(shape), **attributes)

    return draw


def pad_then_pool(d):
    x = d.Pad(d.x(d.image(2)), [0, 0, 1, d.pick(0, 1), 0, 0, 1, 1])
    return d.pick(d.AveragePool, d.MaxPool)(x, kernel_shape=[3, 3], strides=[d.pick(1, 2)] * 2)


def matmul(d):
    rows, inner, columns = (d.pick(1, 3, 32, 70) for _ in range(3))
    batch = d.shape(0, 2)
    right = d.floats((*d.pick((), batch), inner, columns)) / inner**0.5
    return d.MatMul(d.x((*batch, rows, inner)), d.pick(d.input, np.asarray)(right))


def gemm(d):
    rows, inner, columns, flips = d.pick(1, 5), d.pick(4, 65), d.pick(1, 10), d.pick(0, 1)
    weights = d.kernel((columns, inner))
    bias, alpha = d.floats(d.pick([columns], [rows, 1])), d.pick(1.0, 1.0, 0.5)
    return d.Gemm(
        d.x((rows, inner)), weights if flips else weights.T, bias, transB=flips, alpha=alpha
    )


def layer_norm(d):
    shape = (*d.shape(1, 3), d.pick(8, 33, 384))
    first = d.pick(-1, -1, -2)
    scale, bias = d.floats(shape[first:]), d.floats(shape[first:])
    return d.LayerNormalization(d.x(shape), scale, bias, axis=first)


def rms_norm(d):
    shape, d.opset = (*d.shape(1, 3), d.pick(8, 33)), 23
    return d.RMSNormalization(d.x(shape), d.floats(shape[-1:]))


def channel_norm(op, operands, **attributes):
    def draw(d):
        shape = d.image(channels=d.pick(2, 8))
        weights = [abs(d.floats(shape[1:2])) + 0.5 for _ in range(operands)]
        return getattr(d, op)(d.x(shape), *weights, **attributes)

    return draw


def resize(d):
    shape = d.image(2, least=2)
    sizes = [*shape[:2], *(d.pick(2 * side, 4 * side, d.between(2, 30)) for side in shape[2:])]
    modes = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    attributes = {"mode": d.pick("nearest", "linear", "linear", "cubic")}
    attributes["coordinate_transformation_mode"] = d.pick(*modes)
    attributes["nearest_mode"] = d.pick("floor", "round_prefer_floor", "round_prefer_ceil")
    return d.Resize(d.x(shape), "", "", sizes, **attributes)


def pad(d, values=Draw.floats):
    shape, mode = d.shape(most_rank=4), d.pick("constant", "constant", "edge", "reflect", "wrap")
    amounts = [d.between(0, min(size - 1, 3)) for size in shape * 2]
    if d.pick(0, 1):
        shape, amounts = d.image(2), [d.between(0, 3) * (axis > 1) for axis in [0, 1, 2, 3] * 2]
    return d.Pad(d.input(values(d, shape)), amounts, d.pick("", values(d, ())), mode=mode)


def strided_slice(d, values=Draw.floats):
    shape = d.shape()
    starts, steps = [d.between(0, size - 1) for size in shape], [d.pick(1, 2, -1) for _ in shape]
    ends = [99 * step for step in steps]
    return d.Slice(d.input(values(d, shape)), starts, ends, list(range(len(shape))), steps)


def transpose(d, values=Draw.floats):
    shape = d.shape(2, 6)
    return d.Transpose(d.input(values(d, shape)), perm=d.random.permutation(len(shape)).tolist())


def concat(d, values=Draw.floats):
    shape = d.shape()
    parts = [
        d.input(values(d, shape)),
        *(d.pick(d.input, np.asarray)(values(d, shape)) for _ in "ab"),
    ]
    return d.Concat(*parts, axis=d.axis(shape))


def split(d):
    shape = d.shape()
    axis = d.axis(shape)
    return d.Split(
        d.Concat(d.x(shape), d.x(shape), axis=axis), [1, 2 * shape[axis] - 1], axis=axis, outputs=2
    )


def gather(d, values=Draw.floats):
    shape = d.shape(most_rank=3)
    axis = d.axis(shape)
    indices = d.random.integers(-shape[axis], shape[axis], d.shape(0, 2), d.pick("int32", "int64"))
    as_data, as_indices = d.pick((d.input, d.input), (d.input, np.asarray), (np.asarray, d.input))
    return d.Gather(as_data(values(d, shape)), as_indices(indices), axis=axis)


def gather_elements(d):
    shape = d.shape(most_rank=4)
    axis = d.axis(shape)
    indices = d.random.integers(-shape[axis], shape[axis], shape)
    return d.GatherElements(d.x(shape), d.pick(d.input, np.asarray)(indices), axis=axis)


def gather_nd(d):
    shape = d.shape(2, 4)
    depth = d.between(1, len(shape))
    indices = d.random.integers(0, shape[:depth], (*d.shape(1, 2), depth))
    return d.GatherND(d.x(shape), d.pick(d.input, np.asarray)(indices))


def where(d, values=Draw.floats):
    left, right = d.broadcasting()
    others = [d.input(values(d, left)), d.pick(d.input, np.asarray)(values(d, right))]
    return d.Where(d.input(d.truths(d.pick(left, right))), *others)


def expand(d, values=Draw.floats):
    left, right = d.broadcasting()
    return d.Expand(d.input(values(d, right)), list(np.broadcast_shapes(left, right)))


def cumsum(d, values=Draw.floats):
    shape = d.shape(most_rank=4)
    flags = {"exclusive": d.pick(0, 1), "reverse": d.pick(0, 1)}
    return d.CumSum(d.input(values(d, shape)), d.axis(shape), **flags)


def cast(d):
    shape = d.shape(least_rank=0)
    source = d.pick(d.coarse, d.truths, d.integers)(shape)
    source = source % 999 if source.dtype.kind == "i" else source
    integers = ("int32", "int64") * (source.dtype.kind != "f")
    dtype = np.dtype(d.pick("float32", "float16", "bool", *integers))
    return d.Cast(d.input(source), to=onnx.helper.np_dtype_to_tensor_dtype(dtype))


def attention(d):
    heads, length, width = d.pick(1, 4), d.pick(1, 7, 32), d.pick(8, 20)
    x = d.x((1, length, heads * width))

    def head(order):
        projected = d.MatMul(x, d.kernel((heads * width,) * 2))
        return d.Transpose(d.Reshape(projected, [1, length, heads, width]), perm=order)

    scores = d.Div(d.MatMul(head([0, 2, 1, 3]), head([0, 2, 3, 1])), width**0.5)
    mixed = d.MatMul(d.Softmax(scores), head([0, 2, 1, 3]))
    return d.Reshape(d.Transpose(mixed, perm=[0, 2, 1, 3]), [1, length, -1])


def fake_quantized_layers(d, first="LeakyRelu", last="Relu"):
    """As a training framework exports them: nothing is quantized before an activation or a join."""

    def stored(x, scale):
        zero_point = np.int8(d.pick(0, 0, -100))
        return d.DequantizeLinear(d.QuantizeLinear(x, scale, zero_point), scale, zero_point)

    def layer(x):
        groups, size = d.pick(1, 1, 2, 8), d.pick(1, 3)
        weights = d.random.integers(-99, 99, (8, 8 // groups, size, size), "int8")
        weights = d.DequantizeLinear(weights, 0.03 / weights[0].size ** 0.5, np.int8(0))
        return d.Conv(x, weights, group=groups, pads=[size // 2] * 4)

    def activated(op, x):
        return getattr(d, op)(x, **{"alpha": d.pick(0.01, 0.1, 0.3)} if op == "LeakyRelu" else {})

    x = stored(activated(first, layer(stored(d.x(d.image(2, 8)), 0.03))), 0.02)
    return stored(activated(last, d.Concat(layer(x), layer(x), axis=1)), 0.03)


UNARY = "Abs Atan Celu Cos Cosh Elu Erf Exp Gelu HardSigmoid HardSwish LeakyRelu Mish Neg Relu"
UNARY += " Selu Sigmoid Sin Sinh Softplus Softsign Tanh"
COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
MOVES = {"Concat": concat, "Expand": expand, "Gather": gather, "Slice": strided_slice}
MOVES |= {"Transpose": transpose, "Where": where}

# Rows that suit every way to store a float.
SMOOTH = {
    **{op: unary(op) for op in UNARY.split()},
    **{op: unary(op, positive=True) for op in ("Log", "Reciprocal", "Sqrt")},
    **{op: binary(op) for op in ("Add", "Sub", "Mul", "Min", "Max", "Sum", "Mean")},
    **{op: binary(op, lambda d, shape: abs(d.floats(shape)) + 0.5) for op in ("Div", "Pow")},
    **{f"Reduce{op}": reduction(f"Reduce{op}") for op in ("Sum", "Mean", "Min", "Max", "L1", "L2")},
    **{op: along_axis(op) for op in ("Softmax", "LogSoftmax", "Flatten", "LpNormalization")},
    **MOVES,
    "ReduceLogSumExp": reduction("ReduceLogSumExp"),
    "Clip": lambda d: d.Clip(d.x(d.shape()), d.pick("", -0.5, 0.0), d.pick("", 0.75)),
    "PRelu": lambda d: d.PRelu(d.x(shape := d.image(2)), d.floats(d.pick([1], [shape[1], 1, 1]))),
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "MaxPool": pool("MaxPool", "ceil_mode"),
    "AveragePool": pool("AveragePool", "ceil_mode", "count_include_pad"),
    "LpPool": pool("LpPool"),
    "Pad, then a pool": pad_then_pool,
    "GlobalAveragePool": lambda d: d.GlobalAveragePool(d.x(d.image())),
    "GlobalMaxPool": lambda d: d.GlobalMaxPool(d.x(d.image())),
    "MatMul": matmul,
    "Gemm": gemm,
    "Einsum": lambda d: d.Einsum(d.x((2, 3, 8)), d.x((2, 5, 8)), equation="bik,bjk->bji"),
    "LayerNormalization": layer_norm,
    "RMSNormalization": rms_norm,
    "BatchNormalization": channel_norm("BatchNormalization", 4),
    "InstanceNormalization": channel_norm("InstanceNormalization", 2),
    "GroupNormalization": channel_norm("GroupNormalization", 2, num_groups=2),
    "LRN": lambda d: d.LRN(d.x(d.image(2, d.pick(5, 33))), size=d.pick(3, 5), alpha=0.5),
    "Resize": resize,
    "Pad": pad,
    "Split": split,
    "Tile": lambda d: d.Tile(d.x(shape := d.shape()), [d.pick(1, 2) for _ in shape]),
    "GatherElements": gather_elements,
    "GatherND": gather_nd,
    "CumSum": cumsum,
    "Trilu": lambda d: d.Trilu(d.x(d.shape(2, 4)), d.pick(-1, 0, 1), upper=d.pick(0, 1)),
    "DepthToSpace": lambda d: d.DepthToSpace(
        d.x(d.image(2, 12)), blocksize=2, mode=d.pick("DCR", "CRD")
    ),
    "SpaceToDepth": lambda d: d.SpaceToDepth(
        d.x((1, d.pick(1, 3, 8), 12, 6)), blocksize=d.pick(2, 3)
    ),
    "attention": attention,
}

# Rows whose results jump, on values that float16 holds exactly.
EXACT = {
    **{
        op: lambda d, op=op: getattr(d, op)(d.input(d.coarse(d.shape())))
        for op in ("Ceil", "Floor", "Round", "Sign")
    },
    **{op: binary(op, Draw.coarse) for op in COMPARISONS},
    **{op: binary(op, Draw.truths) for op in ("And", "Or", "Xor")},
    **{op: along_axis(op, Draw.coarse, select_last_index=(0, 1)) for op in ("ArgMax", "ArgMin")},
    **{
        f"{op} of integers": binary(op, Draw.integers)
        for op in ("Add", "Sub", "Mul", "Min", "Max", *COMPARISONS)
    },
    **{
        f"{op} of integers": binary(op, lambda d, shape: d.integers(shape) | 1)
        for op in ("Div", "Mod")
    },
    **{
        f"{op} of integers": reduction(op, Draw.integers)
        for op in ("ReduceSum", "ReduceMin", "ReduceMax")
    },
    **{
        f"{op} of integers": functools.partial(row, values=Draw.integers)
        for op, row in (MOVES | {"CumSum": cumsum, "Pad": pad}).items()
    },
    **{
        f"{op} of truths": functools.partial(row, values=Draw.truths)
        for op, row in MOVES.items()
        if op != "Where"
    },
    **{
        f"{op} of integers": lambda d, op=op: getattr(d, op)(d.input(d.integers(d.shape())))
        for op in ("Abs", "Neg", "Sign")
    },
    "ArgMax of integers": along_axis("ArgMax", Draw.integers),
    "Not": lambda d: d.Not(d.input(d.truths(d.shape()))),
    "Cast": cast,
    "Hardmax": along_axis("Hardmax", Draw.coarse),
    "OneHot": lambda d: d.OneHot(d.input(d.random.integers(-5, 5, d.shape(1, 3))), 5, [0.5, 2.0]),
}


STORAGES = {
    "float32": None,
    "float16": None,
    "uint8": ("QUInt8", "QUInt8"),
    "int8": ("QInt8", "QInt8", True),
    "uint16": ("QUInt16", "QInt8", True),
}


def case(row, seed, storage="float32"):
    """A model and its inputs."""
    d = Draw(seed, "float16" if storage == "float16" else "float32")
    model = d.model(row(d))
    if STORAGES[storage]:
        return oracles.quantize(model, [d.inputs], *STORAGES[storage]), d.inputs
    return model.SerializeToString(), d.inputs
