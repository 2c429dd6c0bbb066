"""Requests share runs, and each still gets what ONNX Runtime or LiteRT gives it alone."""

import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import npuasync
from npuasync import Batching

from support import oracles, public_models, tflite_models
from support.batched_models import PAD, TABLE, counter, device_busy, encoder, lstm, sentence, single
from support.checks import assert_same, minilm_path, on_npu, output_of, public_model, row
from support.onnx_models import encoded, node, value
from support.oracles import FIXTURES
from support.waiting import until_sync

# Until the session closes, only a full batch runs.
PATIENT = 3600


def noise(*shape, seed=0):
    return np.random.default_rng([*shape, seed]).normal(size=shape).astype("f")


def run_together(model, requests, max_size=32, axes=None, **options):
    """Returns the futures, all done, and the session, which is closed."""
    batching = Batching(max_size, PATIENT, axes)
    with npuasync.compile_sync(model, batching=batching, workers=1, **options) as session:
        return [session.submit(inputs) for inputs in requests], session


def assert_as_alone(model, requests, futures, tolerance=1e-4, run=oracles.run_onnx):
    for inputs, future in zip(requests, futures, strict=True):
        assert_same(future.result(0), run(model, inputs), tolerance)


def test_rows_are_merged_and_parted(mlp_bytes):
    requests = [{"x": noise(rows, 64, seed=i)} for i, rows in enumerate([10, 2, 10, 0, 1])]
    futures, session = run_together(mlp_bytes, requests)
    assert_as_alone(mlp_bytes, requests, futures)
    assert session.stats().batch_sizes == {23: 1}
    assert session.batching == Batching(32, PATIENT, {"x": 0, "y": 0})
    outputs = [future.result()["y"] for future in futures]
    assert not any(np.shares_memory(outputs[0], other) for other in outputs[1:])


@pytest.mark.parametrize("names", [("time", "batch"), ("time", "lanes")])
def test_each_tensor_has_its_own_batch_axis(names):
    requests = [
        {"x": noise(4, rows, 3), "h": noise(1, rows, 6), "c": noise(1, rows, 6, seed=1)}
        for rows in (1, 3, 2)
    ]
    futures, session = run_together(lstm(names), requests)
    assert_as_alone(lstm(names), requests, futures)
    assert session.stats().batch_sizes == {6: 1}
    assert session.batching.axes == {"x": 1, "h": 1, "c": 1, "y": 2, "hn": 1, "cn": 1}


def test_the_limit_counts_rows_and_a_larger_request_is_split(driver):
    requests = [np.arange(rows * 4, dtype="int32").reshape(rows, 4) for rows in (3, 2, 19, 1)]
    options = {"device": driver.backend, "fallback": False}
    futures, session = run_together(counter(), requests, max_size=4, **options)
    for inputs, future in zip(requests, futures, strict=True):
        np.testing.assert_array_equal(future.result(0)["y"], inputs + 1)
    sizes = session.stats().batch_sizes
    assert (max(sizes), sum(rows * runs for rows, runs in sizes.items())) == (4, 25)
    # Sizes are rounded up to 1, 2 and 4, so that few are compiled.
    assert driver[f"calls.{driver.compile}"] <= 3 + 3 * (driver.backend == "nnrt")


@pytest.mark.parametrize("rows", [0, 1, 5])
def test_crops_go_through_a_classifier_of_one_row(rows):
    path = public_model("mobilenet_v1_025_uint8.tflite")
    crops = np.random.default_rng(0).integers(0, 256, (rows, 128, 128, 3), "uint8")
    with npuasync.compile_sync(path, batching=Batching()) as session:
        (scores,) = session.run_sync(crops[..., ::-1]).values()
    assert scores.shape == (rows, 1001)
    for crop, found in zip(crops[..., ::-1], scores, strict=True):
        (expected,) = oracles.run_tflite(path, {"input": crop[None]}).values()
        np.testing.assert_array_equal(found, expected[0])


def test_without_batching_the_error_names_it():
    with (
        npuasync.compile_sync(counter(1)) as session,
        pytest.raises(npuasync.InputError, match="batching=Batching"),
    ):
        session.run_sync(np.ones((3, 4), "int32"))


