"""Connects the core's calls to the event loop of the task that waits for them."""

import contextvars
import sys
import weakref
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Protocol

from npuasync._core import Call
from npuasync._loops.on_asyncio import connect
from npuasync._loops.on_trio import TrioBridge


class Bridge(Protocol):
    def perform[T](self, start: Callable[..., Call[T]], /, *arguments: Any) -> Awaitable[T]:
        """Starts a call and waits for it. Cancelling the wait cancels the call."""

    def watch(self, call: Call[Any], callback: Callable[[], object], /) -> None:
        """Calls `callback` on the loop once `call` is done. It must not raise."""


# By the id of their asyncio loop or trio token. A loop keeps its bridge alive and the bridge
# keeps the loop, so an id is never reused while its bridge lives.
_bridges: dict[int, weakref.ref[Bridge]] = {}


def in_trio() -> bool:
    """Trio may run inside an asyncio loop: in a notebook, or in guest mode."""
    sniffio = sys.modules.get("sniffio")
    return sniffio is not None and sniffio.thread_local.name == "trio"


def current_bridge() -> Bridge:
    """On the path of every request, hence no `WeakValueDictionary`."""
    if is_trio := in_trio():
        loop = sys.modules["trio"].lowlevel.current_trio_token()
    else:
        loop = (asyncio := sys.modules.get("asyncio")) and asyncio._get_running_loop()
    known = _bridges.get(id(loop))
    if known is not None and (bridge := known()) is not None:
        return bridge
    if loop is None:
        raise RuntimeError("this needs a running asyncio or trio loop; threads have the sync forms")
    # In an empty context, so that the loop does not keep this caller's variables for ever.
    bridge = TrioBridge(loop) if is_trio else contextvars.Context().run(connect, loop)
    _bridges[id(loop)] = weakref.ref(bridge, partial(_bridges.pop, id(loop)))
    return bridge
