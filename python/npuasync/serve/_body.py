"""Reads a request's body, and never more than its limit."""

import asyncio
import zlib

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from npuasync.serve._refusals import Refusal

_WINDOW_BITS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}
# What the loop itself inflates at a time. A thread does the rest.
_BRIEF_INFLATION = 256 << 10
# The rest of the body is left unread, so the connection is of no more use.
_CLOSE = {"connection": "close"}


async def read_body(headers: dict[bytes, bytes], receive: Receive, limit: int) -> bytes:
    if (length := read_length(headers, b"content-length")) and length > limit:
        raise _too_large(limit)
    encoding = headers.get(b"content-encoding")
    inflater = None if encoding in (None, b"identity") else _Inflater(encoding or b"")
    pieces, received, size = [], 0, 0
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        piece = message.get("body", b"")
        received += len(piece)
        pieces.append(await inflater.feed(piece, limit - size + 1) if inflater else piece)
        size += len(pieces[-1])
        if size > limit or received > limit:
            raise _too_large(limit)
        if not message.get("more_body"):
            if inflater and not inflater.is_whole:
                raise Refusal(400, "the compressed body is cut short, or more follows it")
            return b"".join(pieces)


def read_length(headers: dict[bytes, bytes], name: bytes) -> int | None:
    text = headers.get(name)
    if text is not None and not (text.isdigit() and len(text) < 20):
        raise Refusal(400, f"the header {name.decode()} must be a number of bytes")
    return None if text is None else int(text)


def _too_large(limit: int) -> Refusal:
    return Refusal(413, f"the body is over the limit of {limit} bytes", _CLOSE)


class _Inflater:
    def __init__(self, encoding: bytes) -> None:
        if encoding.lower() not in _WINDOW_BITS:
            raise Refusal(415, "the content encoding must be gzip or deflate", _CLOSE)
        self._stream = zlib.decompressobj(_WINDOW_BITS[encoding.lower()])

    @property
    def is_whole(self) -> bool:
        return self._stream.eof and not self._stream.unused_data

    async def feed(self, piece: bytes, most: int) -> bytes:
        stream = self._stream
        try:
            data = stream.decompress(piece, min(most, _BRIEF_INFLATION))
            if _BRIEF_INFLATION == len(data) < most:
                rest = stream.unconsumed_tail, most - len(data)
                data += await asyncio.to_thread(stream.decompress, *rest)
        except zlib.error as error:
            raise Refusal(400, f"the compressed body is damaged: {error}", _CLOSE) from None
        return data
