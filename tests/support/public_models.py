"""The public models beside the checkout, and MiniLM, with realistic inputs."""

import json

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images
from tokenizers import Tokenizer

from support import oracles

INDEX = oracles.SHARED / "models" / "index.json"
ENTRIES = (
    {entry["file"]: entry for entry in json.loads(INDEX.read_text())} if INDEX.exists() else {}
)
SENTENCES = ["A cat sleeps.", "The harbour froze over in January, for the first time in years."]


def path_of(entry):
    return INDEX.with_name(entry["file"])


def run_engine(entry, inputs):
    run = {"onnx": oracles.run_onnx, "tflite": oracles.run_tflite}[entry["format"]]
    return run(path_of(entry), inputs)


def from_photograph(photograph, dtype, shape):
    """The picture itself for an image input, and a strip of its pixels for any other."""
    image = Image.fromarray(photograph)
    if len(shape) == 4 and shape[3] == 3:
        pixels = np.asarray(image.resize(shape[2:0:-1]))[None]
    elif len(shape) == 4 and shape[1] == 3:
        pixels = np.asarray(image.resize(shape[3:1:-1])).transpose(2, 0, 1)[None]
    else:
        pixels = np.resize(photograph[200:], shape)
    stored = {"uint8": pixels, "int8": (pixels ^ 128).view("int8")}
    return np.ascontiguousarray(stored.get(dtype, pixels / np.float32(255)))


def photograph_requests(entry, names):
    """`names` are those of the inputs, which for TFLite may be a signature's."""
    return [
        {
            name: from_photograph(photograph, known["dtype"], known["shape"])
            for name, known in zip(names, entry["inputs"], strict=True)
        }
        for photograph in load_sample_images().images
    ]


def minilm_request(sentence, length=None, rows=1):
    tokenizer = Tokenizer.from_file(str(oracles.minilm_file("tokenizer.json"))).compile()
    tokens = [token for token in tokenizer.encode(sentence).ids if token]
    ids = np.array([tokens + [0] * ((length or 0) - len(tokens))] * rows)
    return {"input_ids": ids, "attention_mask": np.minimum(ids, 1), "token_type_ids": ids * 0}
