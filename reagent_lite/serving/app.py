"""The HTTP routes.

The three that take a body are plain ASGI endpoints, called ahead of FastAPI's middleware and
router, whose request handling would cost several times the decision. `openapi` describes them.
"""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from importlib import metadata
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from reagent_lite.bundle.manifest import BundleManifest
from reagent_lite.errors import InputError, ModelError
from reagent_lite.serving import openapi
from reagent_lite.serving.log import TYPES_FILE
from reagent_lite.serving.metrics import Metrics
from reagent_lite.serving.schemas import (
    MAX_BODY_BYTES,
    ActRequest,
    BatchRequest,
    Feedback,
    RequestError,
    decode,
)
from reagent_lite.serving.service import Service

_encode = msgspec.json.Encoder().encode
_JSON = (b"content-type", b"application/json")
_TOO_LARGE = f"is larger than {MAX_BODY_BYTES // 2**20} MiB."


def make_app(service: Service) -> ASGIApp:
    act_decoder = msgspec.json.Decoder(ActRequest)
    batch_decoder = msgspec.json.Decoder(BatchRequest)
    feedback_decoder = msgspec.json.Decoder(Feedback)

    async def act(body: bytes) -> object:
        return (await service.decide(decode(body, act_decoder)))[0]

    async def act_batch(body: bytes) -> object:
        return {"decisions": await service.decide(decode(body, batch_decoder))}

    async def feedback(body: bytes) -> object:
        await service.feedback(decode(body, feedback_decoder))
        return {"status": "logged"}

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in service.background_jobs()]
            yield
            for task in tasks:
                task.cancel()
        if service.log is not None:
            service.log.close()

    app = FastAPI(
        title="reagent-lite action service",
        version=metadata.version("reagent-lite"),
        lifespan=lifespan,
        redoc_url=None,
        openapi_url=None,
        redirect_slashes=False,
    )
    handlers = {"/v1/act": act, "/v1/act/batch": act_batch, "/v1/feedback": feedback}
    endpoints = {path: _PostEndpoint(path, handlers[path], service.metrics) for path in handlers}
    for path, endpoint in endpoints.items():  # so that the router answers other methods with 405
        app.router.routes.append(Route(path, endpoint, methods=["POST"]))
    _add_operations(app, service)
    openapi.add_docs(app, service)

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        is_post = scope["type"] == "http" and scope["method"] == "POST"
        endpoint = endpoints.get(scope["path"], app) if is_post else app
        await endpoint(scope, receive, send)

    token = service.options.token
    return dispatch if token is None else _RequireToken(dispatch, token, service.metrics)


def _add_operations(app: FastAPI, service: Service) -> None:
    @app.get("/v1/model", summary="The manifest of the bundle being served")
    async def model() -> BundleManifest:
        return service.model.manifest

    @app.get("/healthz", summary="Liveness")
    async def healthz() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/readyz", summary="Readiness: not shutting down, and the log can be written")
    async def readyz() -> dict[str, str]:
        if reason := service.why_not_ready():
            raise HTTPException(503, reason)
        return {"status": "ready"}

    text: dict[int | str, dict[str, Any]] = {200: {"content": {"text/plain": {}}}}

    @app.get("/metrics", summary="Prometheus text", response_class=Response, responses=text)
    async def metrics() -> Response:
        return Response(service.metrics.render(), media_type="text/plain; version=0.0.4")

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> Response:
        if error.status_code != 503:  # a failed probe is not a failed request
            service.metrics.add("errors", _route_label(request.scope), str(error.status_code))
        body = _encode({"detail": error.detail})
        return Response(body, error.status_code, error.headers, "application/json")


class _PostEndpoint:
    def __init__(
        self, path: str, handle: Callable[[bytes], Awaitable[object]], metrics: Metrics
    ) -> None:
        self._path, self._handle, self._metrics = path, handle, metrics
        self._seconds = metrics.request_seconds(path)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.perf_counter()
        try:
            body = await _read_body(scope, receive)
            if body is None:
                return
            status, response = 200, await self._handle(body)
        except RequestError as error:
            status, response = error.status, {"detail": str(error), "field": error.field}
        except (OSError, InputError) as error:
            cause = error.strerror if isinstance(error, OSError) else f"its {TYPES_FILE} is damaged"
            status, response = 503, {"detail": f"The log cannot be written: {cause}."}
        except ModelError as error:
            status, response = 500, {"detail": str(error)}
        except Exception:
            self._metrics.add("errors", self._path, "500")
            raise
        content = _encode(response)
        # Counted before the response leaves, so that a caller who has it finds it in /metrics.
        self._seconds.observe(time.perf_counter() - start)
        if status != 200:
            self._metrics.add("errors", self._path, str(status))
        headers = [_JSON, (b"content-length", b"%d" % len(content))]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": content})


async def _read_body(scope: Scope, receive: Receive) -> bytes | None:
    """None if the client disconnected."""
    for name, value in scope["headers"]:
        if name == b"content-length" and int(value) > MAX_BODY_BYTES:
            raise RequestError("body", _TOO_LARGE, 413)
    body = bytearray()
    while True:
        message = await receive()
        if message["type"] != "http.request":
            return None
        body += message["body"]
        if len(body) > MAX_BODY_BYTES:
            raise RequestError("body", _TOO_LARGE, 413)
        if not message["more_body"]:
            return bytes(body)


class _RequireToken:
    def __init__(self, app: ASGIApp, token: str, metrics: Metrics) -> None:
        self._app, self._token, self._metrics = app, token.encode(), metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in openapi.OPEN_PATHS or self._has_token(scope):
            await self._app(scope, receive, send)
            return
        self._metrics.add("errors", _route_label(scope), "401")
        body = _encode({"detail": "Send the service's token as `Authorization: Bearer TOKEN`."})
        refusal = Response(body, 401, {"www-authenticate": "Bearer"}, "application/json")
        await refusal(scope, receive, send)

    def _has_token(self, scope: Scope) -> bool:
        for name, value in scope["headers"]:
            if name == b"authorization":
                scheme, _, token = value.partition(b" ")
                return scheme.lower() == b"bearer" and hmac.compare_digest(
                    token.strip(), self._token
                )
        return False


def _route_label(scope: Scope) -> str:
    """A metric's label of bounded cardinality, whatever paths callers try."""
    path: str = scope["path"]
    return path if path in (*openapi.POSTS, "/v1/model", "/metrics") else "other"
