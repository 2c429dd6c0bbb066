"""The file to deploy."""

import numpy as np
import onnx
import pytest

import npuasync
from npuasync import FallbackWarning, ModelError, Qnn

from support import onnx_models, oracles, tflite_models
from support.checks import assert_like_onnx_runtime, assert_right, on_qnn, partly_on_qnn
from support.onnx_models import node, value
from support.oracles import FIXTURES

pytestmark = pytest.mark.usefixtures("emulator")

SHAPES = [{"x": (1, 64)}, {"x": (4, 64)}]
INPUTS = {"x": np.random.default_rng(0).normal(size=(4, 64)).astype("f")}


@pytest.fixture
def exported(tmp_path, mlp_bytes):
    with on_qnn(
        mlp_bytes, shapes=SHAPES, cache=False, performance="burst", options=Qnn(57)
    ) as session:
        session.export_sync(tmp_path / "exported")
    return tmp_path / "exported"


@pytest.mark.anyio
async def test_it_is_restored_with_its_options(shim, exported, mlp_bytes, tmp_path):
    shim.reset()
    async with await npuasync.compile(exported, device="qnn", cache=False) as session:
        assert (session.cache_state, session.placement.check[:6]) == ("hit", "passed")
        assert (shim["calls.graphAddNode"], shim["calls.graphExecute"], shim["corner"]) == (
            0,
            0,
            160,
        )
        assert_like_onnx_runtime(session, mlp_bytes, INPUTS)
        with pytest.raises(npuasync.InputError, match="`shapes` has only"):
            await session.run(np.ones((2, 64)))
        await session.export(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == exported.read_bytes()


def test_restoring_needs_no_cpu_engine(exported, mlp_bytes, monkeypatch):
    monkeypatch.setenv("NPUASYNC_ORT_LIBRARY", "/absent")
    with on_qnn(exported.read_bytes()) as session:
        assert_like_onnx_runtime(session, mlp_bytes, INPUTS)


@pytest.mark.parametrize("other", ["chip", "sdk"])
def test_it_is_prepared_anew_elsewhere(exported, new_shim, mlp_bytes, other):
    shim = new_shim()
    shim["other_sdk"] = other == "sdk"
    for state in ("rebuilt", "hit"):
        with on_qnn(exported, options=Qnn(69) if other == "chip" else None) as session:
            assert_like_onnx_runtime(session, mlp_bytes, INPUTS)
        assert (session.cache_state, shim["calls.graphFinalize"]) == (state, 2)


def test_it_runs_on_the_cpu(exported, mlp_bytes):
    with npuasync.compile_sync(exported) as session:
        assert_like_onnx_runtime(session, mlp_bytes, INPUTS, 1e-6)
        assert session.device == "cpu"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:20], "its header is incomplete"),
        (lambda data: data[:-1], "its checksum does not match"),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "its checksum does not match"),
        (lambda data: data[:8] + b"\2" + data[9:], "format version 2.*upgrade npuasync"),
    ],
)
def test_an_invalid_one_never_reaches_the_driver(shim, exported, damage, message):
    shim.reset()
    with pytest.raises(ModelError, match=message):
        on_qnn(damage(exported.read_bytes()))
    assert shim["calls.contextCreateFromBinary"] == 0


def test_it_holds_external_weights_and_the_shapes_that_were_used(tmp_path, shim, mlp_bytes):
    path = tmp_path / "model.onnx"
    onnx.save(
        onnx_models.mlp(), path, save_as_external_data=True, location="weights", size_threshold=0
    )
    with on_qnn(path) as session:
        session.run_sync(INPUTS)
        session.export_sync(tmp_path / "exported")
    (tmp_path / "weights").unlink()
    shim.reset()
    with on_qnn(tmp_path / "exported", cache=False) as session:
        for rows, compiles in ((4, 0), (3, 1)):
            assert_like_onnx_runtime(session, mlp_bytes, {"x": INPUTS["x"][:rows]})
            assert shim["calls.graphFinalize"] == compiles


def test_one_from_the_cpu_keeps_its_signature(tmp_path):
    model, inputs = (
        tflite_models.two_signatures(),
        {"a_right": np.float32([2, 4]), "b_left": np.float32([1, 3])},
    )
    with npuasync.compile_sync(model, graph="divide") as session:
        session.export_sync(tmp_path / "exported")
    with on_qnn(tmp_path / "exported") as session:
        assert_right(session, inputs, oracles.run_tflite(model, inputs, "divide"))


