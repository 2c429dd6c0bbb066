"""The models that are timed, and the requests that they get."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from support import onnx_models, oracles

TEXT = ("input_ids", "attention_mask", "token_type_ids")


@dataclass(frozen=True)
class Workload:
    engine: str
    # Returns the model's path; it may write the model into the folder that it is given.
    prepare: Callable[[Path], Path]
    request: Callable[[np.random.Generator], dict[str, np.ndarray]]
    count: int = 19
    # For batching, the inputs that may be padded with zeros.
    padded: tuple[str, ...] = ()

    def requests(self):
        random = np.random.default_rng(0)
        return [self.request(random) for _ in range(self.count)]


def built(make):
    def prepare(folder):
        (folder / "model.onnx").write_bytes(make().SerializeToString())
        return folder / "model.onnx"

    return prepare


def precompiled(make):
    def prepare(folder):
        oracles.precompile(make(), folder / "model.onnx")
        return folder / "model.onnx"

    return prepare


def public(name):
    return lambda _: oracles.SHARED / "models" / name


def noise(name, *shape, dtype="float32"):
    scale = 255 if dtype == "uint8" else 1
    return lambda random: {name: (random.random(shape) * scale).astype(dtype)}


def tokens(random, length):
    ids = random.integers(1000, 30000, (1, length))
    return dict(zip(TEXT, (ids, ids * 0 + 1, ids * 0), strict=True))


def sentence(random):
    return tokens(random, random.integers(6, 25))


def query(random):
    return tokens(random, int(np.clip(round(random.lognormal(np.log(11), 0.6)), 3, 64)))


WORKLOADS = {
    "tiny-mlp": Workload("onnx", built(onnx_models.mlp), noise("x", 1, 64)),
    "ranker": Workload(
        "onnx", built(lambda: onnx_models.mlp((512, 1024, 1024, 256, 1))), noise("x", 1, 512)
    ),
    "kws": Workload("tflite", public("kws_dscnn_hybrid.tflite"), noise("input_1", 1, 49, 10, 1)),
    "minilm": Workload("onnx", lambda _: oracles.minilm_file(), sentence),
    "minilm-queries": Workload("onnx", lambda _: oracles.minilm_file(), query, 997, TEXT),
    "resnet50": Workload("onnx", built(onnx_models.resnet50), noise("x", 1, 3, 224, 224)),
    "yunet-640": Workload("onnx", public("yunet_n_dynamic.onnx"), noise("input", 1, 3, 640, 640)),
    "deeplab": Workload(
        "tflite",
        public("deeplabv3_dm05_uint8.tflite"),
        noise("MobilenetV2/MobilenetV2/input", 1, 513, 513, 3, dtype="uint8"),
    ),
    "nnapi-mlp": Workload("nnapi", built(lambda: onnx_models.mlp(rows=1)), noise("x", 1, 64)),
    "nnrt-mlp": Workload("nnrt", built(lambda: onnx_models.mlp(rows=1)), noise("x", 1, 64)),
    "qnn-mlp": Workload("qnn", precompiled(lambda: onnx_models.mlp(rows=1)), noise("x", 1, 64)),
    "qnn-conv": Workload("qnn", precompiled(onnx_models.quantized_conv), noise("x", 1, 2, 32, 32)),
}
