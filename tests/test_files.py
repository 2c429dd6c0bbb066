"""Files that are no models, that are hostile, and that change."""

import io
import itertools
import pickle
import struct
import zipfile

import numpy as np
import onnx
import pytest

import npuasync

from support import nnapi_blobs, onnx_models, oracles, tflite_models
from support.checks import assert_like_onnx_runtime, assert_same, on_npu, output_of
from support.nnapi_blobs import FLOATS, IMMEDIATE, INT32, INTS, words
from support.onnx_models import node, value

X = np.linspace(-1, 1, 64, dtype="f")[None]


def zipped(*names, content=b"\x80\x02}q\x00."):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, content)
    return file.getvalue()


FOREIGN = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n",
    "web page": b"<!DOCTYPE html><html></html>",
    "a web page": "\ufeff\r\n\r\n  <!doctype html>".encode(),
    "JSON": b'{"error": "Entry not found"}',
    "PyTorch checkpoint": zipped("a/data.pkl", "a/byteorder", "a/data/0", "a/version"),
    "a PyTorch checkpoint": pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2) + bytes(9),
    "safetensors": struct.pack("<Q", 56)
    + b'{"w":{"dtype":"F32","shape":[0],"data_offsets":[0,0]}}',
    "ExecuTorch": b"\x18\0\0\0ET12" + bytes(60),
    "Qualcomm DLC": zipped("model.params.bin", "dlc.metadata2.3.0", "model", "model.params"),
    "zip archive": b"PK\x03\x04" + bytes(60),
    "unknown kind": b"\x89PNG\r\n\x1a\n" + bytes(60),
    "an unknown kind": bytes(64),
}


@pytest.mark.parametrize("what", FOREIGN)
def test_a_foreign_file_is_named(what, tmp_path):
    (tmp_path / "model.onnx").write_bytes(FOREIGN[what])
    for source in (FOREIGN[what], tmp_path / "model.onnx"):
        with pytest.raises(npuasync.ModelError, match=what):
            npuasync.compile_sync(source)


def test_a_folder_is_no_model(tmp_path):
    with pytest.raises(npuasync.ModelError, match="is a folder"):
        npuasync.compile_sync(tmp_path)


def save_apart(model, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=True, location="poids é", size_threshold=0)
    return path


def with_weights_in_a_branch():
    weights = onnx.numpy_helper.from_array(np.full((4096, 64), 2, "f"), "w")
    branch = onnx.helper.make_graph(
        [node("Add", ["x", "w"], ["z"])], "branch", [], [value("z", None)], [weights]
    )
    nodes = [node("ReduceMax", ["x"], ["top"]), node("Cast", ["top"], ["is"], to=9)]
    nodes.append(node("If", ["is"], ["y"], then_branch=branch, else_branch=branch))
    return onnx_models.model(nodes, [value("x", [1, 64])], [value("y", None)])


@pytest.mark.parametrize("build", [onnx_models.mlp, with_weights_in_a_branch])
def test_overwriting_external_data_does_not_disturb_a_session(build, tmp_path):
    expected = oracles.run_onnx(build().SerializeToString(), {"x": X})
    path = save_apart(build(), tmp_path / "à part/mon modèle")
    weights = path.with_name("poids é")
    with npuasync.compile_sync(path, threads=1) as session:
        for content in (bytes(weights.stat().st_size), b""):
            weights.write_bytes(content)
            assert_same(session.run_sync(X), expected)


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("width", [8, 16384], ids=["small", "large"])
@pytest.mark.parametrize("is_apart", [True, False])
def test_an_npu_session_needs_none_of_its_files(
    sim, tmp_path, cache_folder, cache, width, is_apart
):
    model, path = onnx_models.mlp((64, width, 4)), tmp_path / "à part/model"
    encoded = model.SerializeToString()
    save_apart(model, path) if is_apart else (path.parent.mkdir(), path.write_bytes(encoded))
    with on_npu(path, "nnapi", cache=cache) as session:
        assert_like_onnx_runtime(session, encoded, {"x": X})
        for file in path.parent.iterdir():
            file.write_bytes(b"\0")
        for entry in cache_folder.glob("*.npucache"):
            entry.unlink()
        sim["restarts"] = 1
        for rows in (1, 2):
            assert_like_onnx_runtime(session, encoded, {"x": X.repeat(rows, 0)})


