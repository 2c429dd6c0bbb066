"""A Ray Serve deployment whose replicas each hold a session."""

import os
import tempfile
from pathlib import Path
from typing import Any

from ray import serve

from npuasync._compile import Model as Source
from npuasync._future import Outputs
from npuasync.ray._nodes import ANYWHERE, Parcel, actor_options, cores_of
from npuasync.serve._app import App
from npuasync.serve._models import Model, load

# Serve keeps a deployment's arguments in the cluster's store, which takes only so much.
_MOST_BYTES = 200 << 20
# Ray's own default would keep a replica from ever seeing a batch.
_ONGOING_REQUESTS = 256


class _Replica:
    async def __init__(  # type: ignore[misc]
        self, name: str, model: Parcel | Source, options: dict[str, Any]
    ) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="npuasync-")
        source = model.unpack(self._folder) if isinstance(model, Parcel) else model
        self._session = await load(Model(source, **options))
        self._app = App({name: self._session})

    def __serve_build_asgi_app__(self) -> App:
        return self._app

    async def run(
        self, inputs: object, *, timeout: float | None = None, priority: int = 0
    ) -> Outputs:
        return await self._session.run(inputs, timeout=timeout, priority=priority)

    async def describe(self) -> dict[str, Any]:
        session = self._session
        fields = ("inputs", "outputs", "device", "cache_state", "load_time")
        return {field: getattr(session, field) for field in fields} | {"stats": session.stats()}

    async def __del__(self) -> None:
        if hasattr(self, "_session"):
            await self._session.aclose()
        self._folder.cleanup()


def deployment(
    model: Source,
    *,
    name: str | None = None,
    device: str = "auto",
    ship: bool = True,
    serve_options: dict[str, Any] | None = None,
    **options: Any,
) -> serve.Application:
    """An application for `serve.run`. Its handle has `run` and `describe`, and over HTTP it speaks
    the Open Inference Protocol.

    Args:
        name: Of the deployment, and of the model in paths. By default its file's stem, or "model".
        device: Replicas go only to nodes that have it.
        ship: With False, the model's path is opened on each node.
        serve_options: Those of `serve.deployment`, such as `num_replicas`.
        options: Those of `npuasync.compile`.
    """
    name = name or (Path(model).stem if isinstance(model, str | os.PathLike) else "model")
    settings: dict[str, Any] = {"name": name, "max_ongoing_requests": _ONGOING_REQUESTS}
    settings |= serve_options or {}
    actor = settings["ray_actor_options"] = actor_options(
        device, settings.get("ray_actor_options", {})
    )
    parcel = Parcel.pack(model) if ship else None
    if parcel is not None and len(parcel) > _MOST_BYTES:
        raise ValueError(
            f"Ray Serve cannot ship a model of over {_MOST_BYTES >> 20} MiB; "
            "put it at one path on every node, and pass ship=False"
        )
    # A replica keeps to the cores that Ray counts for it.
    options = {"threads": 1, "device": device} | options
    if device in ANYWHERE:
        options.setdefault("workers", cores_of(actor))
    replica = serve.deployment(**settings)(serve.ingress()(_Replica))
    application: serve.Application = replica.bind(
        name, model if parcel is None else parcel, options
    )
    return application