@pytest.mark.parametrize("kind", ["cpu", "qnn", "precompiled"])
def test_a_model_of_eight_rows_takes_any_number(kind, emulator, tmp_path):
    model = counter(8)
    if kind == "precompiled":
        model, kind = oracles.precompile(model, tmp_path / "model.onnx"), "qnn"
    requests = [np.arange(rows * 4, dtype="int32").reshape(rows, 4) for rows in (1, 2, 21)]
    futures, session = run_together(model, requests, device=kind)
    for inputs, future in zip(requests, futures, strict=True):
        np.testing.assert_array_equal(future.result(0)["y"], inputs + 1)
    assert session.stats().batch_sizes == {8: 3}


@pytest.mark.parametrize(
    "name", ["kws_dscnn_hybrid.tflite", "vww_mobilenet_int8.tflite", "yunet_n_dynamic.onnx"]
)
def test_a_public_model(name):
    path, entry = public_model(name), public_models.ENTRIES[name]
    requests = public_models.photograph_requests(entry, [entry["inputs"][0]["name"]])
    futures, session = run_together(path, requests)
    assert_as_alone(entry, requests, futures, run=public_models.run_engine)
    assert session.stats().batch_sizes == {2: 1}


def test_a_tflite_model_with_free_rows():
    model, requests = tflite_models.dense().encode(), [{"x": noise(n, 8)} for n in (1, 3)]
    assert_as_alone(model, requests, run_together(model, requests)[0], run=oracles.run_tflite)


def test_without_pad_only_equal_shapes_merge():
    requests = [sentence(length, seed=i) for i, length in enumerate([5, 6, 5, 6, 5])]
    futures, session = run_together(encoder(), requests)
    assert_as_alone(encoder(), requests, futures)
    assert session.stats().batch_sizes == {2: 1, 3: 1}


@pytest.mark.parametrize("size", [1, 4096])
def test_an_input_without_rows_is_shared_only_by_those_who_gave_the_same(size):
    inputs = [value("x", ["batch", size]), value("gain", [size])]
    model = encoded([node("Mul", ["x", "gain"], ["y"])], inputs, [value("y", None)])
    requests = [{"x": noise(1, size, seed=i), "gain": noise(size, seed=i % 2)} for i in range(5)]
    futures, session = run_together(model, requests)
    assert_as_alone(model, requests, futures)
    assert session.stats().batch_sizes == ({2: 1, 3: 1} if size == 1 else {1: 5})


def test_inputs_that_disagree_in_rows_run_alone():
    inputs = [value("query", [None, 4]), value("items", [None, 4])]
    model = encoded([node("Mul", ["query", "items"], ["y"])], inputs, [value("y", None)])
    requests = [{"query": noise(1, 4), "items": noise(rows, 4, seed=1)} for rows in (3, 1, 1)]
    assert_as_alone(model, requests, run_together(model, requests)[0])


def test_like_lengths_share_a_batch_and_outputs_are_cut_back():
    requests = [sentence(length) for length in (3, 60, 5, 58, 4, 62)]
    futures, session = run_together(encoder(), requests, pad=PAD)
    assert_as_alone(encoder(), requests, futures)
    assert session.stats().batch_sizes == {3: 2}


def test_minilm_gives_each_sentence_its_own_vectors():
    path = minilm_path()
    texts = [*public_models.SENTENCES, "Dogs bark.", "A dog barks at night."]
    requests = [public_models.minilm_request(text) for text in texts]
    futures, session = run_together(path, requests, pad=dict.fromkeys(requests[0], 0))
    reference = oracles.onnx_session(path)
    assert_as_alone(reference, requests, futures, run=oracles.run_session)
    assert max(session.stats().batch_sizes) == 3


VARIANTS = [{"ids": shape} for shape in [(1, 8), (4, 8), (2, 32)]]


