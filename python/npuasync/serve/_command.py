"""`npuasync serve`: the app on uvicorn."""

import argparse
import asyncio
import gc
import inspect
import ipaddress
import logging
import os
import signal
import socket
import sys
import tomllib
from pathlib import Path
from typing import Any

import uvicorn

import npuasync
from npuasync._text import as_text, complain
from npuasync.serve._app import App
from npuasync.serve._connection import Connection
from npuasync.serve._models import Model, logger

_VENDORS = {"qnn": npuasync.Qnn, "nnapi": npuasync.Nnapi, "nnrt": npuasync.Nnrt}
_BACKLOG = 2048
_ALLOCATIONS_PER_COLLECTION = 20_000


def run(options: argparse.Namespace) -> None:
    token = os.environ.get("NPUASYNC_TOKEN")
    if options.token_file:
        token = options.token_file.read_text("utf-8-sig").strip()
    app = App(_models(options), token=token, max_body=options.max_body << 20)
    family, *_, address = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)[0]
    if not (token or options.no_auth or ipaddress.ip_address(address[0]).is_loopback):
        raise ValueError(
            f"other machines can reach {options.host}, so it needs a token in NPUASYNC_TOKEN or "
            "--token-file; or pass --no-auth"
        )
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        http=Connection,
        ws="none",
        backlog=_BACKLOG,
        timeout_graceful_shutdown=options.drain,
    )
    logger.addHandler(_Terminal(logging.WARNING))
    # uvicorn raises the signal again once it has drained, and that was a clean end.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with (
        socket.create_server(address, family=family, backlog=_BACKLOG) as listener,
        asyncio.Runner(loop_factory=config.get_loop_factory()) as runner,
    ):
        # Connections inherit it.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        runner.run(_serve(app, uvicorn.Server(config), listener))


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain(record.getMessage())


async def _serve(app: App, server: uvicorn.Server, listener: socket.socket) -> None:
    host, port, *_ = listener.getsockname()
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    print(f"listening on {url}", flush=True)

    async def announce() -> bool:
        """Tells whether a model has failed, which the app has logged."""
        try:
            sessions = await app.ready()
        except Exception:
            server.should_exit = True
            return True
        # A full collection would stall all requests, and brief ones leave no cycles.
        gc.freeze()
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
        for name, session in sessions.items():
            print(as_text(f"{name} is ready on {session.device}"), flush=True)
        return False

    announcing = asyncio.create_task(announce())
    await server.serve([listener])
    if announcing.done() and not announcing.cancelled() and announcing.result():
        sys.exit(1)


def _models(options: argparse.Namespace) -> dict[str, Model]:
    """A table of the configuration overrides the flags."""
    flags = {
        "device": options.device,
        "shapes": options.shape,
        "fallback": options.fallback,
        "max_queue": options.max_queue,
        "pad": dict(options.pad) or None,
        "batching": options.batch and {"max_size": options.batch, "max_wait": options.max_wait},
    }
    if options.max_wait and not options.batch:
        raise ValueError("--max-wait needs --batch")
    tables: dict[str, Any] = {}
    for path in options.models:
        if tables.setdefault(path.stem, {"path": path})["path"] != path:
            raise ValueError(f"two models would be named {path.stem!r}; name them in --config")
    if options.config:
        for name, table in tomllib.loads(options.config.read_text("utf-8-sig")).items():
            if not isinstance(table, dict):
                raise ValueError(f"{name!r} in {options.config} must lie in a model's table")
            if "path" in table:
                table["path"] = options.config.parent / str(table["path"])
            tables[name] = tables.get(name, {}) | table
    if not tables:
        raise ValueError("name a model, or a --config that has one")
    return {name: _model(name, flags | table) for name, table in tables.items()}


def _model(name: str, table: dict[str, Any]) -> Model:
    try:
        path: Path = table.pop("path")
        batching = table["batching"] = {} if table["batching"] is True else table["batching"]
        table["batching"] = npuasync.Batching(**batching) if isinstance(batching, dict) else None
        if batching and not table["batching"]:
            raise TypeError("batching must be a table, true or false")
        for vendor in _VENDORS.keys() & table.keys():
            table["options"] = _VENDORS[vendor](**table.pop(vendor))
        inspect.signature(npuasync.compile).bind(path, **table)
    except KeyError:
        raise ValueError(f"the model {name!r} has no path") from None
    except TypeError as error:
        raise ValueError(f"the model {name!r}: {error}") from None
    return Model(path, **table)
