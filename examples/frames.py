"""Two models in a pipeline: one finds digits in each frame, and the next reads them.

The camera, the finder and the reader all work at once. Frames hold any number of digits, and
their crops share the reader's batches.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator

import numpy as np
from digits import train
from numpy.typing import NDArray
from onnx import TensorProto, helper
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import npuasync

CELLS = 6


def make_finder() -> bytes:
    """Gives the brightest pixel of each cell of a frame."""
    graph = helper.make_graph(
        [helper.make_node("MaxPool", ["frame"], ["ink"], kernel_shape=[8, 8], strides=[8, 8])],
        "finder",
        [helper.make_tensor_value_info("frame", TensorProto.FLOAT, [1, 1, 8, 8 * CELLS])],
        [helper.make_tensor_value_info("ink", TensorProto.FLOAT, [1, 1, 1, CELLS])],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    return model.SerializeToString()


async def main() -> None:
    pixels, labels = load_digits(return_X_y=True)
    seen, unseen, seen_labels, truth = train_test_split(pixels / 16, labels, random_state=0)
    frames: deque[NDArray[np.float64]] = deque()
    written: deque[str] = deque()

    def camera() -> Iterator[NDArray[np.float64]]:
        chance = np.random.default_rng(0)
        for _ in range(40):
            time.sleep(0.002)  # It blocks, as a camera does, but not the loop.
            picks = chance.integers(len(unseen), size=chance.integers(CELLS + 1))
            cells = np.zeros((CELLS, 64))
            cells[: len(picks)] = unseen[picks]
            frames.append(cells)
            written.append("".join(map(str, truth[picks])))
            yield np.hstack(cells.reshape(-1, 8, 8))[None, None]

    async def crops(found: AsyncIterator[dict[str, NDArray[np.float32]]]) -> AsyncIterator[object]:
        async for outputs in found:
            yield frames.popleft()[outputs["ink"].ravel() > 0.5]

    async with (
        await npuasync.compile(make_finder()) as finder,
        await npuasync.compile(train(seen, seen_labels), batching=npuasync.Batching()) as reader,
        finder.map(camera()) as found,
        reader.map(crops(found)) as results,
    ):
        read = ["".join(map(str, outputs["y"].argmax(axis=1))) async for outputs in results]

    for ours, theirs in list(zip(read, written, strict=True))[:8]:
        print(f"written {theirs:{CELLS}}  read {ours}")
    right = sum(ours == theirs for ours, theirs in zip(read, written, strict=True))
    print(f"{right} of {len(read)} frames read correctly")


if __name__ == "__main__":
    asyncio.run(main())
