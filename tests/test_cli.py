import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support import oracles, tflite_models
from support.checks import assert_like_onnx_runtime, assert_same, on_qnn
from support.onnx_models import encoded, model, node, value


def test_both_entry_points_print_only_the_report():
    for command in (
        [Path(sys.executable).with_name("npuasync")],
        [sys.executable, "-m", "npuasync"],
    ):
        done = subprocess.run([*command, "devices", "--json"], capture_output=True, check=True)
        assert "cpu" in [device["id"] for device in json.loads(done.stdout)["devices"]]
        assert done.stderr == b""


def test_devices_says_what_was_looked_for_and_where(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path))
    status, output, _ = cli("devices")
    assert status == 0
    reason = output.split("qnn:cpu: absent\n")[1].splitlines()[0]
    for words in ("libQnnCpu.so", "onnxruntime_qnn", f"{tmp_path}/lib", "NPUASYNC_QNN_LIBRARY"):
        assert words in reason


@pytest.mark.parametrize("assignment", ["x=a=b.npy", "a=b.npy"])
def test_run_reads_and_writes_arrays(cli, mlp_bytes, assignment):
    x = np.random.default_rng(0).normal(size=(3, 64)).astype("f")
    np.save("a=b.npy", np.asfortranarray(x, ">f8"))
    status, output, _ = cli("run", "mlp.onnx", "--input", assignment, "--output", "out.npz")
    assert status == 0
    assert "ran on cpu" in output
    with np.load("out.npz") as saved:
        assert_same(saved, oracles.run_onnx(mlp_bytes, {"x": x}))


def test_run_generates_the_missing_inputs_to_fit_the_given_ones(cli):
    ends = [value(name, ["rows", "length"], "int64") for name in "aby"]
    Path("add").write_bytes(encoded([node("Add", ["a", "b"], ["y"])], ends[:2], ends[2:]))
    np.save("a.npy", np.zeros((2, 5), int))
    report = json.loads(cli("run", "add", "--input", "a=a.npy", "--json")[1])
    assert [entry["generated"] for entry in report["inputs"]] == [False, True]
    assert report["outputs"] == [{"name": "y", "dtype": "int64", "shape": [2, 5]}]


def test_run_takes_a_signature_and_a_context_binary(cli, add_one):
    Path("two").write_bytes(tflite_models.two_signatures())
    assert "output divide: float32 (2,)" in cli("run", "two", "--graph", "divide")[1]
    assert "ran on qnn:htp" in cli("run", add_one, "--device", "qnn")[1]


def test_names_stay_text(cli):
    names = ["\x1b[2Jx", "../up", "/root", "file", "scope/y:0"]
    nodes = [node("Neg", ["x"], [name]) for name in names]
    Path("odd").write_bytes(encoded(nodes, [value("x", [1])], [value(name, [1]) for name in names]))
    assert r"output \x1b[2Jx" in cli("run", "odd", "--output", "out.npz")[1]
    with np.load("out.npz") as saved:
        assert saved.files == ["%1B%5B2Jx", "..%2Fup", "%2Froot", "file", "scope/y:0"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.onnx"], "No such file"),
        (["mlp.onnx", "--device", "tpu"], 'no device "tpu"'),
        (["mlp.onnx", "--input", "z=a.npy"], "names none of the inputs ['x']"),
        (["mlp.onnx", "--input", "x=mlp.onnx"], "not a numeric .npy file"),
        (["mlp.onnx", "--output", "absent/out.npz"], "No such file"),
    ],
)
def test_errors_are_one_line(cli, arguments, message):
    status, _, error = cli("run", *arguments)
    assert (status, error.count("\n")) == (1, 1)
    assert message in error


def test_run_reports_the_placement_and_warns_of_a_fallback(cli, emulator):
    Path("asinh").write_bytes(
        encoded([node("Asinh", ["x"], ["y"])], [value("x", [1])], [value("y", [1])])
    )
    status, output, error = cli("run", "asinh", "--device", "qnn", "--json")
    assert (status, json.loads(output)["placement"][0]["device"]) == (0, "cpu")
    assert error.startswith("npuasync: warning: 1 of 1 nodes run on the CPU")
    assert cli("run", "asinh", "--device", "qnn", "--no-fallback")[0] == 1
    assert cli("compile", "asinh", "--context-binary", "-o", "out")[0] == 1
    assert not Path("out").exists()


def test_compile_writes_a_file_for_a_named_chip(cli, emulator, mlp_bytes):
    np.save("x.npy", x := np.ones((4, 64), "f"))
    shapes = ["--shape", "x=1x64", "--shape", "x=4x64"]
    status, output, _ = cli(
        "compile", "mlp.onnx", "--soc-model", 57, *shapes, "--input", "x.npy", "-o", "out"
    )
    assert (status, "check: passed on the sample" in output) == (0, True)
    with on_qnn(Path("out"), cache=False) as session:
        assert_like_onnx_runtime(session, mlp_bytes, {"x": x})
        assert session.cache_state == "hit"


def test_compile_writes_a_context_binary_that_onnx_runtime_runs(cli, emulator, mlp_bytes):
    output = cli(
        "compile", "mlp.onnx", "--shape", "x=2x64", "--context-binary", "-o", "out.bin", "--json"
    )[1]
    assert json.loads(output)["bytes"] == Path("out.bin").stat().st_size
    attributes = {
        "ep_cache_context": Path("out.bin").read_bytes(),
        "source": "QNNExecutionProvider",
    }
    context = node(
        "EPContext", ["x"], ["y"], "model", domain="com.microsoft", embed_mode=1, **attributes
    )
    wrapped = model([context], [value("x", [2, 64])], [value("y", [2, 10])])
    wrapped.opset_import.add(domain="com.microsoft", version=1)
    inputs = {"x": np.ones((2, 64), "f")}
    expected = oracles.run_session(oracles.qnn_session(wrapped.SerializeToString()), inputs)
    assert_same(expected, oracles.run_onnx(mlp_bytes, inputs), 0.01)
    with on_qnn(Path("out.bin")) as session:
        assert_same(session.run_sync(inputs), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "out"], "needs --shape: 'x' ('rows', 64)"),
        (["-o", "mlp.onnx"], "would replace the model"),
        (["-o", "out", "--shape", "x=1x65"], "(1, 65)"),
        (["-o", "out", "--soc-model", "0"], "soc_model must be from 1"),
    ],
)
def test_compile_refuses(cli, emulator, arguments, message):
    status, _, error = cli("compile", "mlp.onnx", *arguments)
    assert (status, message in error, Path("out").exists()) == (1, True, False)


def test_verify_fails_with_the_device(cli, shim):
    assert cli("verify", "mlp.onnx", "--shape", "x=2x64")[0] == 0
    shim["tanh_for.Relu"] = 1
    status, output, _ = cli("verify", "mlp.onnx", "--json")
    report = json.loads(output)
    assert (status, report["ok"], report["first_divergence"]["op"]) == (1, False, "Relu")
    assert report["outputs"][0]["error"] > 0.1
