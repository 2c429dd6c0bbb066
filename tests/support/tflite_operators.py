"""Random uses of each TFLite operator that reaches a device, in the manner of `onnx_operators`."""

import functools

import numpy as np

from support import oracles
from support.draws import Draws
from support.tflite_models import Builder, schema

# The dtype, and whether weights have a scale for each channel.
STORAGES = {"float32": None, "int8": True, "uint8": False, "int16": True}
WEIGHTED = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 0, "TRANSPOSE_CONV": 0}
# LiteRT wants the input's scale at their output.
MOVING = (
    "AVERAGE_POOL_2D CONCATENATION DEPTH_TO_SPACE GATHER MAXIMUM MAX_POOL_2D MINIMUM MIRROR_PAD"
)
MOVING += " PACK PAD REDUCE_MAX RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SLICE"
MOVING += " SPACE_TO_DEPTH STRIDED_SLICE TILE TRANSPOSE"


class Input(str):
    pass


class Draw(Draws):
    """A model of one operator."""

    def __init__(self, seed):
        super().__init__(seed, "float32")

    def input(self, array):
        self.inputs[name := Input(f"x{len(self.inputs)}")] = np.asarray(array)
        return name

    def image(self, channels=None):
        sides = (self.between(6, 20) for _ in "hw")
        return (self.pick(1, 1, 2), *sides, channels or self.pick(1, 3, 8, 33))

    def __getattr__(self, op):
        def use(*operands, options=None, dtype=None, **fields):
            self.op, self.operands, self.result_dtype = op, operands, dtype
            self.options = {"options": options and f"{options}Options", **fields}

        return use

    def model(self, storage, result=None):
        """`result` is the output in float32, which gives its shape and range."""
        b, indices, scales, inputs = Builder(), [], [], {}
        arrays = [
            self.inputs[it] if isinstance(it, Input) else self.constant(it, "int32")
            for it in self.operands
        ]
        floats = [array for array in [*arrays, result] if array is not None and array.dtype == "f"]
        shared = np.concatenate([array.ravel() for array in floats or [np.ones(1)]])
        for slot, (operand, array) in enumerate(zip(self.operands, arrays, strict=True)):
            stored = None
            if storage != "float32" and array.dtype == "f":
                stored = self.storage_of(slot, array, storage, scales, shared)
                scales.append(stored[1])
                array = quantized(array, *stored)
            if isinstance(operand, Input):
                inputs[operand] = array
                indices.append(b.input(operand, array.shape, array.dtype.name))
            else:
                indices.append(b.constant(array))
            mark(b.graph.tensors[-1], stored)
        dtype = self.result_dtype or next(iter(inputs.values())).dtype.name
        output = b.output("y", [] if result is None else result.shape, dtype)
        if storage != "float32":
            mark(b.graph.tensors[output], self.storage_of(None, result, storage, scales, shared))
        b.op(self.op, indices, [output], **self.options)
        return b.encode(), inputs

    def storage_of(self, slot, array, dtype, scales, shared):
        """The dtype, the scales, the zero point and the axis of the scales."""
        levels = np.iinfo(dtype)
        is_weighted = self.op in WEIGHTED and slot is not None
        if is_weighted and len(scales) == 2:
            return "int64" if dtype == "int16" else "int32", scales[0] * scales[1], 0, 0
        if is_weighted and slot == 1 and STORAGES[dtype]:
            axis = WEIGHTED[self.op]
            rows = np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)
            return "int8", abs(rows).max(1) / 127, 0, axis
        if (self.op, slot, dtype) == ("PRELU", 1, "int16"):
            return self.storage_of(slot, array, "int8", scales, shared)
        if slot is None and self.op in ("LOGISTIC", "SOFTMAX", "TANH"):
            array = np.array([-(self.op == "TANH"), 1])
            if dtype == "int16":
                return dtype, np.array([2.0**-15]), 0, 0
            return dtype, np.ptp(array, keepdims=True) / 256, levels.min - 128 * array[0], 0
        array = shared if self.op in MOVING.split() else array
        least, most = min(array.min(), 0), max(array.max(), 0.1)
        if dtype == "int16":
            return dtype, np.array([max(most, -least) / levels.max]), 0, 0
        scale = (most - least) / 255
        return dtype, np.array([scale]), round(levels.min - least / scale), 0


def quantized(array, dtype, scales, zero_point, axis):
    steps = array / np.reshape(scales, [-1] + [1] * (array.ndim - axis - 1)) + zero_point
    return (
        np.clip(steps.round(), np.iinfo(dtype).min, np.iinfo(dtype).max)
        .astype(dtype)
        .reshape(array.shape)
    )


def mark(tensor, stored):
    if stored:
        tensor.quantization = marks = schema.QuantizationParametersT()
        _, scales, zero_point, marks.quantizedDimension = stored
        marks.scale, marks.zeroPoint = list(scales), [int(zero_point)] * len(scales)


