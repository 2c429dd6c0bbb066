"""A producer process writes frames into shared memory, and the model reads them where they lie.

Only the number of a slot crosses the socket. A slot goes back once its run has returned.
"""

import asyncio
import mmap
import socket
import subprocess
import sys
import tempfile

import numpy as np
from onnx import TensorProto, helper

import npuasync

SHAPE, SLOTS, FRAMES = (1, 3, 480, 640), 3, 30
FRAME_BYTES = 4 * int(np.prod(SHAPE))


def produce(memory: int, line: socket.socket) -> None:
    slots = np.frombuffer(mmap.mmap(memory, 0), np.float32).reshape(SLOTS, *SHAPE)
    for number in range(FRAMES):
        (slot,) = line.recv(1)
        slots[slot] = number
        line.send(bytes([slot]))


def make_model() -> bytes:
    """Gives the mean of each colour."""
    graph = helper.make_graph(
        [helper.make_node("GlobalAveragePool", ["frame"], ["colour"])],
        "colour",
        [helper.make_tensor_value_info("frame", TensorProto.FLOAT, SHAPE)],
        [helper.make_tensor_value_info("colour", TensorProto.FLOAT, [1, 3, 1, 1])],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    return model.SerializeToString()


async def consume(memory: int, line: socket.socket) -> None:
    slots = [
        npuasync.Buffer.from_fd(memory, SHAPE, np.float32, offset=slot * FRAME_BYTES)
        for slot in range(SLOTS)
    ]
    loop, right = asyncio.get_running_loop(), 0
    async with await npuasync.compile(make_model()) as session:
        colour = session.buffer("colour")
        await loop.sock_sendall(line, bytes(range(SLOTS)))
        for number in range(FRAMES):
            (slot,) = await loop.sock_recv(line, 1)
            await session.run(slots[slot], out=colour)
            right += round(float(colour.numpy().mean())) == number
            if number + SLOTS < FRAMES:
                await loop.sock_sendall(line, bytes([slot]))
    print(f"{right} of {FRAMES} frames arrived, with {session.stats().bytes_copied} bytes copied")


def main() -> None:
    ours, theirs = socket.socketpair()
    with tempfile.TemporaryFile(dir="/dev/shm") as memory:
        memory.truncate(SLOTS * FRAME_BYTES)
        shared = memory.fileno(), theirs.fileno()
        with subprocess.Popen([sys.executable, __file__, *map(str, shared)], pass_fds=shared), ours:
            theirs.close()
            ours.setblocking(False)
            asyncio.run(consume(memory.fileno(), ours))


if __name__ == "__main__":
    if sys.argv[1:]:
        produce(int(sys.argv[1]), socket.socket(fileno=int(sys.argv[2])))
    else:
        main()
