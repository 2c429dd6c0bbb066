"""TFLite on LiteRT's C API, against its Python `Interpreter`."""

import ctypes
import mmap

import numpy as np
import psutil
import pytest

import npuasync

from support import oracles, tflite_models
from support.checks import assert_same, output_of, public_model
from support.tflite_models import Builder, unary

X = np.random.default_rng(0).normal(size=(300, 8)).astype("f")


def assert_runs_match(model, requests, **options):
    with npuasync.compile_sync(model, **options) as session:
        for inputs in requests:
            expected = oracles.run_tflite(model, inputs, options.get("graph"))
            assert_same(session.run_sync(inputs), expected)
        return session


def test_inputs_are_resized():
    model = tflite_models.dense().encode()
    session = assert_runs_match(model, [{"x": X[:rows]} for rows in (1, 300, 4, 4, 1)])
    assert [spec.shape for spec in session.inputs + session.outputs] == [(None, 8), (None, 3)]


def test_zero_rows_give_empty_outputs():
    with npuasync.compile_sync(tflite_models.dense().encode()) as session:
        assert_same(session.run_sync(X[:0]), {"y": np.zeros((0, 3), "f")})
        assert session.run_sync(X[:2])["y"].shape == (2, 3)


def test_a_size_that_the_model_cannot_take_is_the_callers_error():
    b = Builder()
    pairs = b.constant(np.int32([-1, 2]))
    b.op("RESHAPE", [b.input("x", [None]), pairs], [b.output("y", [None, 2])])
    with npuasync.compile_sync(b.encode()) as session:
        for _ in range(2):
            with pytest.raises(npuasync.InputError, match=r"cannot run on shapes \(3,\)"):
                session.run_sync([1, 2, 3])
            assert session.run_sync([1, 2, 3, 4])["y"].tolist() == [[1, 2], [3, 4]]


def test_signatures_are_chosen_by_graph_and_name_the_tensors():
    model, inputs = tflite_models.two_signatures(), {"b_left": X[0, :2], "a_right": X[1, :2]}
    for key in ("subtract", "divide"):
        session = assert_runs_match(model, [inputs], graph=key)
        assert [spec.name for spec in session.inputs + session.outputs] == [*inputs, key]
    with pytest.raises(npuasync.ModelError, match=r'2 signatures.*\["subtract", "divide"\]'):
        npuasync.compile_sync(model)
    with pytest.raises(npuasync.ModelError, match='no signature named "add"'):
        npuasync.compile_sync(model, graph="add")


@pytest.mark.parametrize("dtype", [*tflite_models.DTYPES, "complex64"])
def test_an_output_sized_at_run_time_is_written(dtype):
    b = Builder()
    inputs = [b.input("x", [6], dtype), b.input("shape", [2], "int32")]
    b.op("RESHAPE", inputs, [b.output("y", [None, None], dtype)])
    x = np.arange(6).astype(dtype)
    with npuasync.compile_sync(b.encode()) as session:
        for shape in ([2, 3], [6, 1], [3, 2]):
            x = np.roll(x, 1)
            assert_same(session.run_sync((x, shape)), {"y": x.reshape(shape)})


@pytest.mark.parametrize("delegated", [0, 5])
def test_outputs_whose_size_depends_on_the_data(delegated):
    """Operators that XNNPACK takes over mislead LiteRT's own check of the buffers' sizes."""
    b = Builder()
    last = b.input("x", [1])
    for _ in range(delegated):
        b.op("ABS", [last], [last := b.tensor("", [1])])
    b.op("ABS", [last], [b.output("y", [1])])
    for name in "ab":
        b.op("WHERE", [b.input(name, [2400], "bool")], [b.output(f"in_{name}", [None, 1], "int64")])
    limits = (3, 0, 9, -9, 1)
    masks = [{"a": X.ravel() > limit, "b": X.ravel() < limit} for limit in limits]
    with npuasync.compile_sync(b.encode()) as session:
        for mask in masks:
            expected = {f"in_{name}": np.argwhere(mask[name]) for name in mask}
            assert_same(session.run_sync(mask | {"x": [-1]}), expected | {"y": np.float32([1])})