def test_a_batch_takes_the_smallest_variant_that_holds_it(driver):
    with on_npu(
        encoder(), driver.backend, shapes=VARIANTS, pad=PAD, batching=Batching()
    ) as session:
        compiles = driver[f"calls.{driver.compile}"]
        requests = [sentence(n, seed=i) for i, n in enumerate([3, 20, 8, 1, 32, 7, 2, 9])]
        with device_busy(driver, session, sentence(1)):
            futures = [session.submit(inputs) for inputs in requests]
        for future in futures:
            future.result()
        assert_as_alone(encoder(), requests, futures, 0.03)
        # The last of the short ones fills a place beside the last long one.
        assert session.stats().batch_sizes in ({1: 1, 4: 1, 2: 2}, {1: 3, 4: 1, 2: 1})
        with pytest.raises(npuasync.InputError, match=r"\(1, 33\).*only.*\(1, 8\).*\(2, 32\)"):
            session.submit(sentence(33))
        long = sentence(12, rows=5)
        assert_same(session.run_sync(long), oracles.run_onnx(encoder(), long), 0.03)
        assert driver[f"calls.{driver.compile}"] == compiles


def test_pad_works_without_batching(npu):
    with on_npu(encoder(), npu, shapes=VARIANTS, pad=PAD) as session:
        for inputs in (sentence(3), sentence(8), sentence(5, rows=3), sentence(9)):
            assert_same(session.run_sync(inputs), oracles.run_onnx(encoder(), inputs), 0.03)
        with pytest.raises(npuasync.InputError, match="`shapes` has only"):
            session.run_sync(sentence(9, rows=3))
        assert session.batching is None


def test_an_output_that_grows_in_step_is_cut_back():
    nodes = [node("Tile", ["x", "k"], ["t"]), node("Flatten", ["t"], ["y"])]
    model = encoded(
        nodes, [value("x", ["batch", "length", 1])], [value("y", None)], {"k": [1, 1, 3]}
    )
    requests = [{"x": noise(1, length, 1)} for length in (4, 5)]
    futures, session = run_together(model, requests, pad={"x": 0})
    assert_as_alone(model, requests, futures)
    assert session.stats().batch_sizes == {2: 1}


def test_a_maximum_may_be_padded_with_minus_infinity():
    model = single("ReduceMax", ["batch", "length"], [1])
    requests = [{"x": -np.abs(noise(1, length))} for length in (2, 3)]
    assert_as_alone(model, requests, run_together(model, requests, pad={"x": -np.inf})[0])


def dynamically_quantized():
    nodes = [
        node("Sigmoid", ["x"], ["s"]),
        node("DynamicQuantizeLinear", ["s"], ["q", "scale", "zero"]),
        node("DequantizeLinear", ["q", "scale", "zero"], ["y"]),
    ]
    return encoded(nodes, [value("x", ["batch", 4])], [value("y", None)])


def mixing_only_past_a_threshold():
    """No trial run would notice."""
    nodes = [
        node("ReduceMax", ["x"], ["most"]),
        node("Greater", ["most", "limit"], ["is_past"]),
        node("Where", ["is_past", "most", "x"], ["y"]),
    ]
    return encoded(
        nodes, [value("x", ["batch", 4])], [value("y", None)], {"limit": np.float32(1e9)}
    )


def divided_by_its_rows():
    """No operator mixes rows."""
    nodes = [
        node("Shape", ["x"], ["rows"], end=1),
        node("Cast", ["rows"], ["count"], to=1),
        node("Div", ["x", "count"], ["y"]),
    ]
    return encoded(nodes, [value("x", ["batch", 4])], [value("y", None)])


def pairwise():
    nodes = [node("Transpose", ["x"], ["t"]), node("MatMul", ["x", "t"], ["y"])]
    return encoded(nodes, [value("x", ["batch", 4])], [value("y", None)])


def with_a_constant_output():
    nodes = [node("Neg", ["x"], ["y"]), node("Neg", ["table"], ["z"])]
    outputs = [value(name, None) for name in "yz"]
    return encoded(nodes, [value("x", ["batch", 4])], outputs, {"table": TABLE})


