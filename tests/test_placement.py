"""What the device cannot run goes to the CPU, and the caller is told."""

import os
import warnings

import numpy as np
import pytest
from onnx import TensorProto, helper

import npuasync
from npuasync import Qnn, UnsupportedError

from support import onnx_models, oracles, tflite_models
from support.checks import (
    assert_like_onnx_runtime,
    assert_right,
    on_npu,
    on_qnn,
    output_of,
    partly_on_qnn,
)
from support.onnx_models import node, value
from support.onnx_operators import Draw
from support.waiting import until_sync

pytestmark = pytest.mark.usefixtures("emulator")

IMAGE = (1, 8, 16, 16)


def conv(d, x):
    return d.Conv(x, d.kernel((8, 8, 3, 3)), pads=[1] * 4)


def layout(session):
    return [(it.device, *(node.op for node in it.nodes)) for it in session.placement]


def test_branches_share_partitions():
    d = Draw(0)
    x = d.x(IMAGE)
    model = d.model(d.Sum(*(conv(d, d.Asinh(conv(d, x))) for _ in range(3))))
    with partly_on_qnn(model, r"3 of 10 nodes run on the CPU") as session:
        assert_like_onnx_runtime(session, model, d.inputs)
    assert layout(session) == [
        ("qnn:htp", *["Conv"] * 3),
        ("cpu", *["Asinh"] * 3),
        ("qnn:htp", *["Conv"] * 3, "Sum"),
    ]
    assert session.device == "qnn:htp"
    assert all("no translation" in node.reason for node in session.placement[1].nodes)
    assert {node.reason for node in session.placement[0].nodes} == {None}
    assert str(session.placement).splitlines()[:3] == [
        "#  device   nodes  operators",
        "1  qnn:htp  3      Conv 3",
        "2  cpu      3      Asinh 3",
    ]


def test_a_small_island_stays_on_the_cpu():
    d = Draw(0)
    model = d.model(d.Asinh(d.Relu(d.Asinh(conv(d, d.x(IMAGE))))))
    with partly_on_qnn(model) as session:
        assert_like_onnx_runtime(session, model, d.inputs)
    assert layout(session) == [("qnn:htp", "Conv"), ("cpu", "Asinh", "Relu", "Asinh")]
    assert "too little work" in session.placement[1].nodes[1].reason


def test_without_fallback_every_node_is_listed_with_its_reason():
    d = Draw(0)
    x = conv(d, d.x(IMAGE))
    with pytest.raises(UnsupportedError) as raised:
        on_qnn(d.model([d.Asinh(x), d.Cast(x, to=7), d.NonZero(x), d.Div(x, 1e6)]))
    for line in (
        '"Asinh1_0" (Asinh): npuasync has no translation',
        '"Cast2_0" (Cast): the device would round the number to float16 first',
        '"NonZero3_0" (NonZero): the shape of "NonZero3_0" is known only at run time',
        '"Div4_0" (Div): its constant 1000000 does not fit the device\'s float16',
    ):
        assert line in str(raised.value)
    assert "Conv" not in str(raised.value)


def test_a_model_with_nothing_for_the_device_says_that_it_runs_on_the_cpu():
    d = Draw(0)
    model = d.model(d.Asinh(d.x(IMAGE)))
    with partly_on_qnn(model) as session:
        assert_like_onnx_runtime(session, model, d.inputs, 0)
    assert (session.device, session.placement.check) == ("cpu", None)


def test_the_cpu_is_placed_too(mlp):
    assert layout(mlp) == [("cpu", "Gemm", "Relu", "Gemm")]
    assert (mlp.placement[0].nodes[0].reason, mlp.cache_state) == ("this machine has no NPU", "off")


def test_scalars_and_outputs_that_are_inputs_or_constants():
    d = Draw(0)
    x, scale = d.x(IMAGE), d.input(np.float32(3))
    scaled = d.Mul(conv(d, x), scale)
    made = [
        d.ReduceMax(scaled, keepdims=0),
        d.Identity(scale),
        d.Shape(x),
        d.Identity(scaled),
        scaled,
    ]
    model = d.model(made)
    model.graph.output.append(model.graph.input[0])
    with on_qnn(model) as session:
        assert_like_onnx_runtime(session, model, d.inputs)


