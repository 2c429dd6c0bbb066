"""Real models give what their reference engine gives."""

import numpy as np
import pytest

import npuasync

from support import oracles, public_models
from support.checks import assert_like_onnx_runtime, assert_same, minilm_path, on_npu

ABSENT = pytest.param(None, marks=pytest.mark.skip(f"{public_models.INDEX} is absent"))
ENTRIES = [pytest.param(entry, id=name) for name, entry in public_models.ENTRIES.items()]


@pytest.mark.parametrize("threads", [1, None])
@pytest.mark.parametrize("entry", ENTRIES or [ABSENT])
def test_a_public_model_matches_its_engine(entry, threads):
    with npuasync.compile_sync(public_models.path_of(entry), threads=threads) as session:
        requests = public_models.photograph_requests(entry, [it.name for it in session.inputs])
        if session.inputs[0].shape[0] != 1:
            (name,) = requests[0]
            requests.append({name: np.concatenate([request[name] for request in requests])})
            empty = session.run_sync(requests[0][name][:0])
            assert [len(array) for array in empty.values()] == [0] * len(session.outputs)
        expected = [public_models.run_engine(entry, inputs) for inputs in requests]
        alone = [session.run_sync(inputs) for inputs in requests]
        together = [future.result() for future in [session.submit(r) for r in requests * 2]]
    for outputs, wanted in zip(alone + together, expected * 3, strict=True):
        # The last bits of ONNX Runtime's own sums depend on its number of threads.
        assert_same(outputs, wanted, 1e-5 if entry["format"] == "onnx" and not threads else 0)
    for spec, known in zip(session.outputs, entry["outputs"], strict=True):
        assert (spec.dtype, alone[0][spec.name].shape) == (known["dtype"], tuple(known["shape"]))
        if "scale" in known:
            assert spec.quantization == npuasync.Quantization(known["scale"], known["zero_point"])


@pytest.mark.asyncio
async def test_minilm_matches_onnx_runtime():
    path = minilm_path()
    reference = oracles.onnx_session(path)
    async with await npuasync.compile(path) as session:
        for sentence in public_models.SENTENCES:
            inputs = public_models.minilm_request(sentence, rows=2)
            assert_same(await session.run(inputs), oracles.run_session(reference, inputs), 1e-5)
        empty = await session.run({name: array[:0] for name, array in inputs.items()})
        assert empty["last_hidden_state"].shape == (0, inputs["input_ids"].shape[1], 384)


WHOLLY_ON_THE_DEVICE = ("onnx", "resnet8", "kws", "vww", "mobilenet_v1", "deeplab", "face")
# A choice among boxes or positions turns one step of rounding into a jump, as it does between
# LiteRT's own two sets of kernels. Those are the yardstick for these.
UNSTEADY = ("deeplab", "movenet", "traffic")


@pytest.mark.filterwarnings("ignore::npuasync.FallbackWarning")
@pytest.mark.parametrize("entry", ENTRIES or [ABSENT])
def test_a_public_model_on_the_npu(entry, npu, emulator):
    name, path = entry["file"], public_models.path_of(entry)
    with npuasync.compile_sync(path) as session:
        requests = public_models.photograph_requests(entry, [it.name for it in session.inputs])
    shapes = {name: array.shape for name, array in requests[0].items()}
    is_whole = any(word in name for word in WHOLLY_ON_THE_DEVICE)
    with on_npu(path, npu, shapes=shapes, fallback=not is_whole) as session:
        answers = [session.run_sync(inputs) for inputs in requests]
    on_cpu = [node.op for part in session.placement if part.device == "cpu" for node in part.nodes]
    assert [op for op in on_cpu if "CONV" in op] == []
    assert session.placement.check.startswith("passed")

    expected = [public_models.run_engine(entry, inputs) for inputs in requests]
    rivals = []
    if name.startswith("retinaface"):
        rivals = [oracles.run_session(oracles.qnn_session(path), inputs) for inputs in requests]
    elif name.startswith(UNSTEADY):
        rivals = [oracles.run_tflite(path, inputs, xnnpack=False) for inputs in requests]
    for spec in session.outputs:
        ours, theirs = (
            [
                oracles.error_of(a[spec.name], e[spec.name], spec.quantization)
                for a, e in zip(side, expected, strict=False)
            ]
            for side in (answers, rivals)
        )
        tolerance = (
            0.1 if any(word in name for word in ("int8", "qdq")) and spec.dtype != "int64" else 0.03
        )
        if (
            npu != "qnn"
            and spec.dtype == "float32"
            and not any(word in name for word in ("int8", "qdq", "hybrid"))
        ):
            tolerance = 0.001
        slack = 2 if name.startswith(UNSTEADY) else 1
        assert max(ours) <= max(tolerance, slack * max(theirs, default=0)), (
            spec.name,
            ours,
            theirs,
        )


def test_minilm_on_the_npu(npu):
    path, lengths = minilm_path(), (32, 128)
    with on_npu(path, npu, shapes=[{"input_ids": (1, length)} for length in lengths]) as session:
        for length, sentence in zip(lengths, public_models.SENTENCES, strict=True):
            assert_like_onnx_runtime(
                session,
                path,
                public_models.minilm_request(sentence, length),
                0.03 if npu == "qnn" else 0.001,
            )
