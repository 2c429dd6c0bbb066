"""Reads handwritten digits, and draws each above the model's answer.

A small network is trained on the spot and exported to ONNX, so nothing is downloaded. The digits
are those that scikit-learn ships: the UCI set of E. Alpaydin and C. Kaynak.

Given a path, it saves the model there.
"""

import asyncio
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import npuasync

SHADES = " .:+#@"


def train(images: NDArray[np.float64], labels: NDArray[np.int64]) -> bytes:
    network = MLPClassifier((64,), solver="lbfgs", random_state=0).fit(images, labels)
    arrays = zip(("w0", "w1", "b0", "b1"), network.coefs_ + network.intercepts_, strict=True)
    graph = helper.make_graph(
        [
            helper.make_node("Gemm", ["x", "w0", "b0"], ["sums"]),
            helper.make_node("Relu", ["sums"], ["hidden"]),
            helper.make_node("Gemm", ["hidden", "w1", "b1"], ["y"]),
        ],
        "digits",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", 64])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["rows", 10])],
        [numpy_helper.from_array(array.astype(np.float32), name) for name, array in arrays],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    return model.SerializeToString()


def draw(images: NDArray[np.float64], answers: list[int]) -> None:
    levels = np.rint(images.reshape(-1, 8, 8) * (len(SHADES) - 1)).astype(int)
    for line in levels.transpose(1, 0, 2):
        print("".join(SHADES[level] * 2 for level in line.ravel()))
    print("".join(f"read as {answer}".center(16) for answer in answers), end="\n\n")


async def main() -> None:
    pixels, labels = load_digits(return_X_y=True)
    seen, unseen, seen_labels, truth = train_test_split(pixels / 16, labels, random_state=0)
    model = train(seen, seen_labels)
    for path in sys.argv[1:]:
        Path(path).write_bytes(model)

    async with await npuasync.compile(model) as session:
        results = await asyncio.gather(*(session.run({"x": image[None]}) for image in unseen))

    answers = [int(result["y"].argmax()) for result in results]
    for start in (0, 5):
        draw(unseen[start : start + 5], answers[start : start + 5])
    right = np.count_nonzero(truth == answers)
    print(f"{right} of {len(truth)} unseen digits read correctly, on {session.device}")


if __name__ == "__main__":
    asyncio.run(main())
