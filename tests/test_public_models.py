"""Real models give what their reference engine gives."""

import json

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images
from tokenizers import Tokenizer

import npuasync

from support import oracles
from support.checks import assert_same

INDEX = oracles.SHARED / "models" / "index.json"
ABSENT = pytest.param(None, marks=pytest.mark.skip(f"{INDEX} is absent"))
ENTRIES = json.loads(INDEX.read_text()) if INDEX.exists() else []


def from_photograph(photograph, dtype, shape):
    """The picture itself for an image input, and a strip of its pixels for any other."""
    image = Image.fromarray(photograph)
    if len(shape) == 4 and shape[3] == 3:
        pixels = np.asarray(image.resize(shape[2:0:-1]))[None]
    elif len(shape) == 4 and shape[1] == 3:
        pixels = np.asarray(image.resize(shape[3:1:-1])).transpose(2, 0, 1)[None]
    else:
        pixels = np.resize(photograph[200:], shape)
    return {"uint8": pixels, "int8": (pixels ^ 128).view("int8")}.get(
        dtype, pixels / np.float32(255)
    )


@pytest.mark.parametrize("threads", [1, None])
@pytest.mark.parametrize("entry", [pytest.param(e, id=e["file"]) for e in ENTRIES] or [ABSENT])
def test_a_public_model_matches_its_engine(entry, threads):
    path = INDEX.with_name(entry["file"])
    reference = {"onnx": oracles.run_onnx, "tflite": oracles.run_tflite}[entry["format"]]
    with npuasync.compile_sync(path, threads=threads) as session:
        requests = [
            {
                spec.name: from_photograph(photograph, known["dtype"], known["shape"])
                for spec, known in zip(session.inputs, entry["inputs"], strict=True)
            }
            for photograph in load_sample_images().images
        ]
        if session.inputs[0].shape[0] != 1:
            (name,) = requests[0]
            requests.append({name: np.concatenate([request[name] for request in requests])})
            empty = session.run_sync(requests[0][name][:0])
            assert [len(array) for array in empty.values()] == [0] * len(session.outputs)
        expected = [reference(path, inputs) for inputs in requests]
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
    try:
        path, vocabulary = oracles.minilm_file(), oracles.minilm_file("tokenizer.json")
    except OSError as error:
        pytest.skip(f"all-MiniLM-L6-v2 cannot be downloaded: {error}")
    tokenizer = Tokenizer.from_file(str(vocabulary)).compile()
    reference = oracles.onnx_session(path)
    sentences = ["A cat sleeps.", "The harbour froze over in January, for the first time in years."]
    async with await npuasync.compile(path) as session:
        for sentence in sentences:
            ids = np.array([[token for token in tokenizer.encode(sentence).ids if token]] * 2)
            inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
            assert_same(await session.run(inputs), oracles.run_session(reference, inputs), 1e-5)
        empty = await session.run({name: array[:0] for name, array in inputs.items()})
        assert empty["last_hidden_state"].shape == (0, ids.shape[1], 384)