def test_outputs_that_are_inputs_constants_or_unnamed():
    b = Builder()
    x, table = b.input("x", [8]), np.arange(5000, dtype="f")
    b.op("SHAPE", [x], [b.output("", [1], "int32")], "ShapeOptions", outType=2)
    b.graph.outputs += [x, b.constant(table), x]
    expected = {"output_0": np.int32([8]), "x": X[0], "constant": table, "x_3": X[0]}
    with npuasync.compile_sync(b.encode()) as session:
        for _ in range(3):
            assert_same(session.run_sync(X[0]), expected)


def test_output_shapes_come_from_the_compiled_model():
    b = tflite_models.dense(rows=2)
    b.graph.tensors[b.graph.outputs[0]].shape = []
    assert assert_runs_match(b.encode(), [{"x": X[:2]}]).outputs[0].shape == (2, 3)


@pytest.mark.parametrize("name", ["dtln_lstm_int8.tflite", "mnist_lstm_f32.tflite"])
def test_variable_tensors_start_afresh_in_every_run(name):
    path = public_model(name)
    with npuasync.compile_sync(path) as session:
        (spec,) = session.inputs
    frames = [
        spec.quantize(np.random.default_rng(seed).random(spec.shape)) for seed in (0, 1, 0, 0)
    ]
    assert_runs_match(path, [{spec.name: frame} for frame in frames])


def test_resource_variables_start_afresh_in_every_run():
    masks = [np.arange(99) < count for count in (1, 1, 50)]
    requests = [{"x": np.float32([1]), "mask": mask} for mask in masks]
    assert_runs_match(tflite_models.running_total(), requests)


def test_weights_behind_the_flatbuffer():
    model = tflite_models.with_weights_appended(tflite_models.dense())
    with npuasync.compile_sync(model) as session:
        expected = oracles.run_tflite(tflite_models.dense().encode(), {"x": X})
        assert_same(session.run_sync(X), expected)
    with pytest.raises(npuasync.ModelError, match="weights lie outside the file"):
        npuasync.compile_sync(model[:-1])


@pytest.mark.parametrize("name", ["vww_mobilenet_int8.tflite", "mobilenet_v1_025_uint8.tflite"])
def test_an_input_that_ends_at_an_unreadable_page(name):
    path = public_model(name)
    with npuasync.compile_sync(path) as session:
        (spec,) = session.inputs
    shape = (1, *spec.shape[1:])
    size, end = np.prod(shape), 64 * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), spec.dtype)
    guard = ctypes.c_void_p(pages.ctypes.data + end)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    views = [pages[end - size - shift : end - shift].reshape(shape) for shift in (0, 1)]
    assert_runs_match(path, [{spec.name: view} for view in views])


def test_quantized_tensors_are_raw_integers_of_their_own_dtype():
    b = unary("RELU", [2], "int8")
    for tensor in b.graph.tensors:
        tensor.quantization = tflite_models.schema.QuantizationParametersT()
        tensor.quantization.scale, tensor.quantization.zeroPoint = [0.5], [-3]
    with npuasync.compile_sync(b.encode()) as session:
        (x,), (y,) = session.inputs, session.outputs
        assert x.quantization == npuasync.Quantization(0.5, -3)
        assert y.dequantize(session.run_sync(x.quantize([-2, 2]))["y"]).tolist() == [0, 2]
        assert session.run_sync([-9, 9])["y"].tolist() == [-3, 9]
        for dtype in ("uint8", "int64", "float32"):
            with pytest.raises(npuasync.InputError, match=r"quantized int8.*quantize\(x\)"):
                session.run_sync(np.ones(2, dtype))


def test_threads_reach_the_engine():
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    before = threads()
    with npuasync.compile_sync(tflite_models.dense().encode(), threads=6):
        assert len(threads() - before) >= 5


def test_answers_hold_as_interpreters_come_and_go():
    model = tflite_models.dense(width=512, units=512).encode()
    batches = [np.random.default_rng(rows).random((rows, 512), "f") for rows in (400, 401)]
    expected = [oracles.run_tflite(model, {"x": x}) for x in batches]
    with npuasync.compile_sync(model) as session:
        for burst in ([1] * 30 + [8]) * 3:
            for i, future in enumerate([session.submit(batches[i % 2]) for i in range(burst)]):
                assert_same(future.result(), expected[i % 2])


