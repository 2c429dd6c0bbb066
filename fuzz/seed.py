"""Fills `fuzz/corpus` with small models of every operator, for the fuzzer to start from."""

from pathlib import Path

from support import (
    nnapi_blobs,
    nnapi_vectors,
    onnx_models,
    onnx_operators,
    tflite_models,
    tflite_operators,
)

HERE = Path(__file__).parent
LARGEST = 8 << 10


def uses(table, storages):
    for row in table.SMOOTH.values():
        yield from (table.case(row, seed, it)[0] for seed in range(3) for it in storages)
    for row in table.EXACT.values():
        yield from (table.case(row, seed, "float32")[0] for seed in range(3))


def onnx_seeds():
    yield from uses(onnx_operators, ["float32"])
    yield onnx_models.repeated_matmul(2)
    context = {"source": "QNN", "ep_cache_context": "a.bin", "io_name_overrides": "r=s"}
    nodes = [
        onnx_models.node("Relu", ["x"], ["r"]),
        onnx_models.node("EPContext", ["r", "w"], ["y"], embed_mode=0, **context),
    ]
    ends = [onnx_models.value(name, [2]) for name in "xy"]
    yield onnx_models.encoded(nodes, ends[:1], ends[1:], {"w": [1.0]})


def tflite_seeds():
    yield from uses(tflite_operators, ["float32", "int8"])
    yield from (tflite_models.two_signatures(), tflite_models.running_total())
    yield tflite_models.with_weights_appended(tflite_models.dense())


def nnapi_seeds():
    yield from (nnapi_blobs.dense(), nnapi_blobs.dense(rows=0), nnapi_blobs.tile_by_input())
    if nnapi_vectors.FOLDER.exists():
        yield from (blob for _, blob, *_ in nnapi_vectors.cases())


def sealed_seeds():
    yield from (path.read_bytes() for path in (HERE.parent / "tests/fixtures").glob("*.npuasync"))
    yield from (nnapi_blobs.dense(), tflite_models.dense().encode(), onnx_models.identity())


for seeds in (onnx_seeds, tflite_seeds, nnapi_seeds, sealed_seeds):
    folder = HERE / "corpus" / seeds.__name__.removesuffix("_seeds")
    folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        if len(seed) <= LARGEST:
            (folder / f"seed{number}").write_bytes(seed)
