"""The commands `inspect`, `bench`, `devices --check` and `cache`."""

import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support import onnx_models, self_test, tflite_models
from support.checks import assert_same, load_arrays
from support.onnx_models import encoded, node, value

BRIEFLY = ("--seconds", 0.02, "--callers", "1,8", "--batch", "1,4")


def report(cli, *arguments):
    status, output, errors = cli(*arguments, "--json")
    assert (status, errors) == (0, "")
    return json.loads(output)


def texts_of(picture):
    return " ".join(ElementTree.parse(picture).getroot().itertext())


def test_inspect_shows_tensors_and_operators(cli):
    nodes = [node("Relu", ["x"], ["a"]), node("Relu", ["a"], ["b"]), node("Neg", ["b"], ["y"])]
    Path("model").write_bytes(encoded(nodes, [value("x", ["n", 3])], [value("y", ["n", 3])]))
    status, output, _ = cli("inspect", "model")
    assert status == 0
    assert " ".join(output.split()) == (
        "input x float32 (n, 3) output y float32 (n, 3) 3 nodes: Relu 2, Neg 1"
    )
    [graph] = report(cli, "inspect", "model")["graphs"]
    assert (graph["inputs"][0]["shape"], graph["operators"]) == (["n", 3], {"Relu": 2, "Neg": 1})


def test_inspect_lists_every_graph(cli, two_graphs):
    Path("model").write_bytes(tflite_models.two_signatures())
    for model, names in ("model", {"subtract", "divide"}), (two_graphs[0], set(two_graphs[1])):
        assert {it["name"] for it in report(cli, "inspect", model)["graphs"]} == names
        status, _, errors = cli("inspect", model, "--picture", "p.svg")
        assert (status, errors.count("\n"), "--graph" in errors) == (1, 1, True)


def test_inspect_places_and_draws_with_names_as_text(cli, nnrt_sim):
    name = "$\\frac<b>\x1b[2J$"
    Path(name).write_bytes(onnx_models.two_parts(name).SerializeToString())
    status, output, errors = cli("inspect", name, "--device", "nnrt", "--picture", "p.svg")
    assert (status, errors, "\x1b" in output) == (0, "", False)
    [graph] = report(cli, "inspect", name, "--device", "nnrt")["graphs"]
    on_npu, on_cpu = graph["placement"]
    assert (on_npu["device"], on_cpu["device"]) == ("nnrt:sim-npu", "cpu")
    assert on_cpu["nodes"][0]["reason"] in output
    for words in ("nnrt:sim-npu", "MatMul", "Det", "\\frac<b>"):
        assert words in texts_of("p.svg")


def test_bench_sweeps_each_device_beside_the_cpu(cli, nnrt_sim):
    files = ("--plot", "p.svg", "--trace", "t.json")
    found = report(cli, "bench", "mlp.onnx", "--device", "nnrt", *BRIEFLY, *files)
    assert {(it["ran_on"], it["batch"], it["callers"]) for it in found["points"]} == {
        (device, batch, callers)
        for device in ("nnrt:sim-npu", "cpu")
        for batch in (1, 4)
        for callers in (1, 8)
    }
    most = max(it["per_second"] for it in found["points"])
    assert found["best"]["throughput"]["per_second"] > 0.9 * most
    assert found["emulated"] == ["nnrt:sim-npu"]
    assert "nnrt, batch 4" in texts_of("p.svg")
    assert "execute" in {it["cat"] for it in json.loads(Path("t.json").read_text())["traceEvents"]}


def test_bench_skips_batches_that_the_model_cannot_take(cli):
    nodes = [node("Softmax", ["x"], ["y"], axis=0)]
    Path("model").write_bytes(encoded(nodes, [value("x", ["n", 3])], [value("y", ["n", 3])]))
    status, output, _ = cli("bench", "model", *BRIEFLY)
    assert status == 0
    assert "skipped cpu, batch 4" in output
    assert 'for throughput: device="cpu", with' in output


@pytest.mark.parametrize("command", ["inspect", "bench"])
@pytest.mark.parametrize("model", ["absent", "empty"])
def test_an_error_is_one_line(cli, command, model):
    Path("empty").touch()
    status, output, errors = cli(command, model)
    assert (status, output, errors.count("\n"), model in errors) == (1, "", 1, True)


def test_progress_shows_only_on_a_terminal(cli):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "npuasync", "bench", "mlp.onnx", "--json", *map(str, BRIEFLY)]
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    )
    shown = os.read(ours, 1 << 16)
    os.close(ours), os.close(theirs)
    assert b"timing" in shown
    assert len(json.loads(done.stdout)["points"]) == 4


def test_a_command_that_is_kept_waiting_shows_what_it_does(cli):
    os.mkfifo("x.npy")
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "npuasync", "run", "mlp.onnx", "--input", "x.npy"]
    # A job in the background inherits an ignored SIGINT.
    command = ["env", "--default-signal=INT", "TERM=xterm", *command]
    with subprocess.Popen(command, stderr=theirs) as running:
        os.close(theirs)
        shown = b""
        while b"running mlp.onnx" not in shown:
            shown += os.read(ours, 1 << 16)
        running.send_signal(signal.SIGINT)
    os.close(ours)
    assert running.returncode == 130


def test_every_device_passes_its_check(cli, emulator, sim, nnrt_sim):
    checks = report(cli, "devices", "--check")["checks"]
    assert {"qnn:htp", "nnapi:sim-npu", "nnrt:sim-npu"} <= checks.keys()
    for device in ("qnn:htp", "nnapi:sim-npu", "nnrt:sim-npu"):
        assert [it["outcome"] for it in checks[device]] == ["ok"] * 32


def test_the_check_names_what_a_device_gets_wrong(cli, shim):
    shim["tanh_for.Sigmoid"] = 1
    status, output, _ = cli("devices", "--check")
    assert status == 1
    assert {line.split()[0] for line in output.splitlines() if "WRONG" in line} == {"LOGISTIC"}


def test_the_stored_cases_are_what_litert_computes():
    stored, made = load_arrays(self_test.FILE), dict(self_test.arrays())
    assert_same(stored, made, 1e-5)


def test_the_cache_is_listed_and_cleared(cli, nnrt_sim, cache_folder):
    assert report(cli, "cache")["entries"] == []
    Path("model").write_bytes(onnx_models.mlp(rows=1).SerializeToString())
    assert cli("run", "model", "--device", "nnrt")[0] == 0
    stored = {it.name: it.stat().st_size for it in cache_folder.glob("*.npucache")}
    listed = {it["name"]: it["bytes"] for it in report(cli, "cache")["entries"]}
    assert stored
    assert stored.items() <= listed.items()
    (cache_folder / "notes.txt").touch()
    status, output, _ = cli("cache", "clear")
    assert (status, "0 entries" in output) == (0, True)
    left = [it.name for it in cache_folder.rglob("*") if it.is_file() and it.stat().st_size]
    assert (left, (cache_folder / "notes.txt").exists()) == ([], True)