ROWS = ["batch", 4]
UNBATCHABLE = {
    "softmax": (single("Softmax", ROWS, axis=0), r"\(Softmax\) lets the rows of a batch affect"),
    "fixed softmax": (single("Softmax", [8, 4], axis=0), "Softmax"),
    "sum": (single("ReduceSum", ROWS, [0]), "ReduceSum"),
    "running sum": (single("CumSum", ROWS, np.int64(0)), "CumSum"),
    "reversed": (single("Slice", ROWS, [-1], [-99], [0], [-1]), "Slice"),
    "product": (single("ReduceProd", ROWS, [0]), "ReduceProd"),
    "selection": (single("Unique", ROWS), "Unique.*depends on the data"),
    "random": (single("RandomUniformLike", ROWS), "not known to keep"),
    "pairwise": (pairwise(), "MatMul"),
    "dynamic quantization": (dynamically_quantized(), "largest value of the whole batch"),
    "threshold": (mixing_only_past_a_threshold(), "ReduceMax"),
    "row count": (divided_by_its_rows(), 'in a trial run, other rows changed its output "y"'),
    "constant output": (with_a_constant_output(), 'output "z" has no batch axis'),
    "flat output": (single("Reshape", ROWS, [-1]), 'output "y" has no batch axis'),
    "squeezed": (single("Squeeze", [1, 4], [0]), 'output "y" has no batch axis'),
    "scalar": (single("Neg", []), "no input has a batch axis"),
    "no rank": (single("Neg", None), "need a `sample`"),
}


@pytest.mark.parametrize(("model", "reason"), UNBATCHABLE.values(), ids=UNBATCHABLE)
def test_a_model_whose_rows_meet_is_refused(model, reason):
    with pytest.raises(npuasync.UnsupportedError, match=reason):
        npuasync.compile_sync(model, batching=Batching())


def test_a_precompiled_model_whose_rows_meet_is_refused(emulator, tmp_path):
    model = single("Softmax", [8, 4], output_shape=[8, 4], axis=0)
    with pytest.raises(npuasync.UnsupportedError, match="other rows changed"):
        npuasync.compile_sync(oracles.precompile(model, tmp_path / "m.onnx"), batching=Batching())


LENGTHS = ["batch", "length"]
UNPADDABLE = {
    "no mask": (encoder(masked=False), PAD, 'padding changed its output "sum"'),
    "wrong fill": (encoder(), {"ids": 1, "mask": 1}, "padding changed"),
    "half the inputs": (encoder(), {"ids": 0}, '"mask" is as long as "ids"'),
    "maximum": (single("ReduceMax", LENGTHS, [1]), {"x": 0}, "padding changed"),
    "softmax": (single("Softmax", LENGTHS), {"x": 0}, "padding changed"),
    "stride": (single("Slice", LENGTHS, [0], [9999], [1], [2]), {"x": 0}, "grow in step"),
    "never finite": (single("Div", LENGTHS, np.float32(0)), {"x": 0}, "no finite results"),
    "fixed": (counter(1), {"x": 0}, "no free dimension"),
}


@pytest.mark.parametrize("batching", [None, Batching()])
@pytest.mark.parametrize(("model", "pad", "reason"), UNPADDABLE.values(), ids=UNPADDABLE)
def test_a_model_that_padding_would_change_is_refused(model, pad, reason, batching):
    if batching is None and reason.startswith('"mask"'):
        reason = "needs a value in `pad`"
    with pytest.raises(npuasync.UnsupportedError, match=reason):
        npuasync.compile_sync(model, pad=pad, batching=batching)


def test_a_sample_and_named_axes_fill_in_what_the_model_leaves_open():
    model, requests = single("Neg", None), [{"x": noise(3, rows)} for rows in (1, 2)]
    futures, session = run_together(model, requests, axes={"x": 1}, sample=requests[0])
    assert_as_alone(model, requests, futures)
    assert session.stats().batch_sizes == {3: 1}


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: {"batching": Batching(0)}, ValueError, "max_size must be from 1"),
        (lambda: {"batching": Batching(max_wait=float("nan"))}, ValueError, "max_wait"),
        (lambda: {"batching": True}, TypeError, "a Batching"),
        (lambda: {"batching": Batching(axes={"z": 0})}, npuasync.InputError, 'output "z"'),
        (lambda: {"batching": Batching(axes={"ids": 2})}, npuasync.InputError, "an axis 2"),
        (lambda: {"pad": ["ids"]}, TypeError, "a mapping"),
        (lambda: {"pad": {"z": 0}}, npuasync.InputError, '"z" is unknown'),
        (lambda: {"pad": {"ids": 0.5}}, npuasync.InputError, "cannot hold 0.5"),
        (lambda: {"pad": {"ids": 2**31}}, npuasync.InputError, "cannot hold"),
    ],
)
def test_bad_options(make, kind, message):
    with pytest.raises(kind, match=message):
        npuasync.compile_sync(encoder(), **make())


