"""Buffers reach each device without a copy, and misusing one is an error."""

import gc
import mmap
import os
import re
import tempfile
from pathlib import Path

import anyio
import numpy as np
import pytest

import npuasync
from npuasync import Buffer

from support import oracles, tflite_models
from support.batched_models import counter
from support.checks import on_npu, on_qnn, row
from support.drivers import is_holding
from support.onnx_models import encoded, node, value
from support.waiting import until_sync

X = np.linspace(-1, 1, 4096, dtype="f").reshape(1, -1)
MAPPING_CALLS = {
    "qnn": ["memRegister", "rpcmem_alloc"],
    "nnapi": ["Memory_createFromFd"],
    "nnrt": ["Tensor_CreateWithFd", "Tensor_CreateWithSize", "Tensor_Create"],
}


def negation(kind="onnx"):
    if kind == "tflite":
        return tflite_models.unary("NEG", X.shape).encode()
    return encoded([node("Neg", ["x"], ["y"])], [value("x", X.shape)], [value("y", X.shape)])


def filled(session, name="x", array=X):
    buffer = session.buffer(name, array.shape)
    buffer.numpy()[:] = array
    return buffer


def file_of(buffer):
    return os.fstat(buffer.fileno()).st_ino


def mappings_made(driver):
    return sum(driver[f"calls.{call}"] for call in MAPPING_CALLS[driver.backend])


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=0.01)


@pytest.fixture
def frames():
    with tempfile.TemporaryFile(buffering=0) as file:
        yield file


@pytest.mark.parametrize("kind", ["onnx", "tflite"])
def test_the_cpu_copies_nothing(kind):
    with npuasync.compile_sync(negation(kind)) as session:
        x, y = filled(session), session.buffer("y")
        for scale in (1, 2):
            x.numpy()[:] = X * scale
            outputs = session.run_sync(x, out={"y": y})
            np.testing.assert_array_equal(y.numpy(), -X * scale)
        assert np.shares_memory(outputs["y"], y.numpy())
        assert session.stats().bytes_copied == 0
        # A plain run in between leaves the buffers alone.
        np.testing.assert_array_equal(session.run_sync(X * 3)["y"], -X * 3)
        np.testing.assert_array_equal(y.numpy(), -X * 2)


@pytest.mark.parametrize("offset", [None, 0, 4096 + 64])
def test_any_runtime_computes_from_buffers_into_buffers(npu, frames, offset):
    with on_npu(negation(), npu) as session:
        x, y = filled(session), session.buffer("y")
        if offset is not None:
            frames.write(bytes(offset) + X.tobytes())
            x = Buffer.from_fd(frames, X.shape, "f", offset=offset)
        session.run_sync(x, out=y)
        assert_close(y.numpy(), -X)
        assert_close(session.run_sync(y, out=x)["y"], X)


def test_a_driver_gets_the_callers_own_memory_and_maps_it_once(driver):
    with on_npu(negation(), driver.backend) as session:
        x, y = filled(session), session.buffer("y")
        session.run_sync(x, out=y)
        made = mappings_made(driver)
        for scale in (2, 3):
            x.numpy()[:] = X * scale
            session.run_sync(x, out=(y,))
            assert_close(y.numpy(), -X * scale)
        assert (driver["input.0"], driver["output.0"]) == (file_of(x), file_of(y))
        assert (session.stats().bytes_copied, mappings_made(driver)) == (0, made)


def test_where_qnn_registers_nothing_it_gets_plain_addresses(new_shim):
    shim = new_shim()
    with on_qnn(negation()) as session:
        x, y = filled(session), session.buffer("y")
        assert_close(session.run_sync(x, out=y)["y"], -X)
        assert [shim["input.0"], shim["output.0"]] == [it.numpy().ctypes.data for it in (x, y)]
        assert (session.stats().bytes_copied, shim["calls.memRegister"]) == (0, 0)


@pytest.mark.parametrize("code", [1000, 8003])
def test_a_refused_registration_is_not_tried_again(new_shim, tmp_path, code):
    shim = new_shim()
    (tmp_path / "libcdsprpc.so").symlink_to(shim.path)
    with on_qnn(negation()) as session, filled(session) as x:
        shim["error.memRegister"] = code
        for _ in range(3):
            assert_close(session.run_sync(x)["y"], -X)
        assert shim["calls.memRegister"] == 1


