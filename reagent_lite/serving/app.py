"""The HTTP routes, and their OpenAPI document.

The three that take a body are plain ASGI endpoints, called ahead of FastAPI's middleware and
router, whose request handling would cost several times the decision. `_openapi` describes them.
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
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.openapi.utils import get_openapi
from fastapi.responses import HTMLResponse, JSONResponse
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from reagent_lite.bundle.manifest import BundleManifest
from reagent_lite.errors import InputError, ModelError
from reagent_lite.serving.log_types import TYPES_FILE
from reagent_lite.serving.metrics import Metrics
from reagent_lite.serving.router import Router
from reagent_lite.serving.schemas import (
    MAX_BODY_BYTES,
    ActRequest,
    BatchRequest,
    Decision,
    Decisions,
    Feedback,
    Logged,
    Refusal,
    RequestError,
    decode,
)
from reagent_lite.serving.service import Service

_encode = msgspec.json.Encoder().encode
_JSON = (b"content-type", b"application/json")
_TOO_LARGE = f"is larger than {MAX_BODY_BYTES // 2**20} MiB."
_OPEN_PATHS = frozenset({"/healthz", "/readyz", "/docs", "/openapi.json"})
"""These need no token, and say nothing of the model where one is set."""

_POSTS = {
    "/v1/act": ("act", "Choose an action", ActRequest, Decision),
    "/v1/act/batch": ("act_batch", "Choose an action in several states", BatchRequest, Decisions),
    "/v1/feedback": ("feedback", "Log what a decision earned", Feedback, Logged),
}
_REFUSALS = {
    "400": "The body is not JSON.",
    "413": "The body is too large.",
    "422": "A field is wrong.",
    "500": "The model failed, and the request has no default_action.",
    "503": "The log cannot be written.",
}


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

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        is_post = scope["type"] == "http" and scope["method"] == "POST"
        endpoint = endpoints.get(scope["path"], app) if is_post else app
        if scope.get("method") == "HEAD":  # uvicorn, which keeps its own scope, drops the body
            scope = {**scope, "method": "GET"}
        await endpoint(scope, receive, send)

    token = service.options.token
    return dispatch if token is None else _RequireToken(dispatch, token, service.metrics)


def _add_operations(app: FastAPI, service: Service) -> None:
    absent: dict[int | str, dict[str, Any]] = {404: _refusal("There is none.")}

    @app.get("/v1/model", summary="The manifest of a bundle being served", responses=absent)
    async def model(arm: str | None = None) -> BundleManifest:
        """In a deployment, that of `arm`; by default the control's, or else the candidate's."""
        for name, served in service.router.arms.items():
            if served.model is not None and arm in (None, name):
                return served.model.manifest
        raise HTTPException(404, "No such arm has a bundle. See /v1/deployment.")

    @app.get("/v1/deployment", summary="The deployment in force", responses=absent)
    async def deployment() -> dict[str, Any]:
        """The file's content, with the `model_versions` of the arms and the `shadow_versions`."""
        router = service.router
        if router.deployment is None:
            raise HTTPException(
                404, "This service has one bundle, not a deployment. See /v1/model."
            )
        return router.deployment.model_dump(mode="json", exclude_defaults=True) | {
            "model_versions": {name: arm.version for name, arm in router.arms.items()},
            "shadow_versions": [shadow.version for shadow in router.shadows],
        }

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

    @app.get("/openapi.json", include_in_schema=False)
    async def document() -> JSONResponse:
        private = service.options.token is not None
        return JSONResponse(_openapi(app, None if private else service.router))

    @app.get("/docs", include_in_schema=False)
    async def docs() -> HTMLResponse:
        return get_swagger_ui_html(openapi_url="openapi.json", title=app.title)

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
        if scope["type"] != "http" or scope["path"] in _OPEN_PATHS or self._has_token(scope):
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
    return path if path in (*_POSTS, "/v1/model", "/v1/deployment", "/metrics") else "other"


def _openapi(app: FastAPI, router: Router | None) -> dict[str, Any]:
    """`router` is None if a token is set, so that the examples tell nothing of the model."""
    document = get_openapi(title=app.title, version=app.version, routes=app.routes)
    types = [Refusal, *(kind for post in _POSTS.values() for kind in post[2:])]
    schemas = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")[1]
    document["components"]["schemas"] |= schemas

    request = router.example_request() if router else {"state_features": {"age": 31, "plan": "pro"}}
    examples = {
        "act": request | {"mdp_id": "visit-17"},
        "act_batch": {"requests": [request]},
        "feedback": {"decision_id": "9f6c1d0e5b7a4c3d8e2f1a0b9c8d7e6f", "reward": 1.0},
    }
    posts = {}
    for path, (name, summary, body, answer) in _POSTS.items():
        responses = {"200": _json_content(answer) | {"description": "Done."}}
        responses |= {status: _refusal(meaning) for status, meaning in _REFUSALS.items()}
        posts[path] = {
            "post": {
                "operationId": name,
                "summary": summary,
                "requestBody": _json_content(body, example=examples[name]) | {"required": True},
                "responses": responses,
            }
        }
    document["paths"] = paths = posts | document["paths"]
    paths["/v1/feedback"]["post"]["responses"]["409"] = _refusal("The service keeps no log.")
    paths["/readyz"]["get"]["responses"]["503"] = _refusal("Not ready, and why.")

    if router is None:
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        for path in paths.keys() - _OPEN_PATHS:
            for operation in paths[path].values():
                operation["security"] = [{"token": []}]
                operation["responses"]["401"] = _refusal("The token is absent or wrong.")
    return document


def _json_content(kind: type, **more: object) -> dict[str, Any]:
    schema = {"$ref": f"#/components/schemas/{kind.__name__}"}
    return {"content": {"application/json": {"schema": schema, **more}}}


def _refusal(meaning: str) -> dict[str, Any]:
    return _json_content(Refusal) | {"description": meaning}
