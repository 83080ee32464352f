"""`GET /openapi.json`, made from the routes themselves, and from vLLM's own schemas for the routes that it answers."""

from collections.abc import Awaitable, Callable, Sequence
from importlib.metadata import version
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from nemoserve.json_types import JsonObject
from nemoserve.protocol.calls import CHAT_PATH, INFERENCE_PATHS, INVOCATIONS_PATH, TOKENIZER_INFO_PATH
from nemoserve_ray.ingress.access import PROBE_PATHS
from nemoserve_ray.ingress.models.names import ModelNames
from nemoserve_ray.ingress.openai.vllm_schemas import vllms_document
from nemoserve_ray.ingress.teams.ticket import caller_of

Schema = JsonObject  # A JSON Schema.

STRING: Schema = {"type": "string"}
INTEGER: Schema = {"type": "integer"}
NUMBER: Schema = {"type": "number"}
BOOLEAN: Schema = {"type": "boolean"}
_RESPONSES = {"200": {"description": "The answer"}, "default": {"description": "An error, with its cause"}}
_INVOKED_PATHS = (CHAT_PATH, "/v1/completions", "/v1/embeddings", "/classify", "/rerank", "/score", "/pooling")
_VERSION = version("nemoserve")  # Looked up once, since that reads files.


class RequestBody(NamedTuple):
    """What a route takes as its body."""

    schema: Schema
    media_type: str = "application/json"


class DescribedRoute(Route):
    """A route that carries its own entry for the OpenAPI document, so that the document cannot miss one."""

    def __init__(
        self,
        method: str,
        path: str,
        endpoint: Callable[..., Awaitable[Response | None]],
        summary: str,
        body: RequestBody | None = None,
    ) -> None:
        super().__init__(path, endpoint, methods=[method])
        self.method = method
        self.summary = summary
        self.body = body


def array_of(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def object_with(properties: dict[str, Schema], *, required: Sequence[str]) -> Schema:
    return {"type": "object", "properties": properties, "required": list(required)}


def document_route(routes: Sequence[DescribedRoute], names: ModelNames) -> DescribedRoute:
    """The document is made anew for each request, since models come and go."""

    async def show_document(request: Request) -> Response:
        return JSONResponse(document(routes, names.seen_by(caller_of(request)).choices, await vllms_document()))

    return DescribedRoute("GET", "/openapi.json", show_document, "This document")


def document(routes: Sequence[DescribedRoute], model_names: list[str], vllm: JsonObject) -> JsonObject:
    """The OpenAPI document of a service with these routes and models."""
    model_schema = STRING | {"enum": model_names} if model_names else STRING
    paths: dict[str, JsonObject] = {}
    for route in routes:
        operation = _operation(route, model_schema)
        if route.path in INFERENCE_PATHS:
            operation |= _vllms_operation(route.path, vllm, model_schema)
        paths.setdefault(route.path_format, {})[route.method.lower()] = operation
    key_schemes = {
        "key": {"type": "http", "scheme": "bearer"},
        "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "nemoserve", "version": _VERSION},
        "paths": paths,
        "components": {"securitySchemes": key_schemes, "schemas": vllm["components"]["schemas"]},
        "security": [{name: []} for name in key_schemes],
    }


def _operation(route: DescribedRoute, model_schema: Schema) -> JsonObject:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": model_schema if name == "model" else STRING}
        for name in route.param_convertors
    ]
    if route.path == TOKENIZER_INFO_PATH:
        parameters.append({"name": "model", "in": "query", "schema": model_schema})
    operation: JsonObject = {"summary": route.summary, "parameters": parameters, "responses": _RESPONSES}
    if route.body:
        operation["requestBody"] = {"required": True, "content": {route.body.media_type: {"schema": route.body.schema}}}
    if route.path in PROBE_PATHS:
        operation["security"] = []
    return operation


def _vllms_operation(path: str, vllm: JsonObject, model_schema: Schema) -> JsonObject:
    """vLLM has one model, and so leaves `model` optional."""

    def body_of(path: str) -> Schema:
        schema: Schema = vllm["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        return schema

    is_invocation = path == INVOCATIONS_PATH
    body = {"anyOf": list(map(body_of, _INVOKED_PATHS))} if is_invocation else body_of(path)
    names_a_model = object_with({"model": model_schema}, required=[] if is_invocation else ["model"])
    content = {"application/json": {"schema": {"allOf": [body, names_a_model]}}}
    responses = {} if is_invocation else vllm["paths"][path]["post"]["responses"]
    return {"requestBody": {"required": True, "content": content}, "responses": _RESPONSES | responses}