def test_variants_can_share_their_weights(tmp_path):
    model, shapes, sizes = (
        onnx_models.mlp((64, 1024, 1024)),
        [{"x": (n, 64)} for n in (1, 2, 4)],
        {},
    )
    for share in (None, True):
        with on_qnn(model, shapes=shapes, options=Qnn(share_weights=share)) as session:
            session.export_sync(tmp_path / "exported")
        sizes[share] = (tmp_path / "exported").stat().st_size - model.ByteSize()
    assert sizes[True] < sizes[None] / 2
    with on_qnn(tmp_path / "exported") as session:
        assert_like_onnx_runtime(session, model, INPUTS)
        assert session.cache_state == "rebuilt"


def test_what_cannot_be_exported(add_one, mlp, tmp_path):
    with on_qnn(add_one) as session, pytest.raises(npuasync.UnsupportedError, match="precompiled"):
        session.export_sync(tmp_path / "exported")
    with pytest.raises(FileNotFoundError):
        mlp.export_sync(tmp_path / "absent/exported")
    mlp.close()
    with pytest.raises(npuasync.ClosedError):
        mlp.export_sync(tmp_path / "exported")
    assert list(tmp_path.iterdir()) == []


def stored_model():
    """Of `fixtures/version1.npuasync`, which has variants of 8 and 16 rows."""
    nodes = [node("MatMul", ["x", "w"], ["product"]), node("Asinh", ["product"], ["y"])]
    weights = {"w": np.cos(np.arange(256, dtype="f")).reshape(16, 16)}
    return onnx_models.model(nodes, [value("x", ["rows", 16])], [value("y", ["rows", 16])], weights)


@pytest.mark.parametrize("options", [None, Qnn(57)])
def test_a_stored_file_of_version_1(options):
    path = FIXTURES / "version1.npuasync"
    with pytest.warns(FallbackWarning, match="Asinh"):
        session = npuasync.compile_sync(path, device="qnn", options=options)
    with session:
        assert [partition.device for partition in session.placement] == ["qnn:htp", "cpu"]
        assert session.cache_state == ("rebuilt" if options else "hit")
        for rows in (8, 16):
            assert_like_onnx_runtime(
                session, stored_model(), {"x": INPUTS["x"].reshape(16, 16)[:rows]}
            )


def test_another_signature_is_compiled_anew(tmp_path):
    model, inputs = (
        tflite_models.two_signatures(),
        dict.fromkeys(("a_right", "b_left"), np.float32([2, 4])),
    )
    with on_qnn(model, graph="subtract") as session:
        session.export_sync(tmp_path / "exported")
    with on_qnn(tmp_path / "exported", graph="divide") as session:
        assert_right(session, inputs, oracles.run_tflite(model, inputs, "divide"))


@pytest.mark.parametrize("shapes", [SHAPES[1], SHAPES[::-1]])
def test_any_of_its_shapes_is_restored(exported, shapes):
    with on_qnn(exported, shapes=shapes, cache=False) as session:
        assert session.cache_state == "hit"


def test_a_failed_check_travels_with_it(shim, new_shim, tmp_path):
    shim["corrupt"] = 1
    with partly_on_qnn(onnx_models.mlp(rows=1)) as session:
        session.export_sync(tmp_path / "exported")
    new_shim()
    with pytest.raises(npuasync.UnsupportedError, match="is all zeros"):
        on_qnn(tmp_path / "exported")


def test_tflite_parts_hold_only_their_own_weights(tmp_path):
    b, random = tflite_models.Builder(), np.random.default_rng(0)
    x = b.input("x", [16, 256])
    for layer in range(8):
        weights = b.constant(random.normal(0, 0.1, (256, 256)).astype("f"))
        b.op(
            "FULLY_CONNECTED",
            [x, weights, -1],
            [made := b.tensor(f"m{layer}", [16, 256])],
            "FullyConnectedOptions",
        )
        b.op(
            "ATAN2",
            [made, b.constant(np.ones((16, 256), "f"))],
            [x := b.tensor(f"a{layer}", [16, 256])],
        )
    b.graph.outputs, inputs = [x], {"x": random.normal(size=(16, 256)).astype("f")}
    with partly_on_qnn(b.encode()) as session:
        assert_right(session, inputs, oracles.run_tflite(b.encode(), inputs))
        session.export_sync(tmp_path / "exported")
    assert (tmp_path / "exported").stat().st_size < 2 * len(b.encode())