def test_one_bad_request_fails_alone(device):
    options = {"device": device, "pad": PAD}
    if device != "cpu":
        options["shapes"] = VARIANTS
    requests = [sentence(5, seed=seed) for seed in range(7)]
    requests[2]["ids"][0, 3] = len(TABLE)
    futures, session = run_together(encoder(), requests, **options)
    with pytest.raises(npuasync.InputError, match="out of"):
        futures.pop(2).result(0)
    assert_as_alone(encoder(), requests[:2] + requests[3:], futures, 0.03)
    assert (session.stats().completed, session.stats().failed) == (6, 1)


def test_a_request_that_needs_the_cpu_goes_there_alone(emulator, mlp_bytes):
    usual, huge = {"x": noise(1, 64)}, {"x": noise(1, 64) * 1e6}
    options = {"device": "qnn", "shapes": {"x": (2, 64)}}
    alone = run_together(mlp_bytes, [usual], **options)[0][0].result(0)
    futures, _ = run_together(mlp_bytes, [usual, huge], **options)
    with pytest.warns(npuasync.FallbackWarning):
        assert_same(futures[0].result(0), alone)
    assert (
        oracles.error_of(futures[1].result(0)["y"], oracles.run_onnx(mlp_bytes, huge)["y"]) < 1e-4
    )


def test_cancelling_one_leaves_the_others_whole(driver):
    with on_npu(counter(4), driver.backend, batching=Batching(4, PATIENT)) as session:
        with driver.holding():
            futures = [session.submit(row(number)) for number in range(4)]
            split = session.submit(np.zeros((40, 4), "int32"))
            until_sync(lambda: session.stats().running >= 4)
            assert futures.pop(1).cancel()
            assert split.cancel()
        assert [future.result()["y"][0, 0] for future in futures] == [1, 3, 4]
    assert session.stats().batch_sizes == {4: 1}


def test_with_half_of_many_requests_cancelled_the_rest_are_right():
    chance = random.Random(0)
    with npuasync.compile_sync(counter(), batching=Batching(), max_queue=10_000) as session:
        futures, cancelled = [], set()
        for number in range(10_000):
            futures.append(session.submit(row(number)))
            victim = max(number - chance.randrange(8), 0)
            if chance.random() < 0.5 and futures[victim].cancel():
                cancelled.add(victim)
    for number, future in enumerate(futures):
        assert (
            future.cancelled() if number in cancelled else future.result(0)["y"][0, 0] == number + 1
        )
    assert (session.stats().cancelled, session.stats().completed) == (
        len(cancelled),
        10_000 - len(cancelled),
    )


def test_a_lone_request_waits_only_as_long_as_it_may():
    with npuasync.compile_sync(counter(), batching=Batching()) as session:
        assert session.run_sync(row(1))["y"][0, 0] == 2
    with npuasync.compile_sync(counter(), batching=Batching(max_wait=0.02)) as session:
        session.run_sync(row(1))
        assert session.stats().queue_time.max >= 0.02
    with npuasync.compile_sync(counter(), batching=Batching(2, PATIENT)) as session:
        assert session.run_sync(row(1), timeout=0.3)["y"][0, 0] == 2
        first = session.submit(row(1))
        session.run_sync(row(2))
        assert first.result()["y"][0, 0] == 2


def test_an_export_keeps_batching_and_needs_no_study(nnapi, tmp_path, monkeypatch):
    options = {"shapes": VARIANTS, "pad": PAD, "batching": Batching(4)}
    with on_npu(encoder(), "nnapi", **options) as session:
        session.export_sync(tmp_path / "model")
    monkeypatch.setenv("NPUASYNC_ORT_LIBRARY", str(tmp_path / "absent"))
    with npuasync.compile_sync(tmp_path / "model", device="nnapi", cache=False) as restored:
        inputs = sentence(5, rows=6)
        assert_same(restored.run_sync(inputs), oracles.run_onnx(encoder(), inputs), 1e-4)
        assert restored.batching == session.batching


