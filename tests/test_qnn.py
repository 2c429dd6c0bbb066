"""Context binaries on Qualcomm's HTP emulator, against ONNX Runtime's QNN provider."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import npuasync

from support import onnx_models, oracles
from support.checks import assert_same, output_of, public_model, row
from support.onnx_models import node, value

pytestmark = pytest.mark.usefixtures("emulator")

RANDOM = np.random.default_rng(0)


def noise(session):
    return {spec.name: RANDOM.normal(size=spec.shape).astype(spec.dtype) for spec in session.inputs}


def assert_matches_provider(source, context_model, inputs=None, **options):
    with npuasync.compile_sync(source, **options) as session:
        inputs = inputs or noise(session)
        expected = oracles.run_session(oracles.qnn_session(context_model), inputs)
        assert_same(session.run_sync(inputs), expected)
        assert session.device == "qnn:htp"
        return session


def sdk_version():
    return next(device.version for device in npuasync.devices_sync() if device.id == "qnn:htp")


def test_the_emulator_is_listed_as_one(emulator):
    import onnxruntime_qnn

    (device,) = (device for device in npuasync.devices_sync() if device.backend == "qnn")
    assert (device.id, device.is_hardware, device.library) == ("qnn:htp", False, str(emulator))
    assert onnxruntime_qnn.build_and_package_info.qnn_version in device.version


@pytest.mark.parametrize("device", ["auto", "qnn", "qnn:htp"])
def test_bare_external_and_embedded_binaries(tmp_path, device):
    model, external, embedded = onnx_models.mlp(rows=3), tmp_path / "a.onnx", tmp_path / "b.onnx"
    bare = oracles.precompile(model, external)
    oracles.precompile(model, embedded, embed=True)
    for source in (bare, bare.read_bytes(), external, embedded, embedded.read_bytes()):
        session = assert_matches_provider(source, external, device=device)
        assert session.inputs == (npuasync.TensorSpec("x", np.dtype("f"), (3, 64)),)


def test_many_inputs_and_outputs_keep_the_models_order(tmp_path):
    nodes = [node("Gather", ["table", "ids"], ["z"]), node("Sub", ["z", "b"], ["a"])]
    inputs = [value("ids", [3], "int64"), value("b", [3, 2])]
    table = {"table": RANDOM.normal(size=(9, 2)).astype("f")}
    model = onnx_models.model(nodes, inputs, [value("z", [3, 2]), value("a", [3, 2])], table)
    path = tmp_path / "model.onnx"
    given = {"ids": np.int64([8, 0, 3]), "b": np.ones((3, 2), "f")}
    assert_matches_provider(oracles.precompile(model, path), path, given)
    session = assert_matches_provider(path, path, given)
    assert [spec.name for spec in session.inputs + session.outputs] == ["ids", "b", "z", "a"]


def test_quantization_is_read_from_the_binary(tmp_path):
    path = tmp_path / "model.onnx"
    bare = oracles.precompile(onnx_models.quantized_conv(), path, quantize_on_cpu=True)
    x = RANDOM.normal(size=(1, 2, 32, 32)).astype("f")
    expected = oracles.run_session(oracles.qnn_session(path), {"x": x})["y"]
    with npuasync.compile_sync(bare) as session:
        (source,), (result,) = session.inputs, session.outputs
        assert (source.dtype, source.quantization) == ("uint8", npuasync.Quantization(1 / 64, 100))
        assert result.quantization == npuasync.Quantization(1 / 16, 120)
        answer = result.dequantize(session.run_sync(source.quantize(x))[result.name])
    np.testing.assert_array_equal(answer, expected)


@pytest.mark.parametrize("quantize_on_cpu", [False, True])
def test_a_public_quantized_model(tmp_path, quantize_on_cpu):
    model, path = public_model("mobilenet_edgetpu_block_qdq.onnx"), tmp_path / "model.onnx"
    oracles.precompile(model.read_bytes(), path, quantize_on_cpu=quantize_on_cpu)
    assert_matches_provider(path, path)


def test_weights_that_were_not_compiled_in_are_fed(tmp_path):
    model, path = onnx_models.add_one(), tmp_path / "model.onnx"
    model.graph.input.append(value("one", [1, 4], "int32"))
    oracles.precompile(model, path)
    assert onnx.load(path).graph.node[0].input == ["x", "one"]
    with npuasync.compile_sync(path) as session:
        assert_same(session.run_sync(row(1)), {"y": row(2)})


def test_cpu_nodes_between_graphs(tmp_path):
    """Det and If stay on the CPU; the branches read an outer value, and `z` is a scalar."""

    def branch(op):
        return onnx.helper.make_graph([node(op, ["d"], [op])], op, [], [value(op, [2])])

    nodes = [node("Relu", ["x"], ["r"]), node("Det", ["r"], ["d"])]
    nodes += [node("If", ["go"], ["e"], then_branch=branch("Sin"), else_branch=branch("Abs"))]
    nodes += [node("Mul", ["e", "d"], ["p"]), node("Add", ["p", "z"], ["y"])]
    inputs = [value("x", [2, 3, 3]), value("z", []), value("go", [], "bool")]
    path = tmp_path / "model.onnx"
    outputs = [value("y", [2]), value("r", [2, 3, 3])]
    oracles.precompile(onnx_models.model(nodes, inputs, outputs), path)
    assert [n.op_type for n in onnx.load(path).graph.node].count("EPContext") >= 2
    given = {"x": RANDOM.random((2, 3, 3), "f"), "z": np.array(2, "f"), "go": np.array(True)}
    assert assert_matches_provider(path, path, given).inputs[1].shape == ()


@pytest.mark.parametrize("info_version", [1, 2, 0], ids=["v1", "v2", "v3"])
def test_each_graph_of_a_binary_in_each_info_version(shim, two_graphs, info_version):
    binary, graphs = two_graphs
    shim["info_version"] = info_version
    for name, context_model in graphs.items():
        assert_matches_provider(binary, context_model, graph=name)
        assert_matches_provider(context_model, context_model)
        assert_matches_provider(context_model, context_model, graph=name)
    with pytest.raises(npuasync.ModelError, match=f"2 graphs; choose one of .*{name}"):
        npuasync.compile_sync(binary)
    with pytest.raises(npuasync.ModelError, match='no graph named "other"'):
        npuasync.compile_sync(binary, graph="other")


def test_the_sessions_of_a_binary_share_one_context(shim, two_graphs):
    binary, graphs = two_graphs
    shim["delay_us.contextCreateFromBinary"] = 50_000
    sources = [*((binary, name) for name in graphs), *((path, None) for path in graphs.values())]
    with ThreadPoolExecutor(4) as pool:
        sessions = list(pool.map(lambda s: npuasync.compile_sync(s[0], graph=s[1]), sources))
    assert shim["calls.contextCreateFromBinary"] == 1
    for session in sessions[:-1]:
        session.close()
    assert sessions[-1].run_sync(row(1))["y"].tolist() == [[2] * 4]
    assert shim["live.context"] == 1
    sessions[-1].close()
    assert shim["live.context"] == 0


@pytest.mark.parametrize("encoding", [1, 3])
def test_per_axis_quantization_is_read(shim, tmp_path, encoding):
    model, path = onnx_models.quantized_conv(), tmp_path / "model.onnx"
    bare = oracles.precompile(model, path, quantize_on_cpu=True)
    shim["info_version"], shim["per_axis"] = 2, encoding
    with npuasync.compile_sync(bare) as session:
        assert session.inputs[0].quantization == npuasync.Quantization((0.5, 0.25), (1, 2), 1)
    assert_matches_provider(path, path)


def test_a_newer_info_version_is_refused(shim, add_one):
    shim["info_version"] = 4
    with pytest.raises(npuasync.ModelError, match="binary info has version 4"):
        npuasync.compile_sync(add_one)


def test_a_truncated_binary_names_both_sdks(add_one):
    binary, version = add_one.read_bytes(), sdk_version()
    older = binary.replace(version.encode(), b"v2.11" + version[5:].encode())
    for length in (2000, len(binary) // 2, len(binary) - 1):
        with pytest.raises(npuasync.ModelError, match=rf"by SDK v2\.11.*is SDK {version} .*V73"):
            npuasync.compile_sync(older[:length])
    with pytest.raises(npuasync.ModelError, match="SDK unknown"):
        npuasync.compile_sync(binary[:20])


def test_a_binary_that_the_driver_refuses_names_both_chips(shim, tmp_path):
    binary = oracles.precompile(onnx_models.add_one(), tmp_path / "model.onnx", soc=57)
    shim["error.contextCreateFromBinary"] = 5004
    with pytest.raises(npuasync.ModelError) as caught:
        npuasync.compile_sync(binary)
    version = sdk_version()
    assert f"SDK {version} for SM8650, SoC 57, V75; this is SDK {version}" in str(caught.value)
    assert "SC8380XP, SoC 60, V73" in str(caught.value)
    assert "5004 (QNN_CONTEXT_ERROR_BINARY_VERSION)" in str(caught.value)


@pytest.mark.parametrize(
    ("function", "code"), [("contextCreateFromBinary", 1002), ("graphRetrieve", 6003)]
)
def test_a_device_that_fails_a_compile_leaks_nothing(shim, add_one, function, code):
    shim[f"error.{function}"] = code
    with pytest.raises(npuasync.DeviceError, match=f"{function} failed with {code}"):
        npuasync.compile_sync(add_one)
    assert shim["live.context"] == 0


def test_a_binary_runs_only_where_it_was_compiled_for(add_one):
    with pytest.raises(npuasync.UnsupportedError, match="cannot run on the CPU"):
        npuasync.compile_sync(add_one, device="cpu")


@pytest.mark.parametrize(
    ("attribute", "text", "message"),
    [
        ("ep_cache_context", "../add4_qnn.bin", "outside the model's folder"),
        ("ep_cache_context", "/add4_qnn.bin", "outside the model's folder"),
        ("ep_cache_context", "add4_qnn.bin", "pass its path"),
        ("source", "OpenVINOExecutionProvider", "precompiled for .OpenVINO"),
    ],
)
def test_context_nodes_that_cannot_be_followed(add_one, attribute, text, message):
    model = onnx.load(add_one.with_name("add4.onnx"))
    next(a for a in model.graph.node[0].attribute if a.name == attribute).s = text.encode()
    with pytest.raises(npuasync.ModelError, match=message):
        npuasync.compile_sync(model.SerializeToString())


def test_v68_is_not_loaded_beside_a_later_architecture(add_one, tmp_path):
    script = """
        import sys, pathlib, numpy, npuasync
        from support import onnx_models, oracles
        path = pathlib.Path(sys.argv[1])
        v68 = oracles.precompile(onnx_models.quantized_conv(), path, soc=30, quantize_on_cpu=True)
        for first, second in ((v68, sys.argv[2]), (sys.argv[2], v68)):
            with npuasync.compile_sync(first) as session:
                try:
                    npuasync.compile_sync(second)
                except npuasync.DeviceError as error:
                    print(error)
                (spec,) = session.inputs
                session.run_sync(spec.quantize(numpy.ones(spec.shape)))
    """
    output = output_of(script, tmp_path / "v68.onnx", add_one, cwd=Path(__file__).parent)
    assert output.count("crashes with graphs for V68 and for later chips") == 2
