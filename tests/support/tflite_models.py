"""Small TFLite models, built with LiteRT's own schema classes."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

DTYPES = ["bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
DTYPES += ["float16", "float32", "float64"]


class Builder:
    """Adds to the latest subgraph."""

    def __init__(self):
        self.model = schema.ModelT()
        self.model.version, self.model.buffers = 3, [schema.BufferT()]
        self.model.operatorCodes, self.model.subgraphs, self.model.signatureDefs = [], [], []
        self.subgraph()

    def subgraph(self):
        self.graph = schema.SubGraphT()
        self.graph.tensors, self.graph.operators = [], []
        self.graph.inputs, self.graph.outputs = [], []
        self.model.subgraphs.append(self.graph)

    def tensor(self, name, shape, dtype="float32"):
        tensor = schema.TensorT()
        tensor.name, tensor.type = name, getattr(schema.TensorType, dtype.upper())
        tensor.shape = [1 if size is None else size for size in shape]
        if None in shape:
            tensor.shapeSignature = [-1 if size is None else size for size in shape]
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def input(self, *description):
        self.graph.inputs.append(self.tensor(*description))
        return self.graph.inputs[-1]

    def output(self, *description):
        self.graph.outputs.append(self.tensor(*description))
        return self.graph.outputs[-1]

    def constant(self, array):
        index = self.tensor("constant", array.shape, array.dtype.name)
        self.graph.tensors[index].buffer = len(self.model.buffers)
        self.model.buffers.append(schema.BufferT())
        self.model.buffers[-1].data = np.frombuffer(array.tobytes(), np.uint8)
        return index

    def op(self, name, inputs, outputs, options=None, custom=None, **fields):
        code, op = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode, code.customCode = getattr(schema.BuiltinOperator, name), custom
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        op.opcodeIndex, op.inputs, op.outputs = len(self.model.operatorCodes), inputs, outputs
        if options:
            op.builtinOptionsType = getattr(schema.BuiltinOptions, options)
            op.builtinOptions = getattr(schema, f"{options}T")()
            vars(op.builtinOptions).update(fields)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(op)

    def signature(self, key, inputs, outputs):
        def entries(names):
            made = [schema.TensorMapT() for _ in names]
            for entry, (name, index) in zip(made, names.items(), strict=True):
                entry.name, entry.tensorIndex = name, index
            return made

        signature = schema.SignatureDefT()
        signature.signatureKey, signature.subgraphIndex = key, len(self.model.subgraphs) - 1
        signature.inputs, signature.outputs = entries(inputs), entries(outputs)
        self.model.signatureDefs.append(signature)

    def encode(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())


def unary(op, shape, dtype="float32", **options):
    b = Builder()
    b.op(op, [b.input("x", shape, dtype)], [b.output("y", shape, dtype)], **options)
    return b


def dense(rows=None, width=8, units=3):
    b = Builder()
    weights = np.random.default_rng(0).normal(size=(units, width)).astype("f")
    inputs = [b.input("x", [rows, width]), b.constant(weights), -1]
    b.op("FULLY_CONNECTED", inputs, [b.output("y", [rows, units])], "FullyConnectedOptions")
    return b


def two_signatures():
    """Each lists its inputs in another order than its subgraph does."""
    b = Builder()
    for key, op in (("subtract", "SUB"), ("divide", "DIV")):
        if b.graph.operators:
            b.subgraph()
        left, right, result = b.input("t0", [2]), b.input("t1", [2]), b.output("t2", [2])
        b.op(op, [left, right], [result], f"{op.title()}Options")
        b.signature(key, {"a_right": right, "b_left": left}, {key: result})
    return b.encode()


def running_total(with_selection=True):
    """A resource variable that starts at 10, and to which each run adds its input.

    The size of its second output, if it has that, depends on the data.
    """
    b = Builder()

    def handle():
        index = b.tensor("handle", [], "resource")
        b.op("VAR_HANDLE", [], [index], "VarHandleOptions", container="", sharedName="total")
        return index

    b.op("CALL_ONCE", [], [], "CallOnceOptions", initSubgraphIndex=1)
    variable, before, after = handle(), b.tensor("before", [1]), b.output("y", [1])
    b.op("READ_VARIABLE", [variable], [before])
    b.op("ADD", [before, b.input("x", [1])], [after], "AddOptions")
    b.op("ASSIGN_VARIABLE", [variable, after], [])
    if with_selection:
        b.op("WHERE", [b.input("mask", [99], "bool")], [b.output("found", [None, 1], "int64")])
    b.subgraph()
    b.op("ASSIGN_VARIABLE", [handle(), b.constant(np.float32([10]))], [])
    return b.encode()


def with_weights_appended(builder):
    """The layout of models over 2 GB: the last buffer lies behind the flatbuffer."""
    buffer = builder.model.buffers[-1]
    weights, buffer.data = buffer.data.tobytes(), None
    buffer.offset, buffer.size = 4096, len(weights)
    return builder.encode().ljust(buffer.offset, b"\0") + weights
