"""Models with very many nodes or very large weights, each with what it must answer."""

import numpy as np
import onnx

from support import nnapi_blobs, onnx_models, tflite_models

X = np.float32([[1, 2, 3, 4]])


def _steps(nodes):
    """They cancel in pairs, and stay exact in float16."""
    return [np.full((1, 4), (1 + i // 2 % 7) * (-1) ** i, "f") for i in range(nodes)]


def _onnx(operators, weights):
    """Each operator, with any weight that it names, follows the one before it."""
    names = ["x", *(f"v{i}" for i in range(len(operators) - 1)), "y"]
    nodes = [
        onnx_models.node(op, [names[i], *rest], [names[i + 1]])
        for i, (op, *rest) in enumerate(operators)
    ]
    ends = [onnx_models.value(name, [1, 4]) for name in "xy"]
    return onnx_models.encoded(nodes, ends[:1], ends[1:], weights)


def onnx_chain(nodes):
    """y = x, like the next two."""
    weights = {f"w{i}": step for i, step in enumerate(_steps(nodes))}
    return _onnx([("Add", name) for name in weights], weights)


def tflite_chain(nodes):
    b = tflite_models.Builder()
    last = b.input("x", [1, 4])
    for i, step in enumerate(_steps(nodes)):
        made = b.output("y", [1, 4]) if i == nodes - 1 else b.tensor(f"v{i}", [1, 4])
        b.op("ADD", [last, b.constant(step)], [last := made], "AddOptions")
    return b.encode()


def nnapi_chain(nodes):
    blobs = nnapi_blobs
    operands = [(blobs.INT32, [])] + [(blobs.FLOATS, [1, 4])] * (2 * nodes + 1)
    values = [(2 * i + 2, blobs.IMMEDIATE, it.tobytes()) for i, it in enumerate(_steps(nodes))]
    operations = [(blobs.ADD, [2 * i + 1, 2 * i + 2, 0], [2 * i + 3]) for i in range(nodes)]
    values.append((0, blobs.IMMEDIATE, blobs.words(0)))
    return blobs.blob(operands, values, operations, [1], [2 * nodes + 1])


def onnx_parts(nodes):
    """Every twentieth is one that no NPU has."""
    return _onnx([*[("MatMul", "w")] * 19, ("Asinh",)] * (nodes // 20), {"w": np.eye(4, dtype="f")})


WIDTH = 1024


def _write_table(file, offset, rows):
    """Zeros that take no room on the disk, but for a last row of ones."""
    file.seek(offset + (rows - 1) * WIDTH * 4)
    file.write(np.ones(WIDTH, "f").tobytes())


def onnx_tables(folder, count, rows):
    """y is the sum of the rows `x` of all tables: `count` in each column for the last, else 0."""
    nodes = [onnx_models.node("Gather", [f"w{i}", "x"], [f"g{i}"]) for i in range(count)]
    nodes.append(onnx_models.node("Sum", [f"g{i}" for i in range(count)], ["y"]))
    ends = [onnx_models.value("x", [1], "int32")], [onnx_models.value("y", [1, WIDTH])]
    model, size = onnx_models.model(nodes, *ends), rows * WIDTH * 4
    with (folder / "tables").open("wb") as file:
        for i in range(count):
            _write_table(file, i * size, rows)
            table = model.graph.initializer.add(name=f"w{i}", dims=[rows, WIDTH], data_type=1)
            table.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": "tables", "offset": i * size, "length": size}.items():
                table.external_data.add(key=key, value=str(value))
    (folder / "model").write_bytes(model.SerializeToString())
    return folder / "model"


def tflite_tables(folder, count, rows):
    """The same, with the tables behind the flatbuffer."""
    b, size, start, parts = tflite_models.Builder(), rows * WIDTH * 4, 1 << 16, []
    x = b.input("x", [1], "int32")
    for i in range(count):
        table = b.constant(np.zeros(1, "f"))
        b.graph.tensors[table].shape = [rows, WIDTH]
        vars(b.model.buffers[-1]).update(data=None, offset=start + i * size, size=size)
        parts.append(b.tensor(f"g{i}", [1, WIDTH]))
        b.op("GATHER", [table, x], parts[-1:], "GatherOptions")
    b.op("ADD_N", parts, [b.output("y", [1, WIDTH])])
    with (folder / "model").open("wb") as file:
        file.write(b.encode())
        for i in range(count):
            _write_table(file, start + i * size, rows)
    return folder / "model"