def test_a_copy_that_was_left_empty_is_made_again(sim, tmp_path, cache_folder):
    encoded, path = onnx_models.mlp((64, 16384, 4)).SerializeToString(), tmp_path / "model"
    path.write_bytes(encoded)
    on_npu(path, "nnapi").close()
    for entry in cache_folder.glob("*.npucache"):
        entry.write_bytes(b"")
    with on_npu(path, "nnapi") as session:
        path.unlink()
        assert_like_onnx_runtime(session, encoded, {"x": X})
        session.export_sync(tmp_path / "export")
    with npuasync.compile_sync(tmp_path / "export") as session:
        assert_like_onnx_runtime(session, encoded, {"x": X})


@pytest.mark.parametrize(
    "name", ["../secret", "a/../../secret", "{}/secret", "link", "door/secret"]
)
@pytest.mark.parametrize(
    ("holder", "device"),
    [*itertools.product(["graph", "branch"], ["cpu", "nnapi"]), ("context", "auto")],
)
def test_a_model_cannot_name_a_file_outside_its_folder(sim, tmp_path, device, name, holder):
    name, folder = name.format(tmp_path), tmp_path / "inside"
    (folder / "a").mkdir(parents=True)
    (tmp_path / "secret").write_bytes(bytes(1 << 20))
    (folder / "link").symlink_to("../secret")
    (folder / "door").symlink_to("..")
    model = with_weights_in_a_branch() if holder == "branch" else onnx_models.add_one()
    if holder == "context":
        settings = {"source": "QNN", "embed_mode": 0, "ep_cache_context": name}
        model.graph.node[0].CopyFrom(node("EPContext", ["x"], ["y"], **settings))
    else:
        graph = model.graph.node[-1].attribute[0].g if holder == "branch" else model.graph
        onnx.external_data_helper.set_external_data(graph.initializer[0], name)
        graph.initializer[0].ClearField("raw_data")
    (folder / "model").write_bytes(model.SerializeToString())
    with pytest.raises(npuasync.ModelError, match="outside the model's folder"):
        npuasync.compile_sync(folder / "model", device=device)


def test_a_tflite_model_cannot_name_any_file():
    b = tflite_models.dense()
    b.model.externalBufferGroups = [tflite_models.schema.ExternalBufferGroupT(name="../secret")]
    b.model.externalBuffers = [tflite_models.schema.ExternalBufferT(id=1, length=96)]
    with pytest.raises(npuasync.UnsupportedError, match="in other files"):
        npuasync.compile_sync(b.encode())


def field(tag, content):
    """Of protobuf."""
    length = bytes(len(content) >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)) + b"\0"
    return bytes([tag << 3 | 2]) + length + content


def nested_onnx(depth):
    graph = b""
    for _ in range(depth):
        graph = field(1, field(5, field(6, graph)))
    return b"\x08\x09" + field(7, graph)