@pytest.mark.parametrize("flag", [True, False])
def test_bodies_that_read_outer_values(flag):
    d = Draw(0)
    first, offset = conv(d, d.x(IMAGE)), d.name_of(d.floats(IMAGE))
    second = conv(d, first)

    def body(op, *inputs, ends=((), ())):
        nodes = [node(op, inputs, [op]), *(node("Identity", ["go"], ["go_on"]) for _ in ends[1])]
        return helper.make_graph(nodes, op, ends[0], [*ends[1], value(op, IMAGE)])

    branches = {"then_branch": body("Add", first, offset), "else_branch": body("Neg", second)}
    chosen = d.If(d.input(np.bool_(flag)), **branches)
    carried = [value("i", [], "int64"), value("go", [], "bool"), value("total", IMAGE)]
    turn = body("Sub", "total", second, ends=(carried, [value("go_on", [], "bool")]))
    looped = d.Loop(d.input(np.int64(3)), "", chosen, body=turn)
    model = d.model(conv(d, d.Reshape(looped, IMAGE)))
    with partly_on_qnn(model) as session:
        assert_like_onnx_runtime(session, model, d.inputs)
    assert [partition.device for partition in session.placement] == ["qnn:htp", "cpu", "qnn:htp"]


def test_an_empty_tensor_stays_from_the_driver():
    d = Draw(0)
    x = conv(d, d.x(IMAGE))
    nothing = d.Relu(d.Slice(x, [0], [0], [1]))
    model = d.model(d.Concat(x, nothing, axis=1))
    with partly_on_qnn(model, "is empty") as session:
        assert_like_onnx_runtime(session, model, d.inputs)


def test_a_softmax_that_would_never_finalize_stays_from_the_driver():
    d = Draw(0)
    with pytest.raises(UnsupportedError, match="so long a softmax"):
        on_qnn(d.model(d.Softmax(d.x((1, 2**21)))))


def test_a_sequence_stays_inside_its_engine():
    d = Draw(0)
    x = d.x(IMAGE)
    sequence = d.SequenceConstruct(d.Asinh(x))
    inserted = d.SequenceInsert(sequence, conv(d, d.SequenceAt(sequence, 0)))
    model = d.model(d.ConcatFromSequence(inserted, axis=0))
    with partly_on_qnn(model) as session:
        assert_like_onnx_runtime(session, model, d.inputs)


def test_the_sums_of_a_dynamically_quantized_product_stay_on_the_cpu():
    d = Draw(0)
    stored, scale, zero_point = d.DynamicQuantizeLinear(d.x((64, 64)), outputs=3)
    sums = d.MatMulInteger(stored, d.random.integers(-60, 60, (64, 64), "int8"), zero_point)
    model = d.model(d.MatMul(d.Mul(d.Cast(sums, to=1), scale), d.kernel((64, 64))))
    with partly_on_qnn(model) as session:
        assert_like_onnx_runtime(session, model, d.inputs)
    assert layout(session)[1] == ("qnn:htp", "MatMul")


def test_tflite_is_split_too():
    b, random = tflite_models.dense(rows=16, width=64, units=64), np.random.default_rng(0)
    middle = b.graph.outputs.pop()
    angles = b.tensor("angles", [16, 64])
    b.op("ATAN2", [middle, b.constant(np.full((16, 64), 9, "f"))], [angles])
    weights = b.constant(random.normal(size=(64, 64)).astype("f"))
    b.op(
        "FULLY_CONNECTED", [angles, weights, -1], [b.output("z", [16, 64])], "FullyConnectedOptions"
    )
    inputs = {"x": random.normal(size=(16, 64)).astype("f")}
    with partly_on_qnn(b.encode()) as session:
        assert_right(session, inputs, oracles.run_tflite(b.encode(), inputs))
    assert [partition.device for partition in session.placement] == ["qnn:htp", "cpu", "qnn:htp"]


def test_a_node_that_fails_to_finalize_falls_back_alone(shim):
    d = Draw(0)
    model = d.model(conv(d, d.Sigmoid(conv(d, d.x(IMAGE)))))
    shim["unfinished.Sigmoid"] = 1
    with partly_on_qnn(model, "graphFinalize failed") as session:
        assert_like_onnx_runtime(session, model, d.inputs)
    assert layout(session) == [("qnn:htp", "Conv"), ("cpu", "Sigmoid"), ("qnn:htp", "Conv")]