@pytest.mark.parametrize("shape", [[1], [None]])
def test_an_unknown_custom_operator_is_refused_at_compile(shape):
    with pytest.raises(npuasync.UnsupportedError, match="Levitate"):
        npuasync.compile_sync(unary("CUSTOM", shape, custom="Levitate").encode())


def test_bad_parameters_are_refused_at_compile():
    b = Builder()
    b.op("RESHAPE", [b.input("x", [3]), b.constant(np.int32([2]))], [b.output("y", [2])])
    with pytest.raises(npuasync.ModelError, match="failed to reshape"):
        npuasync.compile_sync(b.encode())


@pytest.mark.parametrize(
    "damage", [{"opcodeIndex": 1}, {"inputs": [2]}, {"intermediates": [2]}, {"intermediates": [-1]}]
)
def test_an_index_out_of_range_is_refused(damage):
    b = unary("RELU", [1])
    vars(b.graph.operators[0]).update(damage)
    with pytest.raises(npuasync.ModelError, match="out of range"):
        npuasync.compile_sync(b.encode())


def test_a_string_output_is_refused():
    b = Builder()
    b.op("CAST", [b.input("x", [1])], [b.output("y", [1], "string")])
    with pytest.raises(npuasync.UnsupportedError, match='output "y" is a string tensor'):
        npuasync.compile_sync(b.encode())


def test_a_library_of_an_untested_abi_is_not_called(shim_library, monkeypatch):
    monkeypatch.setenv("NPUASYNC_LITERT_LIBRARY", str(shim_library))
    with pytest.raises(npuasync.DeviceError, match=r"untested; install ai-edge-litert 2\.5\.1"):
        npuasync.compile_sync(tflite_models.dense().encode())


def test_the_xnnpack_notice_goes_to_the_logger(tmp_path):
    (tmp_path / "model").write_bytes(tflite_models.dense().encode())
    script = """
        import logging, sys, npuasync
        logging.basicConfig(level="DEBUG", stream=sys.stdout)
        npuasync.compile_sync(sys.argv[1]).run_sync([[0] * 8])
    """
    assert "npuasync:litert: INFO: Created" in output_of(script, tmp_path / "model")


def test_an_output_that_gains_too_many_axes_is_refused():
    b = Builder()
    b.op("RESHAPE", [b.input("x", [1]), b.input("shape", [None], "int32")], [b.output("y", [None])])
    with npuasync.compile_sync(b.encode()) as session:
        assert session.run_sync(([1], [1] * 8))["y"].ndim == 8
        with pytest.raises(npuasync.NpuError):
            session.run_sync(([1], [1] * 9))


def test_sizes_that_the_data_chooses_may_shrink():
    b = tflite_models.Builder()
    b.op("WHERE", [b.input("mask", [16], "bool")], [found := b.tensor("found", [None, 1], "int64")])
    b.op("CAST", [found], [b.output("y", [None, 1])])
    with npuasync.compile_sync(b.encode()) as session:
        for count in (8, 3, 12, 2):
            assert session.run_sync(np.arange(16) < count)["y"].ravel().tolist() == list(
                range(count)
            )


@pytest.mark.parametrize("op", ["SPLIT", "SPLIT_V"])
def test_a_split_of_integers_has_fixed_sizes_and_so_reaches_a_device(op, npu):
    b = Builder()
    x, axis = b.input("x", [2, 6], "int32"), b.constant(np.array(1, "i"))
    operands = [axis, x] if op == "SPLIT" else [x, b.constant(np.int32([3, 3])), axis]
    halves = [b.output(name, [2, 3], "int32") for name in "yz"]
    b.op(op, operands, halves, f"{op.title().replace('_', '')}Options", numSplits=2)
    inputs = {"x": np.arange(12, dtype="i").reshape(2, 6)}
    assert_runs_match(b.encode(), [inputs], device=npu, fallback=False)
