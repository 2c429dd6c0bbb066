"""A device with fixed shapes, and a model with free ones."""

import anyio
import numpy as np
import pytest

import npuasync

from support.checks import assert_like_onnx_runtime, on_qnn, output_of
from support.onnx_models import encoded, node, value
from support.onnx_operators import Draw

pytestmark = pytest.mark.usefixtures("emulator")


def rows(count, width=64):
    return {"x": np.random.default_rng(count).normal(size=(count, width)).astype("f")}


def test_listed_shapes_are_compiled_ahead_and_no_other(shim, mlp_bytes):
    with on_qnn(mlp_bytes, shapes=[{"x": (1, 64)}, {"x": [4, 64]}]) as session:
        assert (shim["calls.graphFinalize"], shim["live.context"]) == (2, 1)
        for count in (1, 4):
            assert_like_onnx_runtime(session, mlp_bytes, rows(count))
        with pytest.raises(
            npuasync.InputError, match=r'\(2, 64\)\}, but `shapes` has only \{"x": \(1, 64\)'
        ):
            session.run_sync(rows(2))
        assert session.run_sync(rows(0))["y"].shape == (0, 10)
    assert shim["calls.graphFinalize"] == 2


def test_a_shape_follows_from_another_by_its_names():
    ends = [value(name, ["rows", "width"]) for name in "aby"]
    with on_qnn(
        encoded([node("Add", ["a", "b"], ["y"])], ends[:2], ends[2:]), shapes={"a": (2, 3)}
    ) as session:
        assert (
            session.run_sync((np.ones((2, 3)), np.ones((2, 3))))["y"].round(3).tolist()
            == [[2] * 3] * 2
        )


@pytest.mark.parametrize("device", ["qnn", "cpu"])
@pytest.mark.parametrize(
    ("shapes", "kind", "message"),
    [
        ({"z": (1, 64)}, npuasync.InputError, r'"z" is unknown; the model.s inputs are \["x"\]'),
        ({"x": (1, 65)}, npuasync.InputError, r"in `shapes`.*\(1, 65\)"),
        ({"x": (2**31, 64)}, npuasync.InputError, "in `shapes`.*GiB"),
        ({}, npuasync.InputError, "needs a shape too"),
        ({"x": (-1, 64)}, ValueError, "must be from 0"),
        ({"x": (1.0, 64)}, TypeError, "must be an integer"),
        ((1, 64), TypeError, "a mapping such as"),
        ([], ValueError, "from 1 to 256 entries"),
    ],
)
def test_bad_shapes(mlp_bytes, device, shapes, kind, message):
    with pytest.raises(kind, match=message):
        npuasync.compile_sync(mlp_bytes, device=device, shapes=shapes)


def test_new_shapes_compile_on_first_use_and_few_are_kept(shim, mlp_bytes):
    with on_qnn(mlp_bytes, cache=False) as session:
        assert (session.placement, shim["calls.graphFinalize"]) == ((), 0)
        for count in [*range(1, 9), 1]:
            assert_like_onnx_runtime(session, mlp_bytes, rows(count))
        assert (session.placement[0].device, shim["calls.graphFinalize"]) == ("qnn:htp", 8)
        with pytest.warns(RuntimeWarning, match="list a few in `shapes`"):
            session.run_sync(rows(9))
        for count in (10, 1):
            assert_like_onnx_runtime(session, mlp_bytes, rows(count))
        assert (shim["calls.graphFinalize"], shim["live.context"]) == (10, 8)


def test_a_new_shape_warns_of_its_fallback_in_the_caller():
    model = encoded([node("Asinh", ["x"], ["y"])], [value("x", ["n"])], [value("y", ["n"])])
    with on_qnn(model, fallback=True) as session:
        with pytest.warns(npuasync.FallbackWarning) as warned:
            session.run_sync([0.0])
        assert warned[0].filename == __file__
        assert session.run_sync([0.0, 0.0])["y"].tolist() == [0, 0]
    with on_qnn(model) as session, pytest.raises(npuasync.UnsupportedError, match="Asinh"):
        session.run_sync([0.0])