def tflite_of_one_tensor(name, copies):
    builder, schema = tflite_models.flatbuffers.Builder(), tflite_models.schema

    def vector(offset, count):
        builder.StartVector(4, count, 4)
        for _ in range(count):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    tensors = vector(schema.TensorT(name=name).Pack(builder), copies)
    schema.SubGraphStart(builder)
    schema.SubGraphAddTensors(builder, tensors)
    subgraphs = vector(schema.SubGraphEnd(builder), copies)
    schema.ModelStart(builder)
    schema.ModelAddSubgraphs(builder, subgraphs)
    builder.Finish(schema.ModelEnd(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def one_operation(code, shape, constants, output):
    """An NNAPI blob. A constant is a number or a list of them."""
    operands = [(INTS, [len(it)]) if isinstance(it, list) else (INT32, []) for it in constants]
    values = [(1 + i, IMMEDIATE, words(*np.ravel(it))) for i, it in enumerate(constants)]
    last = len(constants) + 1
    operands = [(FLOATS, shape), *operands, (FLOATS, output)]
    return nnapi_blobs.blob(operands, values, [(code, range(last), [last])], [0], [last])


def pickled(opcodes):
    return zipped("a/data.pkl", "a/constants.pkl", content=b"\x80\x02" + opcodes + b".")


# What the refusal says, the file's content, and the size that it is stretched to.
OVER_A_LIMIT = {
    "unknown kind": (lambda: b"\xff", 60 << 30),
    "up to 2 GiB": (lambda: b"\x08\x09", 3 << 30),
    "limit of 64 GiB": (lambda: b"\0\0\0\0TFL3", 65 << 30),
    "64 graphs deep": (lambda: nested_onnx(5000), 0),
    "8388608 nodes": (lambda: b"\x08\x09" + field(7, field(1, b"\x2a\0" * 9_000_000)), 0),
    "4194304 tensors": (lambda: tflite_of_one_tensor("t", 30_000), 0),
    "MiB of repeated names": (lambda: tflite_of_one_tensor("t" * 10**6, 2000), 0),
    "32 axes": (lambda: tflite_models.unary("ABS", [1] * 33).encode(), 0),
    "truncated in the operands": (lambda: words(1, 2**24 - 1, 0, 0, 0, 0), 0),
    "skips slots": (lambda: pickled(b"Nr\xff\xff\xff\x0f"), 0),
    "nests over 64 deep": (lambda: pickled(b"}N" + b"\x85" * 10**6 + b"Ns"), 0),
    "too many values": (lambda: pickled(b"}N" + b"2\x86" * 60 + b"Ns"), 0),
    "has too many values": (lambda: pickled(b"]q\0(" + b"N" * 9999 + b"e" + b"h\0" * 999), 0),
    "after using it": (lambda: pickled(b"]q\0h\0\x85h\0Na"), 0),
    "has no type": (lambda: pickled(b"(N]NtQ"), 0),
    "axis of over": (lambda: one_operation(23, [1, 2**29, 1, 1], [2, 2], [1, 2, 2, 1]), 0),
    "do not fit": (lambda: one_operation(104, [2], [[2**30, 0], 0], [4]), 0),
    "not fit each": (lambda: one_operation(87, [2**29], [0, 2**29], [1]), 0),
}


@pytest.mark.parametrize("limit", OVER_A_LIMIT)
def test_a_file_over_a_limit_is_refused_in_little_memory_and_time(limit, tmp_path):
    content, size = OVER_A_LIMIT[limit]
    with (tmp_path / "model").open("wb") as file:
        file.truncate(max(size, file.write(content())))
    script = """
        import re, resource, sys, npuasync
        npuasync.devices_sync()
        in_use = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
        resource.setrlimit(resource.RLIMIT_DATA, (in_use + (100 << 20),) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
        try:
            npuasync.compile_sync(sys.argv[1])
        except npuasync.ModelError as error:
            print(error)
    """
    assert limit in output_of(script, tmp_path / "model")


def test_a_stride_below_one_is_refused():
    operands = [(FLOATS, [4]), (INTS, [1]), (FLOATS, [1]), (INT32, []), (FLOATS, [4])]
    values = [(1, IMMEDIATE, words(0)), (2, IMMEDIATE, struct.pack("<f", 0.5))]
    operation = (35, [0, 1, 1, 2, 3, 3, 3], [4])
    blob = nnapi_blobs.blob(operands, [*values, (3, IMMEDIATE, words(0))], [operation], [0], [4])
    with pytest.raises(npuasync.UnsupportedError, match="do not fit each other"):
        npuasync.compile_sync(blob)


IMAGE = [1, 4, 4, 2]
# An operator with the shapes of its input and output, and its constants.
UNFIT_TFLITE = [
    ("CONV_2D", IMAGE, IMAGE, [np.ones((2, 2), "f")]),
    ("DEPTHWISE_CONV_2D", [4], IMAGE, [np.ones((1, 1, 1, 2), "f")]),
    ("TRANSPOSE_CONV", IMAGE, [4], [np.ones((2, 1, 1, 2), "f")] * 2),
    ("MAX_POOL_2D", IMAGE, [2], []),
    ("RESIZE_BILINEAR", [4, 4], IMAGE, [np.int32([4, 4])]),
    ("FULLY_CONNECTED", [1, 2], [1, 2], [np.ones(2, "f")]),
    ("BATCH_MATMUL", [2], [2], [np.ones((2, 2), "f")]),
    ("SLICE", [4], [2], [np.int32([0, 0]), np.int32([2, 2])]),
    ("TRANSPOSE", [2, 2], [2, 2], [np.int32([0, 0])]),
    ("PAD", [2, 2], [2, 2], [np.int32([0, 0])]),
    ("CONCATENATION", [2, 2], [4, 2], [np.ones(4, "f")]),
    ("DEPTH_TO_SPACE", IMAGE, IMAGE, []),
]


@pytest.mark.parametrize(("op", "shape", "output", "constants"), UNFIT_TFLITE)
def test_operands_that_do_not_fit_where_litert_is_absent(
    sim, monkeypatch, op, shape, output, constants
):
    monkeypatch.setenv("NPUASYNC_LITERT_LIBRARY", "/absent")
    b = tflite_models.Builder()
    b.op(op, [b.input("x", shape), *map(b.constant, constants)], [b.output("y", output)])
    with pytest.raises(npuasync.UnsupportedError, match="do not fit each other"):
        on_npu(b.encode(), "nnapi")