def case(row, seed, storage="float32"):
    """A model and its inputs."""
    row(d := Draw(seed))
    return d.model(storage, oracles.run_tflite(*d.model("float32"))["y"])


def unary(op, positive=False, **options):
    def draw(d):
        x = d.floats(d.shape(most_rank=4))
        getattr(d, op)(d.input(abs(x) + 0.25 if positive else x), **options)

    return draw


def binary(op, options=None, values=Draw.floats, **fields):
    def draw(d):
        left, right = d.broadcasting()
        activation = {"fusedActivationFunction": d.pick(0, 1, 2, 3)} if options else {}
        operands = d.input(values(d, left)), d.pick(d.input, np.asarray)(values(d, right))
        getattr(d, op)(*operands, options=options, **activation, **fields)

    return draw


def reduction(op):
    def draw(d):
        shape = d.shape(most_rank=4)
        axes = d.random.permutation(len(shape))[: d.between(1, len(shape))].tolist()
        getattr(d, op)(d.x(shape), axes, options="Reducer", keepDims=d.pick(False, True))

    return draw


def sliding(d):
    strides = {"strideH": d.pick(1, 2), "strideW": d.pick(1, 2)}
    return {"padding": d.pick(0, 1), "fusedActivationFunction": d.pick(0, 1, 2, 3), **strides}


def conv(d, is_depthwise=False):
    shape, size, dilation = d.image(), (d.pick(1, 3), d.pick(1, 2, 3)), d.pick(1, 1, 2)
    fields = sliding(d) | {"dilationHFactor": dilation, "dilationWFactor": dilation}
    count = shape[3] * d.pick(1, 1, 2)
    if is_depthwise:
        operands = d.x(shape), d.floats((1, *size, count)) / 3, d.floats([count])
        d.DEPTHWISE_CONV_2D(
            *operands, options="DepthwiseConv2D", depthMultiplier=count // shape[3], **fields
        )
    else:
        d.CONV_2D(
            d.x(shape),
            d.kernel((count, *size, shape[3])),
            d.floats([count]),
            options="Conv2D",
            **fields,
        )


def transpose_conv(d):
    shape, size, stride, is_valid = d.image(), d.pick(2, 3, 4), d.pick(1, 2), d.pick(0, 1)
    sides = [side * stride + is_valid * (size - stride) for side in shape[1:3]]
    operands = [shape[0], *sides, 8], d.kernel((8, size, size, shape[3])), d.x(shape)
    d.TRANSPOSE_CONV(
        *operands, options="TransposeConv", padding=is_valid, strideH=stride, strideW=stride
    )


def pool(op):
    def draw(d):
        size = {"filterHeight": d.pick(2, 3, 5), "filterWidth": d.pick(2, 3, 5)}
        getattr(d, op)(d.x(d.image()), options="Pool2D", **sliding(d), **size)

    return draw


def fully_connected(d):
    shape, units = (*d.shape(1, 2), d.pick(4, 65)), d.pick(1, 10)
    operands = d.x(shape), d.kernel((units, shape[-1])), d.floats([units])
    d.FULLY_CONNECTED(*operands, options="FullyConnected", keepNumDims=d.pick(False, True))


def batch_matmul(d):
    batch, adjoint = d.shape(0, 2), d.pick(False, True)
    right = d.pick(d.input, np.asarray)(d.floats((*batch, 9, 20) if adjoint else (*batch, 20, 9)))
    d.BATCH_MATMUL(d.x((*batch, 5, 20)), right, options="BatchMatMul", adjY=adjoint)


def resize(op, options):
    def draw(d):
        shape, flag = d.image(), d.pick({}, {"alignCorners": True}, {"halfPixelCenters": True})
        sizes = [d.pick(2 * side, d.between(2, 30)) for side in shape[1:3]]
        getattr(d, op)(d.x(shape), sizes, options=options, **flag)

    return draw


def pad(op, **options):
    def draw(d):
        amounts = [[d.between(0, 3) * (axis in (1, 2)) for _ in "ab"] for axis in range(4)]
        getattr(d, op)(d.x(d.image()), amounts, **options)

    return draw


def strided_slice(d):
    shape = d.shape(most_rank=4)
    begins, strides = [d.between(0, size - 1) for size in shape], [d.pick(1, 2, -1) for _ in shape]
    masks = {"beginMask": d.pick(0, 1, 2), "endMask": 15}
    d.STRIDED_SLICE(d.x(shape), begins, begins, strides, options="StridedSlice", **masks)


def gather(d):
    shape = d.shape(most_rank=3)
    axis = d.axis(shape)
    indices = d.random.integers(0, shape[axis], d.shape(1, 2), "int32")
    d.GATHER(d.x(shape), d.pick(d.input, np.asarray)(indices), options="Gather", axis=axis)


