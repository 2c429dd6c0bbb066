"""The ASGI app: its routes, its guard and the life of its models."""

import asyncio
import contextlib
import hmac
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, final

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

import npuasync
from npuasync import Session
from npuasync._compile import Model as Source
from npuasync._options import check_count
from npuasync.serve._body import read_body, read_length
from npuasync.serve._disconnects import Disconnects
from npuasync.serve._metrics import Metrics
from npuasync.serve._models import Model, load, logger
from npuasync.serve._protocol import VERSION, Inference, describe
from npuasync.serve._refusals import REFUSED, Refusal, answer_to

MAX_BODY = 256 << 20
# For sessions to close, once the server has drained. A driver may hang.
_CLOSE_SECONDS = 5
_HEADER_LENGTH = b"inference-header-content-length"
_JSON, _BINARY = (
    (b"content-type", b"application/json"),
    (b"content-type", b"application/octet-stream"),
)


@final
class App:
    """Serves models by name, on an asyncio server.

    They load when the server starts, or with the first request if the app is mounted in another.
    A `Session` is served as it is, and stays its owner's to close.

    Args:
        token: If given, every route but those of health needs it as a bearer token.
        max_body: The most bytes of a request, before and after decompression.
    """

    def __init__(
        self,
        models: Mapping[str, Source | Model | Session],
        *,
        token: str | None = None,
        max_body: int = MAX_BODY,
    ) -> None:
        if unfit := [name for name in models if not name or "/" in name]:
            raise ValueError(f"a model's name is part of a path, so it cannot be {unfit[0]!r}")
        if token == "":
            raise ValueError("the token is empty")
        check_count("max_body", max_body, 2**62)
        self._models, self._token, self._max_body = dict(models), token, max_body
        self._sessions: dict[str, Session] = {}
        self._outputs: dict[str, dict[str, Any]] = {}
        self._loading: dict[str, asyncio.Task[None]] = {}
        self._errors: Counter[int] = Counter()
        self._disconnects = Disconnects()
        models_at = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
        routes = [Route(f"{at}/infer", _Raw(self._infer), methods=["POST"]) for at in models_at]
        routes += [Route(f"{at}/ready", self._model_ready) for at in models_at]
        routes += [Route(at, self._model_metadata) for at in models_at]
        routes += [
            Route("/v2/health/live", self._live),
            Route("/v2/health/ready", self._ready),
            Route("/v2", self._metadata),
            Route("/metrics", self._metrics),
        ]
        self._router = Router(routes, redirect_slashes=False, lifespan=self.lifespan)
        # Routing takes longer than a small model's run.
        self._shortcuts = {f"/v2/models/{name}/infer": {"name": name} for name in models}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._loading:
            self._start()
        # With this key the router raises its errors, rather than answering in plain text.
        scope.setdefault("app", self)
        try:
            usual = scope.get("method") == "POST" and not scope.get("root_path")
            if usual and (found := self._shortcuts.get(scope["path"])):
                scope["path_params"] = found
                await self._infer(scope, receive, send)
            else:
                await self._router(scope, receive, send)
        except ClientDisconnect:
            self._errors[499] += 1
            await Response(status_code=499)(scope, receive, send)
        except REFUSED as error:
            answer = answer_to(error)
            self._errors[answer.status_code] += 1
            if answer.status_code == 500:
                logger.error("a request failed: %s", error)
            await answer(scope, receive, send)

    @contextlib.asynccontextmanager
    async def lifespan(self, _: object = None) -> AsyncIterator[None]:
        """Loads the models in the background, and closes them. For the app that mounts this."""
        self._start()
        try:
            yield
        finally:
            for task in self._loading.values():
                task.cancel()
            own = [it for name, it in self._sessions.items() if it is not self._models[name]]
            self._sessions.clear()
            self._loading.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(asyncio.gather(*map(Session.aclose, own)), _CLOSE_SECONDS)

    async def ready(self) -> Mapping[str, Session]:
        """Waits until all models are warm, or raises what kept one from loading."""
        self._start()
        await asyncio.shield(asyncio.gather(*self._loading.values()))
        return dict(self._sessions)

    def _start(self) -> None:
        for name in self._models.keys() - self._loading.keys():
            self._loading[name] = task = asyncio.create_task(self._load(name), name=name)
            task.add_done_callback(_log_failure)
            # At once, so that the first request finds it.
            if isinstance(model := self._models[name], Session):
                with contextlib.suppress(ValueError):
                    self._offer(name, model)

    async def _load(self, name: str) -> None:
        model = self._models[name]
        if not isinstance(model, Session):
            model = await load(model if isinstance(model, Model) else Model(model))
        self._offer(name, model)

    def _offer(self, name: str, session: Session) -> None:
        self._outputs[name] = {spec.name: describe(spec) for spec in session.outputs}
        for spec in session.inputs:
            describe(spec)
        self._sessions[name] = session

    def _authorize(self, scope: Scope) -> None:
        if self._token is not None:
            scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(given, self._token.encode()):
                headers = {"www-authenticate": "Bearer", "connection": "close"}
                raise Refusal(401, "the request needs the right bearer token", headers)

    def _find(self, scope: Scope) -> tuple[str, Session]:
        self._authorize(scope)
        name, version = scope["path_params"]["name"], scope["path_params"].get("version", VERSION)
        if (session := self._sessions.get(name)) and version == VERSION:
            return name, session
        if name not in self._models:
            raise Refusal(404, f"there is no model {name!r}; there are {list(self._models)}")
        if version != VERSION:
            raise Refusal(404, f"the only version of a model is {VERSION}")
        task = self._loading[name]
        state = "failed to load; the server's log says why" if task.done() else "is loading"
        raise Refusal(503, f"the model {name!r} {state}")

    async def _infer(self, scope: Scope, receive: Receive, send: Send) -> None:
        (name, session), headers = self._find(scope), dict(scope["headers"])
        request = Inference(
            await read_body(headers, receive, self._max_body),
            read_length(headers, _HEADER_LENGTH),
            self._outputs[name],
        )
        future = session.submit(request.inputs, timeout=request.timeout, priority=request.priority)
        # The session has its copy, and a queue of large requests should not hold two.
        request.inputs.clear()
        body, json_length = request.answer(name, await self._disconnects.wait(future, receive))
        sent = [(b"content-length", b"%d" % len(body))]
        sent += [_JSON] if json_length is None else [_BINARY, (_HEADER_LENGTH, b"%d" % json_length)]
        await send({"type": "http.response.start", "status": 200, "headers": sent})
        await send({"type": "http.response.body", "body": body})

    async def _live(self, _: Request) -> Response:
        return JSONResponse({"live": True})

    async def _ready(self, _: Request) -> Response:
        is_ready = len(self._sessions) == len(self._models)
        return JSONResponse({"ready": is_ready}, 200 if is_ready else 503)

    async def _model_ready(self, request: Request) -> Response:
        return JSONResponse({"name": self._find(request.scope)[0], "ready": True})

    async def _metadata(self, request: Request) -> Response:
        self._authorize(request.scope)
        extensions = ["binary_tensor_data", "schedule_policy"]
        return JSONResponse(
            {"name": "npuasync", "version": npuasync.__version__, "extensions": extensions}
        )

    async def _model_metadata(self, request: Request) -> Response:
        name, session = self._find(request.scope)
        described = {"name": name, "versions": [VERSION], "platform": f"npuasync_{session.device}"}
        inputs, outputs = (
            [describe(it) for it in session.inputs],
            list(self._outputs[name].values()),
        )
        return JSONResponse({**described, "inputs": inputs, "outputs": outputs})

    async def _metrics(self, request: Request) -> Response:
        self._authorize(request.scope)
        metrics = generate_latest(Metrics(self._sessions, self._errors))
        return Response(metrics, media_type=CONTENT_TYPE_LATEST)


class _Raw:
    """Starlette builds a request and a response for a function, but not for an object."""

    def __init__(self, handle: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        self._handle = handle

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        return self._handle(scope, receive, send)


def _log_failure(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        logger.error("the model %r failed to load: %s", task.get_name(), error)