@pytest.mark.parametrize(
    "call", ["graphFinalize", "contextCreate", "contextCreateFromBinary", "graphExecute"]
)
def test_a_failing_driver_costs_the_device_only_while_it_fails(shim, call):
    model = onnx_models.mlp(rows=1)
    shim[f"error.{call}"] = 1002
    with partly_on_qnn(model, f"the shim failed {call}") as session:
        assert_like_onnx_runtime(session, model, {"x": np.ones((1, 64), "f")}, 1e-6)
    assert session.device == "cpu"
    with pytest.raises(npuasync.NpuError, match=f"the shim failed {call}"):
        on_qnn(model)
    shim[f"error.{call}"] = 0
    with on_qnn(model) as session:
        assert session.device == "qnn:htp"


def test_a_chip_without_floats_takes_only_quantized_layers(tmp_path):
    (tmp_path / "float").write_bytes(onnx_models.mlp(rows=1).SerializeToString())
    (tmp_path / "quantized").write_bytes(onnx_models.quantized_conv().SerializeToString())
    source = """
        import warnings, npuasync
        warnings.simplefilter("ignore")
        for model in ("float", "quantized"):
            with npuasync.compile_sync(model, device="qnn", options=npuasync.Qnn(35)) as session:
                print(session.device, session.placement[0].nodes[0].reason)
        with npuasync.compile_sync("quantized", device="qnn"):
            with npuasync.compile_sync("quantized", device="qnn", options=npuasync.Qnn(35)) as old:
                print(old.device, old.placement[0].nodes[0].reason)
    """
    floats, quantized, beside = output_of(source, cwd=tmp_path).splitlines()
    assert floats.startswith("cpu the driver refuses FullyConnected of float32")
    assert quantized == "qnn:htp None"
    assert beside.startswith("cpu the HTP emulator crashes with graphs for V68")


@pytest.mark.parametrize("soc_model", [36, 57, 69, 87])
def test_each_architecture(soc_model):
    d = Draw(0)
    model = d.model(conv(d, d.x(IMAGE)))
    with on_qnn(model, options=Qnn(soc_model)) as session:
        assert_like_onnx_runtime(session, model, d.inputs)


@pytest.mark.parametrize("soc_model", [21, 31, 9999])
def test_a_chip_without_an_htp_is_an_error(soc_model):
    with pytest.raises(npuasync.DeviceError, match=f"no HTP for soc_model={soc_model}"):
        on_qnn(onnx_models.mlp(), fallback=True, options=Qnn(soc_model))


# Qualcomm's numbers for the voltage corners SVS, nominal plus, turbo and maximum.
@pytest.mark.parametrize(
    ("performance", "corner"), [("low_power", 64), (None, 112), ("sustained", 128), ("burst", 160)]
)
def test_performance_is_a_vote_while_the_session_lives(shim, add_one, performance, corner):
    with (
        on_qnn(onnx_models.add_one(), performance=performance),
        on_qnn(add_one, performance=performance),
    ):
        assert (shim["live.vote"], shim["corner"]) == (1, corner)


def test_names_stay_text():
    name = "\x1b[2J"
    model = onnx_models.model(
        [node("Asinh", ["x"], ["y"], name=name)], [value("x", [1])], [value("y", [1])]
    )
    with partly_on_qnn(model, r"\\u\{1b\}\[2J") as session:
        assert session.placement[0].nodes[0].name == name
        assert r"\x1b[2J (Asinh)" in str(session.placement)


def test_performance_changes_on_a_live_session(shim, sim, add_one, mlp):
    for model in (add_one, onnx_models.add_one()):
        with on_qnn(model, performance="burst"):
            burst, shim["corner"] = shim["corner"], 0
        with on_qnn(model, performance="low_power") as session:
            assert shim["corner"] < burst
            session.set_performance_sync("burst")
            assert (shim["corner"], shim["live.vote"]) == (burst, 1)
        assert shim["live.vote"] == 0
    mlp.set_performance_sync("burst")
    with pytest.raises(ValueError, match="performance must be"):
        mlp.set_performance_sync("fast")
    with (
        on_npu(onnx_models.add_one(), "nnapi") as session,
        pytest.raises(npuasync.UnsupportedError, match="compiles the performance mode in"),
    ):
        session.set_performance_sync("burst")


