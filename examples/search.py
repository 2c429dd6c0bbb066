"""Semantic search: `python examples/search.py MODEL.onnx TOKENIZER.json [QUERY ...]`.

The files are those of a BERT-style sentence encoder, such as all-MiniLM-L6-v2. Documents and
queries share batches, and queries go first.
"""

import asyncio
import sys

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

import npuasync

DOCUMENTS = [
    "Knead the dough, then let it rise for two hours before baking.",
    "The night train to Vienna leaves from platform four.",
    "Water tomato plants deeply, and only when the soil is dry.",
    "A flat bicycle tyre needs a patch, some glue and a pump.",
    "Jupiter has dozens of moons, and the largest is bigger than Mercury.",
    "Interest on the loan is paid at the end of each month.",
]
QUERIES = ["how do I make bread", "fixing a puncture", "satellites of a planet"]
PAD = {"input_ids": 0, "attention_mask": 0, "token_type_ids": 0}


def meaning(outputs: dict[str, NDArray[np.float32]]) -> NDArray[np.float32]:
    # Padding is cut off again, so every token is the text's own.
    vector = outputs["last_hidden_state"][0].mean(axis=0)
    return vector / np.linalg.norm(vector)


async def main(model: str, vocabulary: str, *queries: str) -> None:
    tokenizer = Tokenizer.from_file(vocabulary).compile()

    def tokenize(text: str) -> dict[str, NDArray[np.int64]]:
        ids = np.array([[token for token in tokenizer.encode(text).ids if token]])
        return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}

    async with await npuasync.compile(model, batching=npuasync.Batching(), pad=PAD) as session:
        async with session.map(map(tokenize, DOCUMENTS), priority=-1) as results:
            index = np.stack([meaning(outputs) async for outputs in results])

        async def search(query: str) -> str:
            outputs = await session.run(tokenize(query), timeout=5)
            return f"{query}: {DOCUMENTS[np.argmax(index @ meaning(outputs))]}"

        print(*await asyncio.gather(*map(search, queries or QUERIES)), sep="\n")
        print(f"runs by their number of rows: {session.stats().batch_sizes}")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