def test_plain_arrays_are_copied_at_most_once_each_way_and_map_nothing(driver):
    with on_npu(negation(), driver.backend) as session:
        session.run_sync(X)
        made, before = mappings_made(driver), session.stats().bytes_copied
        kept = [session.run_sync(X * scale)["y"] for scale in range(4)]
        assert mappings_made(driver) == made
        copies = (session.stats().bytes_copied - before) / X.nbytes / 4
        assert copies == (0 if driver.backend == "qnn" else 2)
    assert_close(kept, [-X * scale for scale in range(4)])


def test_nnapi_gets_its_preferred_padding(sim):
    with on_npu(counter(1, 5), "nnapi") as session:
        session.run_sync(filled(session, array=row(1, 5)), out=session.buffer("y"))
    assert sim["bound_bytes"] == 64


def test_padding_never_reaches_the_rest_of_a_callers_file(sim, tmp_path):
    (tmp_path / "shared").write_bytes(bytes(4096))
    with on_npu(counter(1, 5), "nnapi") as session, (tmp_path / "shared").open("r+b") as file:
        session.run_sync(row(1, 5), out=Buffer.from_fd(file, (1, 5), "int32"))
    assert sim["bound_bytes"] == 20


def test_an_output_with_two_names_lies_only_in_the_buffer_of_its_own(npu):
    b = tflite_models.unary("NEG", X.shape)
    b.graph.outputs *= 2
    b.signature("both", {"x": 0}, {"first": 1, "second": 1})
    with on_npu(b.encode(), npu) as session:
        out = {"first": session.buffer("first")}
        second = session.run_sync(X, out=out)["second"]
        session.run_sync(-X, out=out)
    np.testing.assert_allclose(second, -X, atol=1e-3)


@pytest.mark.parametrize("first_device", ["cpu", None])
def test_one_sessions_output_is_anothers_input(driver, first_device):
    with (
        on_npu(negation("tflite"), first_device or driver.backend) as first,
        on_npu(negation(), driver.backend) as second,
    ):
        x, middle, y = filled(first), second.buffer("x"), second.buffer("y")
        first.run_sync(x, out=middle)
        second.run_sync(middle, out=y)
        assert_close(y.numpy(), X)
        assert driver["input.0"] == file_of(middle)
        assert first.stats().bytes_copied == second.stats().bytes_copied == 0


@pytest.mark.filterwarnings("ignore::npuasync.FallbackWarning")
def test_partitions_pass_values_without_a_copy(driver):
    nodes = [
        node("MatMul", ["x", "w"], ["a"]),
        node("Asinh", ["a"], ["b"]),
        node("MatMul", ["b", "w"], ["y"]),
    ]
    weights = {"w": np.cos(np.arange(4096, dtype="f")).reshape(64, 64) / 8}
    model = encoded(nodes, [value("x", [64, 64])], [value("y", [64, 64])], weights)
    with on_npu(model, driver.backend, fallback=True) as session:
        assert [it.device == "cpu" for it in session.placement] == [False, True, False]
        x, y = filled(session, array=X.reshape(64, 64)), session.buffer("y")
        session.run_sync(x, out=y)
        made = mappings_made(driver)
        session.run_sync(x, out=y)
        assert_close(y.numpy(), oracles.run_onnx(model, {"x": x.numpy()})["y"])
        assert (session.stats().bytes_copied, mappings_made(driver)) == (0, made)


def test_a_streams_state_stays_in_buffers(driver):
    nodes = [node("Add", ["x", "total"], ["sum"]), node("Neg", ["sum"], ["y"])]
    ends = [value(name, X.shape) for name in ("x", "total", "sum", "y")]
    with (
        on_npu(encoded(nodes, ends[:2], ends[2:]), driver.backend) as session,
        session.stream({"sum": "total"}) as stream,
    ):
        x, y, made = filled(session), session.buffer("y"), []
        for step in range(1, 6):
            outputs = stream.run_sync(x, out={"y": y})
            assert_close(outputs["sum"], X * step)
            made.append(mappings_made(driver))
        assert (session.stats().bytes_copied, made[-1]) == (0, made[1])
        kept = [stream.run_sync(x)["sum"] for _ in range(3)]
        kept += [stream.run_sync(x, out={})["sum"] for _ in range(3)]
    np.testing.assert_allclose(kept, [X * step for step in range(6, 12)], atol=0.05)