def test_weights_that_are_listed_as_inputs_fold_and_a_product_keeps_its_nodes():
    nodes = [
        onnx_models.node("Asinh", ["w"], ["folded"]),
        onnx_models.node("MatMul", ["x", "folded"], ["product"]),
        onnx_models.node("Add", ["product", "b"], ["y"]),
    ]
    inputs = [onnx_models.value("x", [2, 3, 8]), onnx_models.value("w", [8, 8])]
    weights = {"w": np.eye(8, dtype="f"), "b": np.ones(8, "f")}
    model = onnx_models.model(nodes, inputs, [onnx_models.value("y", None)], weights)
    with on_qnn(model) as session:
        assert [node.op for node in session.placement[0].nodes] == ["MatMul", "Add"]


def test_large_weights_fold_where_they_can_and_reach_each_part_that_reads_them(npu):
    d = Draw(0)
    ids = d.input(np.int64([[3, 511, 0, 77]]))
    words, places, tied, exact = (d.name_of(d.floats((512, 256)) / 16) for _ in range(4))
    positions = d.Range(np.int64(0), d.Gather(d.Shape(ids), np.int64(1)), np.int64(1))
    embedded = d.Gather(words, ids), d.Gather(places, positions), d.Gather(tied, ids)
    scores = d.MatMul(d.Add(d.Add(*embedded[:2]), embedded[2]), d.Transpose(tied))
    doubles = d.name_of(d.weights[exact].astype("d"))
    on_the_cpu = d.MatMul(d.Cast(scores, to=TensorProto.DOUBLE), doubles)
    model = d.model([d.MatMul(scores, exact), on_the_cpu])
    with pytest.warns(npuasync.FallbackWarning):
        session = on_npu(model, npu, fallback=True)
    with session:
        assert [spec.name for spec in session.inputs] == [ids]
        assert_like_onnx_runtime(session, model, d.inputs)
    [(_, *on_the_device), rest] = layout(session)
    assert sorted(on_the_device) == ["Add", "Add", "Gather", "Gather", "MatMul", "MatMul"]
    assert rest == ("cpu", "Cast", "MatMul")


def test_a_batch_normalization_folds_into_a_large_product():
    d = Draw(0)
    product = d.MatMul(d.x((4, 512)), d.floats((512, 512)) / 16)
    model = d.model(d.BatchNormalization(product, *np.abs(d.floats((4, 512))) + 1))
    with on_qnn(model) as session:
        assert_like_onnx_runtime(session, model, d.inputs)
    assert layout(session) == [("qnn:htp", "Gemm")]


def test_a_split_model_has_two_requests_at_work_and_a_whole_one_has_one(driver):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("it needs two cores")
    split = onnx_models.mlp((256, 256, 256), rows=1)
    split.graph.node.append(node("NonZero", ["y"], ["found"]))
    split.graph.output.append(value("found", None, "int64"))
    for model, at_once in ((split, 2), (onnx_models.mlp((256, 256), rows=1), 1)):
        with warnings.catch_warnings(action="ignore", category=npuasync.FallbackWarning):
            session = on_npu(model, driver.backend, fallback=True)
        with session, driver.holding():
            for _ in range(3):
                session.submit(np.ones((1, 256), "f"))
            until_sync(lambda it=session, count=at_once: it.stats().running == count)
            assert session.stats().queued == 3 - at_once


def test_a_name_inside_a_branch_is_no_read_of_a_later_value(nnrt):
    def branch(op):
        nodes = [node(op, ["a"], ["t"]), node("Neg", ["t"], [op])]
        return helper.make_graph(nodes, op, [], [value(op, [1, 256])])

    nodes = [
        node("MatMul", ["x", "w"], ["a"]),
        node("If", ["go"], ["b"], then_branch=branch("Sin"), else_branch=branch("Cos")),
        node("MatMul", ["b", "w"], ["t"]),
        node("Relu", ["t"], ["y"]),
    ]
    inputs = [value("x", [1, 256]), value("go", [], "bool")]
    model = onnx_models.model(nodes, inputs, [value("y", [1, 256])], {"w": np.eye(256, dtype="f")})
    with pytest.warns(npuasync.FallbackWarning):
        session = on_npu(model, "nnrt", fallback=True)
    with session:
        assert [part.device == "cpu" for part in session.placement] == [False, True, False]
        assert_like_onnx_runtime(
            session, model, {"x": np.ones((1, 256), "f"), "go": np.array(True)}
        )
