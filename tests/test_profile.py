"""Spans of each request, and their trace."""

import json

import numpy as np
import pytest

import npuasync

from support import onnx_models
from support.checks import assert_like_onnx_runtime, on_npu, on_qnn

X = np.ones((1, 64), "f")


def of_kind(profile, kind):
    return [span for span in profile.spans if span.kind == kind]


def holds(outer, inner):
    return outer.start - 1e-9 <= inner.start <= outer.start + outer.duration - inner.duration + 1e-9


def test_only_the_requests_of_the_block_are_recorded(mlp):
    mlp.run_sync(X)
    with mlp.profile() as profile:
        for _ in range(3):
            mlp.run_sync(X)
        with pytest.raises(RuntimeError, match="already"), mlp.profile():
            pass
    mlp.run_sync(X)
    for kind in ("queue", "run", "execute"):
        assert [span.requests for span in of_kind(profile, kind)] == [(2,), (3,), (4,)]
    assert all(map(holds, of_kind(profile, "run"), of_kind(profile, "execute"), strict=True))


def test_a_batch_names_its_requests_and_its_copies(shim):
    session = on_qnn(onnx_models.mlp(), batching=npuasync.Batching(4), shapes={"x": (4, 64)})
    with session, session.profile() as profile:
        with shim.holding():
            futures = [session.submit(X) for _ in range(9)]
        for future in futures:
            future.result()
    runs = of_kind(profile, "run")
    assert len({it for run in runs for it in run.requests}) == len(of_kind(profile, "queue")) == 9
    batch = max(runs, key=lambda run: len(run.requests))
    assert len(batch.requests) == 4
    assert any(holds(batch, copy) for copy in of_kind(profile, "copy"))


def test_each_partition_has_a_span(npu):
    model = onnx_models.two_parts().SerializeToString()
    with pytest.warns(npuasync.FallbackWarning):
        session = on_npu(model, npu, fallback=True)
    with session, session.profile() as profile:
        assert_like_onnx_runtime(session, model, {"x": np.eye(16, dtype="f")[None] / 2})
    [execute], (first, second) = of_kind(profile, "execute"), of_kind(profile, "partition")
    assert (npu in first.name, "cpu" in second.name) == (True, True)
    assert (holds(execute, first), holds(execute, second)) == (True, True)


def test_qnn_tells_of_its_nodes(shim):
    with on_qnn(onnx_models.mlp(rows=1)) as session, session.profile() as profile:
        assert_like_onnx_runtime(session, onnx_models.mlp(), {"x": X})
    [execute], nodes = of_kind(profile, "execute"), of_kind(profile, "node")
    for step in onnx_models.mlp().graph.node:
        assert any(f"_{step.output[0]}:" in it.name for it in nodes)
    assert all(holds(execute, it) and it.cycles is not None for it in nodes)


def test_the_trace_has_every_span(mlp, tmp_path):
    with mlp.profile() as profile:
        for future in [mlp.submit(X) for _ in range(20)]:
            future.result()
    profile.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    begun, ended, whole = ([it for it in events if it["ph"] == phase] for phase in "beX")
    assert sorted(it["id"] for it in begun) == sorted(it["id"] for it in ended) == [*range(1, 21)]
    assert len(begun) + len(whole) == len(profile.spans)