@pytest.mark.parametrize("offset", [0, 4, 4096 + 64])
@pytest.mark.parametrize("kind", ["onnx", "tflite"])
def test_a_descriptor_is_read_on_the_cpu_up_to_its_last_byte(frames, kind, offset):
    frames.write(bytes(offset) + X.tobytes())
    with npuasync.compile_sync(negation(kind)) as session:
        x = Buffer.from_fd(frames, X.shape, "float32", offset=offset)
        np.testing.assert_array_equal(session.run_sync(x, out=session.buffer("y"))["y"], -X)
        assert session.stats().bytes_copied == (X.nbytes if (kind, offset) == ("tflite", 4) else 0)


@pytest.mark.parametrize("offset", [0, 4096 + 64])
def test_a_driver_reads_and_writes_another_owners_descriptor(driver, frames, offset):
    frames.write(bytes(offset) + X.tobytes() * 2)
    x, y = (Buffer.from_fd(frames, X.shape, "f", offset=offset + X.nbytes * i) for i in (0, 1))
    with on_npu(negation(), driver.backend) as session, x, y:
        session.run_sync(x, out=y)
        # NNRt maps only from the start of a file.
        copies = (1 + bool(offset)) * (driver.backend == "nnrt")
        assert session.stats().bytes_copied == copies * X.nbytes
        assert (driver["input.0"] == os.fstat(frames.fileno()).st_ino) == (copies < 2)
    assert_close(np.frombuffer(os.pread(frames.fileno(), X.nbytes, offset + X.nbytes), "f"), -X[0])


def test_a_driver_that_takes_only_its_own_memory_gets_a_copy(nnrt_sim, frames):
    frames.write(X.tobytes())
    with on_npu(negation(), "nnrt") as session, Buffer.from_fd(frames, X.shape, "f") as x:
        nnrt_sim["own_memory"], runs = 1, nnrt_sim["calls.Executor_RunSync"]
        for _ in range(3):
            assert_close(session.run_sync(x)["y"], -X)
        assert nnrt_sim["calls.Executor_RunSync"] - runs == 4


def test_a_read_only_descriptor_is_only_read(driver, tmp_path):
    (path := tmp_path / "frame").write_bytes(X.tobytes())
    with path.open("rb") as file:
        x = Buffer.from_fd(file.fileno(), X.shape, np.float32)
    with on_npu(negation(), driver.backend) as session, x:
        assert_close(session.run_sync(x)["y"], -X)
        assert not x.numpy().flags.writeable
        with pytest.raises(npuasync.InputError, match="read-only"):
            session.run_sync(X, out=x)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        (
            {"shape": (17,)},
            npuasync.InputError,
            "68 bytes from offset 0, but the descriptor has 64",
        ),
        ({"offset": 64}, npuasync.InputError, "4 bytes from offset 64"),
        ({"offset": 2}, npuasync.InputError, "no multiple"),
        ({"offset": -4}, ValueError, "offset must be from 0"),
        ({"shape": (2**31, 2**31)}, npuasync.InputError, "over the limit"),
        ({"shape": (-1,)}, ValueError, "must be from 0"),
        ({"dtype": ">f4"}, npuasync.InputError, "byte order"),
        ({"dtype": object}, npuasync.InputError, "cannot hold object"),
        ({"fd": -1}, npuasync.InputError, "not open"),
        ({"fd": 987}, npuasync.InputError, "not open"),
    ],
)
def test_a_bad_descriptor(frames, change, kind, message):
    frames.truncate(64)
    with pytest.raises(kind, match=message):
        Buffer.from_fd(**{"fd": frames, "shape": (1,), "dtype": "float32"} | change)


def test_a_file_that_was_cut_short_is_refused(frames):
    frames.write(X.tobytes())
    with npuasync.compile_sync(negation()) as session, Buffer.from_fd(frames, X.shape, "f") as x:
        frames.truncate(8)
        with pytest.raises(npuasync.InputError, match="cut to 8 bytes"):
            session.run_sync(x)
        own = session.buffer("x")
        with pytest.raises(PermissionError):
            os.ftruncate(own.fileno(), 0)


