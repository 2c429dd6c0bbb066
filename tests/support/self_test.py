"""Writes the cases of `devices --check`: `PYTHONPATH=tests python -m support.self_test`."""

from pathlib import Path

import numpy as np

import npuasync

from support import oracles, tflite_operators

FILE = Path(npuasync.__file__).parent / "_cli" / "self_test.npz"
OPERATORS = """
    ADD MUL CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED AVERAGE_POOL_2D MAX_POOL_2D
    MEAN SOFTMAX LOGISTIC TANH CONCATENATION PAD TRANSPOSE RESIZE_BILINEAR
"""


def arrays():
    """Of each operator, the first draw that is neither trivial nor large."""
    for op in OPERATORS.split():
        for storage in ("float32", "int8"):
            for seed in range(100):
                model, inputs = tflite_operators.case(tflite_operators.SMOOTH[op], seed, storage)
                made = inputs | oracles.run_tflite(model, inputs)
                if (
                    made["y"].size >= 16
                    and len(model) + sum(it.size for it in made.values()) < 2000
                ):
                    break
            made["model"] = np.frombuffer(model, np.uint8)
            yield from ((f"{op} {storage}/{name}", array) for name, array in made.items())


if __name__ == "__main__":
    np.savez_compressed(FILE, **dict(arrays()))