def test_a_stored_export_with_batching():
    path = FIXTURES / "version1-batching.npuasync"
    with npuasync.compile_sync(path) as session:
        futures = [session.submit(sentence(length)) for length in (4, 5)]
    assert_as_alone(encoder(), [sentence(4), sentence(5)], futures)
    assert session.stats().batch_sizes == {2: 1}


REQUESTS = st.lists(
    st.tuples(
        st.integers(0, 9),
        st.integers(1, 34),
        st.integers(-1, 2),
        st.sampled_from(["plain", "plain", "plain", "bad", "cancelled", "expired", "hurried"]),
    ),
    max_size=40,
)


@pytest.mark.parametrize("device", ["cpu", "nnapi"])
def test_every_request_ends_once_with_its_own_outcome(device, sim):
    reference = oracles.onnx_session(encoder())
    sim["delay_us.Execution_burstCompute"] = 100

    @settings(max_examples=60, suppress_health_check=list(HealthCheck))
    @given(REQUESTS, st.integers(1, 8), st.sampled_from([0, 0.001, PATIENT]))
    def check(plans, max_size, max_wait):
        options = {"shapes": VARIANTS, "pad": PAD, "batching": Batching(max_size, max_wait)}
        accepted, refused = [], 0
        with npuasync.compile_sync(encoder(), device=device, **options) as session:
            for seed, (rows, length, priority, fate) in enumerate(plans):
                inputs = sentence(length, rows, seed)
                inputs["ids"][-1:, -1] += len(TABLE) * (fate == "bad")
                timeout = {"expired": 0, "hurried": 0.0005}.get(fate)
                try:
                    future = session.submit(inputs, priority=priority, timeout=timeout)
                except npuasync.InputError:
                    assert (device, length > 32) == ("nnapi", True)
                    refused += 1
                    continue
                accepted.append((inputs, fate if rows or fate != "bad" else "plain", future))
                if len(accepted) > 2 and accepted[-3][1] == "cancelled":
                    accepted[-3][2].cancel()
        outcomes = Counter()
        for inputs, fate, future in accepted:
            error = "cancelled" if future.cancelled() else type(future.exception(0))
            outcomes[error] += 1
            assert (
                error
                in {
                    "plain": [type(None)],
                    "bad": [npuasync.InputError],
                    "cancelled": [type(None), "cancelled"],
                    "expired": [TimeoutError],
                    "hurried": [type(None), TimeoutError],
                }[fate]
            )
            if error is type(None) and inputs["ids"].size:
                assert_same(future.result(), oracles.run_session(reference, inputs), 1e-4)
        stats = session.stats()
        counted = [stats.completed, stats.failed, stats.cancelled, stats.timed_out]
        assert counted == [
            outcomes[it] for it in (type(None), npuasync.InputError, "cancelled", TimeoutError)
        ]
        assert (stats.invalid, stats.queued, stats.running) == (refused, 0, 0)
        assert max(stats.batch_sizes, default=0) <= max_size

    check()


def test_a_buffer_without_a_batch_axis_never_passes_for_another_requests_value():
    """In a new process, as its requests' buffers are told apart by a count from 0."""
    ends = [value("x", ["rows", 1], "int64"), value("k", [1], "int64")]
    model = encoded([node("Add", ["x", "k"], ["y"])], ends, [value("y", ["rows", 1], "int64")])
    script = """
        import asyncio, sys, npuasync
        async def main():
            batching = npuasync.Batching(max_wait=3600)
            async with await npuasync.compile(bytes.fromhex(sys.argv[1]), batching=batching) as it:
                (buffer := it.buffer("k")).numpy()[:] = 7
                runs = asyncio.gather(*(it.run(([[0]], k)) for k in ([0], [1], [2], buffer)))
                await asyncio.sleep(0)
            print([outputs["y"].item() for outputs in await runs])
        asyncio.run(main())
    """
    assert output_of(script, model.hex()) == "[0, 1, 2, 7]\n"
