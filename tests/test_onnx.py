"""ONNX on ONNX Runtime, against its Python package."""

import ctypes

import numpy as np
import onnx
import pytest

import npuasync

from support import onnx_models, oracles
from support.checks import assert_like_onnx_runtime, assert_same, on_npu
from support.onnx_models import encoded, node, value

X = np.random.default_rng(0).normal(size=(5, 64)).astype("f")


def test_specs_give_free_dimensions_by_name_or_as_none():
    for shape, expected in ((["n", None, 3], ("n", None, 3)), ([], ()), (None, None)):
        with npuasync.compile_sync(onnx_models.identity("int8", shape)) as session:
            assert session.inputs == (npuasync.TensorSpec("x", np.dtype("int8"), expected),)
            assert session.outputs[0].shape == expected


@pytest.mark.parametrize("options", [{}, {"threads": 1}, {"threads": 3, "workers": 2}])
def test_free_dimensions_take_any_size(mlp_bytes, options):
    with npuasync.compile_sync(mlp_bytes, **options) as session:
        for rows in (1, 5, 0, 2):
            assert_same(session.run_sync(X[:rows]), oracles.run_onnx(mlp_bytes, {"x": X[:rows]}))


def test_zero_rows_give_empty_outputs_where_the_engine_fails():
    ends = [value("x", ["n", 2, 3])], [value("y", None)]
    nodes = [node("Reshape", ["x", "shape"], ["flat"]), node("Transpose", ["flat"], ["y"])]
    model, empty = encoded(nodes, *ends, {"shape": np.int64([0, -1])}), np.zeros((0, 2, 3), "f")
    with npuasync.compile_sync(model) as session:
        assert session.run_sync(empty)["y"].shape == (6, 0)


@pytest.fixture
def with_external_data(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(onnx_models.mlp(), path, save_as_external_data=True, location="weights.data")
    return path


def test_external_data_is_found_beside_the_model(with_external_data, mlp_bytes):
    with npuasync.compile_sync(with_external_data) as session:
        assert_same(session.run_sync(X), oracles.run_onnx(mlp_bytes, {"x": X}))


@pytest.mark.parametrize("device", ["cpu", "nnrt"])
@pytest.mark.parametrize("shared", ["", "weights.data", "model.onnx", "model.onnx weights.data"])
def test_external_data_behind_the_links_of_a_model_cache(
    with_external_data, mlp_bytes, tmp_path, nnrt_sim, device, shared
):
    """A model's blobs may be links themselves, into a store that all models share."""
    blobs, snapshot = tmp_path / "repo/blobs", tmp_path / "repo/snapshots/main"
    for folder in (blobs, snapshot, tmp_path / "blobs/00", tmp_path / "blobs/01"):
        folder.mkdir(parents=True)
    (tmp_path / "blobs/.huggingface-shared-blobs").write_text("1")
    for number, name in enumerate(("model.onnx", "weights.data")):
        blob = (tmp_path / name).rename(blobs / str(number))
        (snapshot / name).symlink_to(f"../../blobs/{number}")
        if name in shared:
            blob.rename(tmp_path / f"blobs/0{number}/hash")
            blob.symlink_to(f"../../blobs/0{number}/hash")
    with on_npu(snapshot / "model.onnx", device) as session:
        assert_like_onnx_runtime(session, mlp_bytes, {"x": X})


def test_external_data_is_not_taken_from_the_working_directory(with_external_data, monkeypatch):
    monkeypatch.chdir(with_external_data.parent)
    with pytest.raises(npuasync.ModelError, match="pass its path"):
        npuasync.compile_sync(with_external_data.read_bytes())


def test_short_or_missing_external_data_is_a_model_error(with_external_data):
    weights = with_external_data.with_name("weights.data")
    weights.write_bytes(weights.read_bytes()[:100])
    with pytest.raises(npuasync.ModelError):
        npuasync.compile_sync(with_external_data)
    weights.unlink()
    with pytest.raises(npuasync.ModelError, match=r"weights\.data"):
        npuasync.compile_sync(with_external_data)


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("sequence", "sequence"),
        ("zipmap", "sequence"),
        ("string", "string"),
        ("bfloat16", "bfloat"),
    ],
)
def test_outputs_that_are_not_numeric_tensors(kind, words):
    with pytest.raises(npuasync.UnsupportedError, match=f'output "y" is a {words}'):
        npuasync.compile_sync(onnx_models.with_output_of_kind(kind))


