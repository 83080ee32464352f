"""`GET /openapi.json`, made from the routes themselves. vLLM's documents list the rest of its routes' fields."""

from collections.abc import Awaitable, Callable, Sequence
from importlib.metadata import version
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from nemoserve.json_types import JsonObject
from nemoserve_ray.ingress.access import PROBE_PATHS

Schema = JsonObject  # A JSON Schema.

STRING: Schema = {"type": "string"}
INTEGER: Schema = {"type": "integer"}
NUMBER: Schema = {"type": "number"}
BOOLEAN: Schema = {"type": "boolean"}
_VERSION = version("nemoserve")  # Looked up once, since that reads files.


class RequestBody(NamedTuple):
    """What a route takes as its body."""

    schema: Schema
    media_type: str = "application/json"
    names_a_model: bool = False  # If so, the document adds a `model` field that lists the present models.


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


def document_route(current_document: Callable[[], JsonObject]) -> DescribedRoute:
    """The document is made anew for each request, since models come and go."""

    async def show_document(request: Request) -> Response:
        return JSONResponse(current_document())

    return DescribedRoute("GET", "/openapi.json", show_document, "This document")


def document(routes: Sequence[DescribedRoute], model_names: list[str]) -> JsonObject:
    """The OpenAPI document of a service with these routes and models."""
    model_schema = STRING | {"enum": model_names} if model_names else STRING
    paths: dict[str, JsonObject] = {}
    for route in routes:
        operations = paths.setdefault(route.path_format, {})
        operations[route.method.lower()] = _operation(route, model_schema)
    return {
        "openapi": "3.1.0",
        "info": {"title": "nemoserve", "version": _VERSION},
        "paths": paths,
        "components": {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}],
    }


def _operation(route: DescribedRoute, model_schema: Schema) -> JsonObject:
    operation: JsonObject = {
        "summary": route.summary,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": model_schema if name == "model" else STRING}
            for name in route.param_convertors
        ],
        "responses": {"200": {"description": "The answer"}, "default": {"description": "An error, with its cause"}},
    }
    if route.body:
        schema = route.body.schema
        if route.body.names_a_model:
            properties = {"model": model_schema, **schema["properties"]}
            schema = object_with(properties, required=["model", *schema["required"]])
        operation["requestBody"] = {"required": True, "content": {route.body.media_type: {"schema": schema}}}
    if route.path in PROBE_PATHS:
        operation["security"] = []
    return operation
