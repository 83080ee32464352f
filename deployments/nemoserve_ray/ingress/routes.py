"""The HTTP API. Nothing here knows of Ray."""

import uuid
from collections.abc import Mapping
from typing import Any

import orjson
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from nemoserve.engine.calls import INFERENCE_PATHS, Call
from nemoserve_ray.ingress import triton_http
from nemoserve_ray.ingress.adapter_routes import change_adapter, require_admin
from nemoserve_ray.ingress.models import MAX_NAME_SHOWN, Model, named_model
from nemoserve_ray.ingress.relay import Relay
from nemoserve_ray.ingress.responses import ApiError
from nemoserve_ray.ingress.triton_models import FAILURES


def http_app(models: Mapping[str, Model]) -> Starlette:
    """`models` is live: its owner keeps it up to date."""

    async def health(request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def ready(request: Request) -> Response:
        if waiting := [f"{name} is {model.condition.phase}" for name, model in models.items() if not model.can_answer]:
            raise ApiError(503, "not_ready", f"Not every model can answer: {'; '.join(waiting)}. See /status.")
        return JSONResponse({"status": "ready"})

    async def status(request: Request) -> Response:
        return JSONResponse({"models": {name: models[name].status() for name in sorted(models)}})

    async def list_models(request: Request) -> Response:
        return JSONResponse(
            {"object": "list", "data": [each for name in sorted(models) for each in models[name].listings()]}
        )

    async def show_model(request: Request) -> Response:
        model, adapter = named_model(models, request.path_params["name"])
        return JSONResponse(
            model.listing() if adapter is None else model.adapter_listing(adapter, model.adapters.ready_view(adapter))
        )

    async def adapter(request: Request) -> Response:
        require_admin(request)
        model, stacked = named_model(models, request.path_params["model"])
        if stacked is not None:
            raise ApiError(400, "invalid_name", f"An adapter belongs to a base model. Use {model.name!r}.")
        return await change_adapter(request, model, request.path_params["name"])

    routes = [
        *(Route(path, _Inference(models, path), methods=["POST"]) for path in INFERENCE_PATHS),
        Route("/v1/models", list_models),
        Route("/v1/models/{model}/adapters/{name:path}", adapter, methods=["PUT", "DELETE"]),
        Route("/v1/models/{name:path}", show_model),
        Route("/health", health),
        Route("/ready", ready),
        Route("/status", status),
        *triton_http.triton_routes(models),
    ]
    handled = (*FAILURES, HTTPException, ClientDisconnect, Exception)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(handled, _error_response))


class _Inference:
    def __init__(self, models: Mapping[str, Model], path: str) -> None:
        self._models = models
        self._path = path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        body = (await request.body()).removeprefix(b"\xef\xbb\xbf")
        model, adapter = named_model(self._models, _parse(body).get("model"))
        call = Call(self._path, body, request.headers.get("x-request-id") or uuid.uuid4().hex)
        await Relay(model, call).respond(adapter, send)


def _parse(body: bytes) -> dict[str, Any]:
    try:
        document = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise ApiError(400, "invalid_json", f"The body is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise ApiError(400, "invalid_json", "The body must be a JSON object.")
    return document


async def _error_response(request: Request, error: Exception) -> Response:
    path = request.url.path
    if isinstance(error, HTTPException):
        code = "method_not_allowed" if error.status_code == 405 else "unknown_route"
        error = ApiError(error.status_code, code, f"{error.detail}: {request.method} {path[:MAX_NAME_SHOWN]}")
    elif isinstance(error, ClientDisconnect):
        error = ApiError(400, "incomplete_body", "The connection closed before the body was complete.")
    elif not isinstance(error, FAILURES):
        error = ApiError(500, "internal_error", f"The ingress failed ({type(error).__name__}); its log has the cause.")
    if isinstance(error, ApiError) and (path in INFERENCE_PATHS or not path.startswith("/v2")):
        return error.response()
    return triton_http.error_response(error)
