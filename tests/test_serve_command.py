"""`npuasync serve` as a process."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support import cluster, onnx_models
from support.serving import Client, answer_of, request
from support.waiting import until_sync

SERVE = [sys.executable, "-m", "npuasync", "serve", "--port", "0"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch, mlp_bytes):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NPUASYNC_TOKEN", raising=False)
    Path("add.onnx").write_bytes(onnx_models.add_one().SerializeToString())
    Path("mlp.v2.onnx").write_bytes(mlp_bytes)


@contextlib.contextmanager
def started(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell's background jobs inherit an ignored Ctrl-C.
    command = ["env", "--default-signal=INT", *SERVE, *arguments]
    with subprocess.Popen(command, **pipes) as process:
        try:
            port = re.fullmatch(r"listening on http://127.0.0.1:(\d+)\n", process.stdout.readline())
            yield process, Client(int(port[1])).until_ready()
        finally:
            process.kill()


def test_models_are_named_by_their_stems_and_set_up_each_by_itself(sim):
    Path("etc").mkdir()
    Path("etc/models.toml").write_text(
        """
        ["mlp.v2"]
        device = "nnapi"
        shapes = [{ x = [4, 64] }]
        batching = { max_size = 4 }
        nnapi = { priority = "high" }

        [second]
        path = "../add.onnx"
        """
    )
    Path("token").write_text("s3cret\n")
    arguments = ["add.onnx", "mlp.v2.onnx", "--config", "etc/models.toml", "--token-file", "token"]
    with started(*arguments) as (process, client):
        lines = sorted(process.stdout.readline().split() for _ in range(3))
        assert [(it[0], it[-1]) for it in lines] == [
            ("add", "cpu"),
            ("mlp.v2", "nnapi:sim-npu"),
            ("second", "cpu"),
        ]
        body = {"inputs": [{"name": "x", "shape": [1, 64], "datatype": "FP32", "data": [0] * 64}]}
        assert client("/v2/models/mlp.v2/infer", body)[0] == 401
        assert client("/v2/models/mlp.v2/infer", body, authorization="Bearer s3cret")[0] == 200
        assert client("/v2/models/second/infer", request(), authorization="Bearer s3cret")[0] == 200


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_drains_what_was_accepted(sent, status):
    """The requests wait for a fuller batch, and so are still queued when the signal comes."""
    body = {"inputs": [{"name": "x", "shape": [1, 64], "datatype": "FP32", "data": [0] * 64}]}
    with started("mlp.v2.onnx", "--batch", "32", "--max-wait", "1.5") as (process, client):
        waiting = [client.send("/v2/models/mlp.v2/infer", body) for _ in range(5)]
        until_sync(lambda: 'npuasync_queued{model="mlp.v2"} 5' in client("/metrics")[1])
        process.send_signal(sent)
        assert [answer_of(connection)[0] for connection in waiting] == [200] * 5
        assert (process.wait(20), process.stderr.read()) == (status, "")


def test_the_drain_is_bounded():
    body = {"inputs": [{"name": "x", "shape": [1, 64], "datatype": "FP32", "data": [0] * 64}]}
    arguments = "mlp.v2.onnx", "--batch", "32", "--max-wait", "4", "--drain", "1"
    with started(*arguments) as (process, client):
        waiting = client.send("/v2/models/mlp.v2/infer", body)
        until_sync(lambda: 'npuasync_queued{model="mlp.v2"} 1' in client("/metrics")[1])
        process.terminate()
        assert (waiting.getresponse().status, process.wait(20)) == (500, 0)
        waiting.close()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a model"),
        (["absent.onnx"], "'absent' failed to load: .*No such file"),
        (["add.onnx", "other/add.tflite"], "two models would be named 'add'"),
        (["add.onnx", "--host", "0.0.0.0"], "needs a token"),
        (["add.onnx", "--device", "tpu"], "no device"),
        (["add.onnx", "--config", "typo.toml"], "'add'.*unexpected keyword argument 'devise'"),
        (["--config", "typo.toml"], "'add' has no path"),
    ],
)
def test_what_cannot_be_served_ends_with_one_line(arguments, message):
    Path("typo.toml").write_text("[add]\ndevise = 'cpu'")
    done = subprocess.run([*SERVE, *arguments], capture_output=True, text=True, timeout=30)
    assert done.returncode == 1
    assert re.fullmatch(f"npuasync: .*{message}.*\n", done.stderr)


def test_a_port_that_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [*SERVE, "add.onnx", "--port", str(taken.getsockname()[1])]
        done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert (done.returncode, "already in use" in done.stderr) == (1, True)


@pytest.mark.parametrize(
    ("flags", "variables"), [(["--no-auth"], {}), ([], {"NPUASYNC_TOKEN": "t"})]
)
def test_another_address_with_a_token_or_the_flag(flags, variables):
    if reason := cluster.why_not():
        pytest.skip(f"a network namespace with only loopback cannot be made: {reason}")
    command = [*cluster.ISOLATED, *SERVE, "add.onnx", "--host", "0.0.0.0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | variables) as process:
        lines = [process.stdout.readline() for _ in range(2)]
        process.kill()
    assert re.match(rb"listening on http://0.0.0.0:\d+\nadd is ready on cpu", b"".join(lines))