def test_weights_listed_as_inputs_are_not_asked_for(caplog, capfd):
    model = onnx_models.add_one()
    model.graph.input.append(value("one", [1, 4], "int32"))
    with npuasync.compile_sync(model.SerializeToString()) as session:
        assert [spec.name for spec in session.inputs] == ["x"]
        assert session.run_sync([[0] * 4])["y"].tolist() == [[1] * 4]
    assert "onnxruntime: Initializer one appears in graph inputs" in caplog.text
    assert capfd.readouterr() == ("", "")


def test_outputs_share_memory_with_no_input_weight_or_other_output():
    ones = np.ones(100_000, "f")
    nodes = [node("Neg", ["x"], ["z"]), node("Identity", ["z"], ["a"])]
    nodes += [node("Identity", ["w"], ["folded"]), node("Reshape", ["x", "flat"], ["view"])]
    outputs = [value(name, None) for name in ("z", "x", "w", "a", "folded", "view")]
    model = encoded(nodes, [value("x", [ones.size])], outputs, {"w": ones, "flat": [-1]})
    expected = oracles.run_onnx(model, {"x": ones * 2})
    with npuasync.compile_sync(model) as session:
        for _ in range(2):
            x = ones * 2
            results = session.run_sync(x)
            assert list(results) == [output.name for output in outputs]
            for name, result in results.items():
                np.testing.assert_array_equal(result, expected[name])
                result[:] = 9
            np.testing.assert_array_equal(x, ones * 2)


def test_an_index_out_of_range_is_the_callers_error():
    gather, table = node("Gather", ["table", "ids"], ["y"]), {"table": np.float32([5, 6])}
    model = encoded([gather], [value("ids", ["n"], "int64")], [value("y", ["n"])], table)
    with npuasync.compile_sync(model) as session:
        with pytest.raises(npuasync.InputError, match="out of data bounds"):
            session.run_sync([2])
        assert session.run_sync([1])["y"] == [6]


def test_an_unknown_operator_is_named():
    model = encoded([node("Levitate", ["x"], ["y"])], [value("x", [1])], [value("y", [1])])
    with pytest.raises(npuasync.ModelError, match="Levitate"):
        npuasync.compile_sync(model)


def test_answers_do_not_depend_on_how_the_cores_are_shared():
    model = onnx_models.mlp((512, 512, 512)).SerializeToString()
    x = np.random.default_rng(0).normal(size=(64, 512)).astype("f")
    expected = oracles.run_onnx(model, {"x": x})
    with npuasync.compile_sync(model) as session:
        for burst in (1, 1, 16, 1, 2, 16, 1) * 5:
            for future in [session.submit(x) for _ in range(burst)]:
                assert_same(future.result(), expected)


@pytest.mark.parametrize("zero_points", [("z0", "z1"), ("z0", "z0"), ("", "")], ids=str)
@pytest.mark.parametrize("scale", [np.float32(1), np.ones(8, "f")], ids=["one", "each"])
def test_int8_sums_do_not_saturate(zero_points, scale):
    """They would on x86-64 without VNNI."""
    weights = {"one": np.float32(1), "step": np.float32(2048), "s": scale, "mid": np.uint8(128)}
    nodes, weights["low"] = [node("DequantizeLinear", ["x", "one", "low"], ["real"])], np.uint8(0)
    for i, zero in enumerate(zero_points):
        weights[f"w{i}"] = np.full((8, 8), 127 - i, "b")
        weights |= {zero: np.zeros(scale.shape, "b")} if zero else {}
        nodes += [
            node("DequantizeLinear", [f"w{i}", "s", zero], [f"real{i}"], axis=1),
            node("MatMul", ["real", f"real{i}"], [f"sum{i}"]),
            node("QuantizeLinear", [f"sum{i}", "step", "mid"], [f"y{i}"]),
        ]
    outputs = [value(f"y{i}", [1, 8], "uint8") for i in range(2)]
    model = encoded(nodes, [value("x", [1, 8], "uint8")], outputs, weights)
    with npuasync.compile_sync(model, device="cpu") as session:
        answers = session.run_sync(np.full((1, 8), 250, "B"))
    for i in range(2):
        assert answers[f"y{i}"].tolist() == [[128 + round(8 * 250 * (127 - i) / 2048)] * 8]


def test_telemetry_is_off_before_the_engine_is_opened(monkeypatch):
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p

    def instead_of_opening(*_):
        raise LookupError(getenv(b"ORT_DISABLE_TELEMETRY"))

    for entry, call in (
        ("open", lambda: npuasync.compile_sync(b"")),
        ("discover", npuasync.devices_sync),
    ):
        monkeypatch.setattr(npuasync._core, entry, instead_of_opening)
        monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
        with pytest.raises(LookupError, match="b'1'"):
            call()