def test_a_buffer_is_seen_through_numpy_dlpack_and_its_descriptor(mlp):
    buffer = mlp.buffer("x", (2, 64))
    assert (buffer.shape, buffer.dtype, buffer.nbytes) == ((2, 64), np.float32, 512)
    assert not buffer.numpy().any()
    with mmap.mmap(buffer.fileno(), 4) as mapped:
        mapped[:] = np.float32(7).tobytes()
    views = [buffer.numpy(), np.from_dlpack(buffer), np.asarray(buffer)]
    buffer.close()
    assert [view[0, 0] for view in views] == [7] * 3
    assert np.shares_memory(views[0], views[1])
    for use in (buffer.numpy, buffer.fileno, lambda: mlp.run_sync(buffer)):
        with pytest.raises(npuasync.ClosedError, match="buffer is closed"):
            use()


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda s, x: s.buffer("z"), "'z' is none of"),
        (lambda s, x: s.buffer("x"), "say which sizes"),
        (lambda s, x: s.run_sync(s.buffer("x", (1, 65))), "takes shape"),
        (lambda s, x: s.run_sync(x, out=np.zeros((1, 10), "f")), "only buffers"),
        (lambda s, x: s.run_sync(x, out={"z": s.buffer("y", (1, 10))}), '"z" is unknown'),
        (lambda s, x: s.run_sync(x, out=s.buffer("y", (1, 11))), r"buffer is float32 \(1, 11\)"),
        (lambda s, x: s.run_sync(x, out=s.buffer("y", (2, 10))), r"\(1, 10\), but its buffer"),
        (lambda s, x: s.run_sync(x, out=x), "busy"),
    ],
)
def test_a_buffer_that_does_not_fit(mlp, use, message):
    x = mlp.buffer("x", (1, 64))
    with pytest.raises(npuasync.InputError, match=message):
        use(mlp, x)
    assert not x.busy


def test_an_output_that_is_an_input_or_a_weight_reaches_its_buffer():
    model = encoded(
        [], [value("x", [1, 4])], [value("x", [1, 4]), value("w", [2])], {"w": np.float32([5, 6])}
    )
    with npuasync.compile_sync(model) as session:
        out = {name: session.buffer(name) for name in "xw"}
        session.run_sync(X[:, :4], out=out)
    assert [it.numpy().tolist() for it in out.values()] == [X[:, :4].tolist(), [5, 6]]


def test_buffers_work_with_batching_and_submit_still_copies():
    with npuasync.compile_sync(counter(), batching=npuasync.Batching(4, 3600)) as session:
        outs = [session.buffer("y", (rows, 4)) for rows in (1, 9)]
        for out in outs:
            x = filled(session, array=row(5).repeat(out.shape[0], 0))
            session.submit(x, out=out)
            x.numpy()[:] = 0
    assert [np.unique(out.numpy()).tolist() for out in outs] == [[6], [6]]


@pytest.mark.anyio
async def test_a_buffer_is_busy_until_the_driver_returns(driver):
    async with await npuasync.compile(negation(), device=driver.backend) as session:
        x, y = filled(session), session.buffer("y")
        with driver.holding():
            async with anyio.create_task_group() as group:
                group.start_soon(lambda: session.run(x, out=y))
                await driver.entered()
                group.cancel_scope.cancel()
            for inputs, out, verb in [(y, None, "writes"), (X, y, "writes"), (X, x, "reads")]:
                with pytest.raises(npuasync.InputError, match=f"a request {verb} it"):
                    session.submit(inputs, out=out)
            with anyio.move_on_after(0.01):
                await y.wait()
            assert (x.busy, y.busy) == (True, True)
            other = session.buffer("y")
            assert session.submit(x, out=other).cancel()
            assert not other.busy
        await y.wait()
        x.wait_sync()
        assert_close((await session.run(y, out=x))["y"], X)


def test_what_a_run_or_a_view_holds_is_freed_later(driver):
    session = on_npu(negation(), driver.backend)
    x, y = filled(session), session.buffer("y")
    with driver.holding():
        future = session.submit(X, out=y)
        until_sync(lambda: driver[f"inside.{driver.run}"] == 1)
        y.close()
    session.run_sync(x)
    session.close()
    assert_close(future.result()["y"], -X)
    with pytest.raises(npuasync.ClosedError):
        session.buffer("x")
    with npuasync.compile_sync(negation()) as other:
        np.testing.assert_array_equal(other.run_sync(x)["y"], -X)


def test_ten_thousand_cycles_leave_nothing(driver):
    def held():
        gc.collect()
        shared = re.findall(r"/memfd:", Path("/proc/self/maps").read_text())
        return len(list(Path("/proc/self/fd").iterdir())), len(shared)

    def cycle(count):
        with on_npu(counter(1), driver.backend) as session:
            for number in range(count):
                with filled(session, array=row(number)) as x, session.buffer("y") as y:
                    if number % 2:
                        session.submit(x, out=y).cancel()
                    else:
                        assert session.run_sync(x, out=y)["y"][0, 0] == number + 1

    cycle(2)
    before = held()
    for _ in range(10):
        cycle(1000)
    until_sync(lambda: held() == before and not is_holding(driver, driver.backend))
