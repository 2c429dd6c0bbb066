"""A loop's port: workers post results to it, and then make its socket readable."""

import weakref
from typing import TYPE_CHECKING

from npuasync._core import Port

if TYPE_CHECKING:
    import socket
    from asyncio import AbstractEventLoop


def open_port(loop: AbstractEventLoop | None) -> tuple[Port, socket.socket]:
    # The loop has imported it, which a program without one need not.
    import socket

    reader, writer = socket.socketpair()
    reader.setblocking(False)
    writer.setblocking(False)
    port = Port(reader, writer, loop)
    # Not at exit: another exit handler may still await something.
    weakref.finalize(port, reader.close).atexit = False
    return port, reader