def joining(op, options, **fields):
    def draw(d):
        shape = d.shape(most_rank=3)
        getattr(d, op)(
            d.x(shape), d.x(shape), options=options, axis=d.between(0, len(shape) - 1), **fields
        )

    return draw


SMOOTH = {
    **{
        op: unary(op)
        for op in ("ABS", "EXP", "GELU", "HARD_SWISH", "LOGISTIC", "RELU", "RELU6", "TANH")
    },
    **{op: binary(op, op.title()) for op in ("ADD", "SUB", "MUL")},
    **{op: binary(op) for op in ("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE")},
    **{op: reduction(op) for op in ("MEAN", "SUM", "REDUCE_MAX")},
    **{op: pool(op) for op in ("AVERAGE_POOL_2D", "MAX_POOL_2D")},
    "RSQRT": unary("RSQRT", positive=True),
    "LEAKY_RELU": unary("LEAKY_RELU", options="LeakyRelu", alpha=0.1),
    "SOFTMAX": unary("SOFTMAX", options="Softmax", beta=1.0),
    "PRELU": lambda d: d.PRELU(d.x(shape := d.image()), d.floats((1, 1, shape[3]))),
    "CONV_2D": conv,
    "DEPTHWISE_CONV_2D": functools.partial(conv, is_depthwise=True),
    "TRANSPOSE_CONV": transpose_conv,
    "FULLY_CONNECTED": fully_connected,
    "BATCH_MATMUL": batch_matmul,
    "RESIZE_BILINEAR": resize("RESIZE_BILINEAR", "ResizeBilinear"),
    "RESIZE_NEAREST_NEIGHBOR": resize("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
    "PAD": pad("PAD"),
    "MIRROR_PAD": pad("MIRROR_PAD", options="MirrorPad", mode=1),
    "STRIDED_SLICE": strided_slice,
    "SLICE": lambda d: d.SLICE(d.x(d.image()), [0, 1, 2, 0], [1, 3, -1, -1]),
    "GATHER": gather,
    "CONCATENATION": joining("CONCATENATION", "Concatenation"),
    "PACK": joining("PACK", "Pack", valuesCount=2),
    "RESHAPE": lambda d: d.RESHAPE(d.x(d.shape()), [1, -1]),
    "TILE": lambda d: d.TILE(d.x(shape := d.shape()), [d.pick(1, 2) for _ in shape]),
    "TRANSPOSE": lambda d: d.TRANSPOSE(
        d.x(shape := d.shape()), d.random.permutation(len(shape)).tolist()
    ),
    "REVERSE_V2": lambda d: d.REVERSE_V2(d.x(shape := d.shape()), [d.axis(shape)]),
    "DEPTH_TO_SPACE": lambda d: d.DEPTH_TO_SPACE(
        d.x(d.image(12)), options="DepthToSpace", blockSize=2
    ),
    "SPACE_TO_DEPTH": lambda d: d.SPACE_TO_DEPTH(
        d.x((1, 6, 12, 5)), options="SpaceToDepth", blockSize=3
    ),
}

# Rows in float32 alone, or whose results jump.
EXACT = {
    **{
        op: binary(op, values=Draw.coarse, dtype="bool")
        for op in ("EQUAL", "NOT_EQUAL", "LESS", "GREATER_EQUAL")
    },
    **{op: binary(op, values=Draw.truths) for op in ("LOGICAL_AND", "LOGICAL_OR")},
    **{
        op: binary(op, values=lambda d, shape: d.integers(shape).astype("i") | 1)
        for op in ("FLOOR_DIV", "FLOOR_MOD")
    },
    "ARG_MAX": lambda d: d.ARG_MAX(
        d.input(d.coarse(shape := d.shape())),
        [d.axis(shape)],
        options="ArgMax",
        outputType=schema.TensorType.INT64,
        dtype="int64",
    ),
    "SELECT_V2": lambda d: d.SELECT_V2(
        d.input(d.truths(shape := d.shape())),
        d.input(d.coarse(shape)),
        d.coarse(shape[-1:]),
        dtype="float32",
    ),
    "REDUCE_ANY": lambda d: d.REDUCE_ANY(
        d.input(d.truths(shape := d.shape())), [d.axis(shape)], options="Reducer"
    ),
    "CUMSUM": lambda d: d.CUMSUM(
        d.input(d.coarse(shape := d.shape())),
        d.axis(shape),
        options="Cumsum",
        exclusive=d.pick(False, True),
        reverse=d.pick(False, True),
    ),
    "ONE_HOT": lambda d: d.ONE_HOT(
        d.input(d.random.integers(-1, 6, d.shape(1, 3), "int32")),
        5,
        2.0,
        0.5,
        options="OneHot",
        axis=d.pick(-1, 0),
        dtype="float32",
    ),
}