@pytest.mark.anyio
async def test_a_compile_holds_up_only_the_requests_that_need_it(shim, mlp_bytes):
    async with await npuasync.compile(mlp_bytes, device="qnn", sample=rows(1)) as session:
        with shim.holding("graphFinalize"):
            waiting = [session.submit(rows(2)) for _ in range(3)]
            await shim.entered("graphFinalize")
            with anyio.fail_after(30):
                assert (await session.run(rows(1)))["y"].shape == (1, 10)
            with pytest.raises(TimeoutError):
                await session.run(rows(2), timeout=0.01)
            assert waiting.pop().cancel()
        assert [(await future)["y"].shape for future in waiting] == [(2, 10)] * 2
    assert shim["calls.graphFinalize"] == 2


def test_closing_lets_a_request_that_waits_for_its_shape_finish(shim, mlp_bytes):
    shim["delay_us.graphFinalize"] = 50_000
    with on_qnn(mlp_bytes) as session:
        future = session.submit(rows(3))
    assert future.result(0)["y"].shape == (3, 10)


def test_a_later_shape_does_not_need_the_file(tmp_path, mlp_bytes):
    (path := tmp_path / "model").write_bytes(mlp_bytes)
    with on_qnn(path) as session:
        path.unlink()
        assert_like_onnx_runtime(session, mlp_bytes, rows(3))


def test_under_auto_the_cpu_answers_while_the_npu_compiles(shim, mlp_bytes, tmp_path):
    """In a process of its own: posed as hardware, the emulator is a V68."""
    (tmp_path / "model").write_bytes(mlp_bytes)
    source = """
        import ctypes, os, time, npuasync
        from npuasync._libraries import Host
        Host.current = lambda: Host("linux", True)
        shim = ctypes.CDLL(os.environ["NPUASYNC_QNN_LIBRARY"])
        shim.driver_set(b"hold.graphFinalize", ctypes.c_int64(1))
        with npuasync.compile_sync("model") as session:
            session.run_sync([[1.0] * 64], timeout=30)
            print(session.device, shim.driver_get(b"calls.graphExecute"))
            shim.driver_set(b"hold.graphFinalize", ctypes.c_int64(0))
            while not session.placement.check:
                time.sleep(0.001)
            shim.driver_reset()
            session.run_sync([[1.0] * 64])
            print(session.device, shim.driver_get(b"calls.graphExecute"))
    """
    assert output_of(source, cwd=tmp_path).splitlines()[-2:] == ["cpu 0", "qnn:htp 1"]


def test_an_empty_past_does_not_keep_a_model_from_the_device():
    d = Draw(0)
    joined = d.Concat(d.x((1, 0, 64)), d.x((1, 32, 64)), axis=1)
    model = d.model(d.MatMul(d.Relu(joined), d.kernel((64, 64))))
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "past"
    with (
        on_qnn(model, fallback=True) as session,
        pytest.warns(npuasync.FallbackWarning, match="is empty"),
    ):
        assert_like_onnx_runtime(session, model, d.inputs)
    assert session.device == "qnn:htp"


def test_a_request_of_an_impossible_shape_changes_nothing():
    nodes = [node("Reshape", ["x", "shape"], ["rows"]), node("Neg", ["rows"], ["y"])]
    model = encoded(nodes, [value("x", ["n"])], [value("y", None)], {"shape": [-1, 16]})
    with on_qnn(model, fallback=True) as session:
        session.run_sync(np.ones(32))
        with pytest.raises(npuasync.NpuError, match="cannot be reshaped"):
            session.run_sync(np.ones(33))
        assert session.device == "qnn:htp"


def test_a_placeholder_name_gives_no_other_input_its_sizes():
    ends = [value(name, ["?", "?"]) for name in "aby"]
    model = encoded([node("Add", ["a", "b"], ["y"])], ends[:2], ends[2:])
    with pytest.raises(npuasync.InputError, match='"b" has free dimensions'):
        on_qnn(model, shapes={"a": (1, 128)})
