"""The HTTP API."""

from collections.abc import Callable, Mapping
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from nemoserve.config import Limits
from nemoserve.protocol.calls import INFERENCE_PATHS, Call
from nemoserve_ray.ingress import openapi
from nemoserve_ray.ingress.access import Access
from nemoserve_ray.ingress.bodies import JsonBody, decoded, parse_json
from nemoserve_ray.ingress.limits import read_body, require_few_answers
from nemoserve_ray.ingress.models.served_model import MAX_NAME_SHOWN, ServedModel, named_model
from nemoserve_ray.ingress.openai.adapter_routes import change_adapter
from nemoserve_ray.ingress.openapi import DescribedRoute
from nemoserve_ray.ingress.page import page
from nemoserve_ray.ingress.responses import ApiError, request_id_of
from nemoserve_ray.ingress.routing.relay import Relay
from nemoserve_ray.ingress.triton import http_routes
from nemoserve_ray.ingress.triton.model import FAILURES


def http_app(
    models: Mapping[str, ServedModel],
    access: Access | None = None,
    limits: Limits | None = None,
    overview: Callable[[], dict[str, Any]] = dict,
) -> Starlette:
    """`models` is live: its owner keeps it up to date. `overview` gives what `/status` says beside them."""
    access, limits = access or Access(), limits or Limits()

    async def home(request: Request) -> Response:
        return page()

    async def describe(request: Request) -> Response:
        return JSONResponse(openapi.document(routes, sorted(models)))

    async def health(request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def ready(request: Request) -> Response:
        if waiting := [f"{name} is {model.condition.phase}" for name, model in models.items() if not model.can_answer]:
            which = f": {'; '.join(waiting)}" if access.allows(request.headers.get("authorization")) else ""
            raise ApiError(503, "not_ready", f"Not every model can answer{which}. See /status.")
        return JSONResponse({"status": "ready"})

    async def status(request: Request) -> Response:
        return JSONResponse({"models": {name: models[name].status() for name in sorted(models)}, **overview()})

    async def list_models(request: Request) -> Response:
        return JSONResponse(
            {"object": "list", "data": [each for name in sorted(models) for each in models[name].listings()]}
        )

    async def show_model(request: Request) -> Response:
        model, adapter = named_model(models, request.path_params["model"])
        return JSONResponse(
            model.listing() if adapter is None else model.adapter_listing(adapter, model.adapters.ready_view(adapter))
        )

    async def adapter(request: Request) -> Response:
        model, stacked = named_model(models, request.path_params["model"])
        if stacked is not None:
            raise ApiError(400, "invalid_name", f"An adapter belongs to a base model. Use {model.name!r}.")
        return await change_adapter(request, model, request.path_params["name"])

    def inference(path: str) -> DescribedRoute:
        body = openapi.inference_body(path, limits)
        return DescribedRoute("POST", path, _Inference(models, path, limits), "As in vLLM's own server", body)

    adapter_path = "/v1/models/{model}/adapters/{name:path}"
    routes: list[DescribedRoute] = [
        *map(inference, INFERENCE_PATHS),
        DescribedRoute("GET", "/v1/models", list_models, "The models and their adapters"),
        DescribedRoute("PUT", adapter_path, adapter, "Add or replace an adapter", openapi.UPLOAD),
        DescribedRoute("DELETE", adapter_path, adapter, "Remove an adapter"),
        DescribedRoute("GET", "/v1/models/{model:path}", show_model, "One model or adapter"),
        DescribedRoute("GET", "/health", health, "Whether the ingress is up"),
        DescribedRoute("GET", "/ready", ready, "Whether every model can answer"),
        DescribedRoute("GET", "/status", status, "Each model's phase, replicas, queue and last error"),
        DescribedRoute("GET", "/openapi.json", describe, "This document"),
        DescribedRoute("GET", "/", home, "A page with the status, and a box to try a prompt"),
        *http_routes.triton_routes(models, limits),
    ]
    handled = (*FAILURES, HTTPException, ClientDisconnect, Exception)
    handlers: dict[Any, Any] = dict.fromkeys(handled, _error_response)
    return Starlette(routes=routes, exception_handlers=handlers, middleware=[Middleware(_Guard, access)])


class _Guard:
    """Around every route, so that a new one needs a key unless it is made an exception."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self.app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] == "http":
            request, path = Request(scope), _route_path(scope)
            try:
                self._access.require_for_route(request.method, path, request.headers.get("authorization"))
                if not scope["query_string"].isascii():  # Starlette would fail on it when it redirects.
                    raise ApiError(400, "invalid_url", "The URL's query has bytes that must be percent-encoded.")
            except ApiError as error:  # A browser cannot send a key, so its 401 is the page, which asks for one.
                app = page(401) if path == "/" and error.status == 401 else await _error_response(request, error)
        await app(scope, receive, send)


class _Inference:
    def __init__(self, models: Mapping[str, ServedModel], path: str, limits: Limits) -> None:
        self._models = models
        self._path = path
        self._limits = limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        body, document = await decoded(await read_body(request, self._limits), self._parse)
        model, adapter = named_model(self._models, document.get("model"))
        relay = Relay(model, Call(self._path, body, request_id_of(request)), document)
        del document  # It can be many times the size of the body, and the answer may take long.
        await relay.respond(adapter, send)

    def _parse(self, body: bytes) -> JsonBody:
        parsed = parse_json(body, self._limits)
        require_few_answers(parsed.document, self._limits)
        return parsed


def _route_path(scope: Scope) -> str:
    """The path that the routes are matched against, which is below the ingress's `route_prefix`."""
    path: str = scope["path"]
    prefix = scope.get("root_path", "")
    return path.removeprefix(prefix) if path.startswith(prefix + "/") else path


async def _error_response(request: Request, error: Exception) -> Response:
    path = _route_path(request.scope)
    if isinstance(error, HTTPException):
        code = "method_not_allowed" if error.status_code == 405 else "unknown_route"
        error = ApiError(error.status_code, code, f"{error.detail}: {request.method} {path[:MAX_NAME_SHOWN]}")
    elif isinstance(error, ClientDisconnect):
        error = ApiError(400, "incomplete_body", "The connection closed before the body was complete.")
    elif not isinstance(error, FAILURES):
        error = ApiError(500, "internal_error", f"The ingress failed ({type(error).__name__}); its log has the cause.")
    if isinstance(error, ApiError) and (path in INFERENCE_PATHS or not path.startswith("/v2")):
        return error.response()
    return http_routes.error_response(error)
