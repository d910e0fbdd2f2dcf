"""The OpenAPI document, with schemas from the types that decode requests."""

from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.openapi.utils import get_openapi
from fastapi.responses import HTMLResponse, JSONResponse

from reagent_lite.data.schema import Schema
from reagent_lite.serving.schemas import (
    ActRequest,
    BatchRequest,
    Decision,
    Decisions,
    Feedback,
    Logged,
    Refusal,
    example_request,
)
from reagent_lite.serving.service import Service

OPEN_PATHS = frozenset({"/healthz", "/readyz", "/docs", "/openapi.json"})
"""These need no token, and say nothing of the model where one is set."""

POSTS = {
    "/v1/act": ("act", "Choose an action", ActRequest, Decision),
    "/v1/act/batch": ("act_batch", "Choose an action in several states", BatchRequest, Decisions),
    "/v1/feedback": ("feedback", "Log what a decision earned", Feedback, Logged),
}
_REFUSALS = {
    "400": "The body is not JSON.",
    "413": "The body is too large.",
    "422": "A field is wrong.",
    "503": "The log cannot be written.",
}


def add_docs(app: FastAPI, service: Service) -> None:
    @app.get("/openapi.json", include_in_schema=False)
    async def document() -> JSONResponse:
        private = service.options.token is not None
        return JSONResponse(_document(app, None if private else service.model.manifest.inputs))

    @app.get("/docs", include_in_schema=False)
    async def docs() -> HTMLResponse:
        return get_swagger_ui_html(openapi_url="openapi.json", title=app.title)


def _document(app: FastAPI, inputs: Schema | None) -> dict[str, Any]:
    """`inputs` is None if a token is set, so that the examples tell nothing of the model."""
    document = get_openapi(title=app.title, version=app.version, routes=app.routes)
    types = [Refusal, *(kind for post in POSTS.values() for kind in post[2:])]
    schemas = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")[1]
    document["components"]["schemas"] |= schemas

    request = example_request(inputs) if inputs else {"state_features": {"age": 31, "plan": "pro"}}
    examples = {
        "act": request | {"mdp_id": "visit-17"},
        "act_batch": {"requests": [request]},
        "feedback": {"decision_id": "9f6c1d0e5b7a4c3d8e2f1a0b9c8d7e6f", "reward": 1.0},
    }
    posts = {}
    for path, (name, summary, body, answer) in POSTS.items():
        responses = {"200": _json(answer) | {"description": "Done."}}
        responses |= {status: _refusal(meaning) for status, meaning in _REFUSALS.items()}
        posts[path] = {
            "post": {
                "operationId": name,
                "summary": summary,
                "requestBody": _json(body, example=examples[name]) | {"required": True},
                "responses": responses,
            }
        }
    document["paths"] = paths = posts | document["paths"]
    paths["/v1/feedback"]["post"]["responses"]["409"] = _refusal("The service keeps no log.")
    paths["/readyz"]["get"]["responses"]["503"] = _refusal("Not ready, and why.")

    if inputs is None:
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        for path in paths.keys() - OPEN_PATHS:
            for operation in paths[path].values():
                operation["security"] = [{"token": []}]
                operation["responses"]["401"] = _refusal("The token is absent or wrong.")
    return document


def _json(kind: type, **more: object) -> dict[str, Any]:
    schema = {"$ref": f"#/components/schemas/{kind.__name__}"}
    return {"content": {"application/json": {"schema": schema, **more}}}


def _refusal(meaning: str) -> dict[str, Any]:
    return _json(Refusal) | {"description": meaning}
