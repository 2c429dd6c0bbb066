"""Streams carry state, each its own."""

import anyio
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import npuasync

from support import oracles, tflite_models
from support.batched_models import lstm
from support.checks import assert_same, on_qnn, public_model, row
from support.onnx_models import encoded, node, value
from support.waiting import until

TOTAL = {"y": "total"}


def adder(rows=1, width=4):
    ends = [value(name, [rows, width], "int32") for name in ("x", "total", "y")]
    return encoded([node("Add", ["x", "total"], ["y"])], ends[:2], ends[2:])


def steps_of_the_interpreter(content, frames):
    runner = Interpreter(model_content=content)
    runner.allocate_tensors()
    (given,), (made,) = runner.get_input_details(), runner.get_output_details()
    for frame in frames:
        runner.set_tensor(given["index"], frame)
        runner.invoke()
        yield runner.get_tensor(made["index"])


@pytest.mark.anyio
@pytest.mark.parametrize("batching", [None, npuasync.Batching()])
async def test_concurrent_streams_do_not_see_each_other(batching):
    model, reference = lstm(), oracles.onnx_session(lstm())

    async def follow(seed):
        state = dict.fromkeys("hc", np.zeros((1, 1, 6), "f"))
        async with session.stream({"hn": "h", "cn": "c"}) as stream:
            for x in np.random.default_rng(seed).normal(size=(20, 2, 1, 3)).astype("f"):
                expected = oracles.run_session(reference, {"x": x, **state})
                state = {"h": expected["hn"], "c": expected["cn"]}
                outputs = await stream.run(x)
                assert_same(outputs, expected, 1e-4)
                outputs["hn"][:] = np.nan
            assert_same(stream.state, state, 1e-4)

    async with (
        await npuasync.compile(model, batching=batching) as session,
        anyio.create_task_group() as group,
    ):
        for seed in range(8):
            group.start_soon(follow, seed)


@pytest.mark.filterwarnings("ignore::npuasync.FallbackWarning")
def test_interleaved_streams_of_an_lstm_match_the_interpreter(device):
    path = public_model("dtln_lstm_int8.tflite")
    clips = np.random.default_rng(0).integers(-128, -60, (2, 12, 1, 1, 257), "int8")
    expected = [list(steps_of_the_interpreter(path.read_bytes(), clip)) for clip in clips]
    with (
        npuasync.compile_sync(path, device=device) as session,
        session.stream() as left,
        session.stream() as right,
    ):
        (spec,) = session.outputs
        for step in range(12):
            for clip, stream in enumerate([left, right]):
                found = stream.run_sync(clips[clip, step])[spec.name]
                error = oracles.error_of(found, expected[clip][step], spec.quantization)
                assert error <= (0 if device == "cpu" else 0.02)
            fresh = session.run_sync(clips[0, step])[spec.name]
        # A plain run has no state, and that makes a difference.
        assert oracles.error_of(fresh, expected[0][-1], spec.quantization) > 0.1


@pytest.mark.filterwarnings("ignore::npuasync.FallbackWarning")
def test_a_step_that_times_out_in_the_driver_leaves_the_variables(shim):
    path = public_model("dtln_lstm_int8.tflite")
    clip = np.random.default_rng(0).integers(-128, -60, (3, 1, 1, 257), "int8")
    *_, expected = steps_of_the_interpreter(path.read_bytes(), clip[[0, 2]])
    with on_qnn(path, fallback=True) as session, session.stream() as stream:
        stream.run_sync(clip[0])
        with shim.holding(), pytest.raises(TimeoutError):
            stream.run_sync(clip[1], timeout=0.1)
        (found,) = stream.run_sync(clip[2]).values()
    assert oracles.error_of(found, expected, session.outputs[0].quantization) <= 0.02


def test_resource_variables_are_carried():
    with (
        npuasync.compile_sync(tflite_models.running_total(False)) as session,
        session.stream() as left,
        session.stream() as right,
    ):
        found = [it.run_sync([x])["y"][0] for x in (1, 2, 3) for it in (left, right, session)]
    assert found == [11, 11, 11, 13, 13, 12, 16, 16, 13]


@pytest.mark.anyio
async def test_a_failed_or_cancelled_step_changes_nothing(shim):
    async with await npuasync.compile(adder(), device="qnn") as session:
        async with session.stream(TOTAL, initial={"total": row(10)}) as stream:
            with shim.holding():
                async with anyio.create_task_group() as group:
                    group.start_soon(stream.run, row(100))
                    await shim.entered()
                    with pytest.raises(TimeoutError):
                        await stream.run(row(100), timeout=0.01)
                    group.cancel_scope.cancel()
            await until(lambda: shim["inside.graphExecute"] == 0)
            shim["error.graphExecute"] = 6004
            with pytest.raises(npuasync.DeviceError):
                await stream.run(row(100))
            shim["error.graphExecute"] = 0
            with pytest.raises(npuasync.InputError):
                await stream.run(row(100, 3))
            assert (await stream.run({"x": row(1)}))["y"][0, 0] == 11
        with pytest.raises(npuasync.ClosedError, match="stream"):
            await stream.run(row(1))


@pytest.mark.anyio
async def test_concurrent_steps_each_start_from_the_last():
    async with await npuasync.compile(adder()) as session, session.stream(TOTAL) as stream:
        async with anyio.create_task_group() as group:
            for number in range(20):
                group.start_soon(stream.run, row(number))
        assert stream.state["total"][0, 0] == sum(range(20))


def test_a_large_state_is_not_copied_and_cannot_be_changed():
    with npuasync.compile_sync(adder(width=100_000)) as session, session.stream(TOTAL) as stream:
        assert not stream.run_sync(row(1, 100_000))["y"].flags.writeable
        assert stream.run_sync(row(1, 100_000))["y"][0, -1] == 2
        # Each step copies its own integers, and none the state.
        assert session.stats().bytes_copied == 2 * row(1, 100_000).nbytes


def test_a_state_is_requantized_and_starts_at_a_real_zero():
    builder = tflite_models.Builder()
    x, total = (builder.input(name, [1], "int8") for name in ("x", "total"))
    y = builder.output("y", [1], "int8")
    for index, scale, zero_point in [(x, 1, 0), (total, 0.5, -20), (y, 1, 7)]:
        builder.graph.tensors[index].quantization = tflite_models.schema.QuantizationParametersT()
        vars(builder.graph.tensors[index].quantization).update(
            scale=[scale], zeroPoint=[zero_point]
        )
    builder.op("ADD", [x, total], [y], "AddOptions")
    with npuasync.compile_sync(builder.encode()) as session, session.stream(TOTAL) as stream:
        assert [stream.run_sync([5])["y"][0] - 7 for _ in range(3)] == [5, 10, 15]


@pytest.mark.parametrize(
    ("state", "initial", "inputs", "message"),
    [
        ({"total": "y"}, None, (), "'total' is none of the outputs"),
        ({"y": "z"}, None, (), "'z' is none of the inputs"),
        (TOTAL, {"x": row(1)}, (), r"`initial` has \['x'\]"),
        (TOTAL, None, (row(1), row(1)), r"takes the inputs \['x'\]"),
        (TOTAL, None, {"x": row(1), "total": row(1)}, "carries"),
    ],
)
def test_bad_state(state, initial, inputs, message):
    with (
        npuasync.compile_sync(adder()) as session,
        pytest.raises(npuasync.InputError, match=message),
    ):
        session.stream(state, initial).run_sync(inputs)
