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

from nemoserve.engine.calls import Call
from nemoserve.errors import did_you_mean
from nemoserve_ray.ingress.adapter_routes import change_adapter, require_admin
from nemoserve_ray.ingress.models import Model
from nemoserve_ray.ingress.relay import Relay
from nemoserve_ray.ingress.responses import ApiError

# vLLM's app has administrative routes too, so only what is listed here reaches it.
INFERENCE_PATHS = ("/v1/chat/completions", "/v1/completions", "/tokenize", "/detokenize")
_MAX_NAME_SHOWN = 200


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
        model, adapter = _named_model(models, request.path_params["name"])
        return JSONResponse(
            model.listing() if adapter is None else model.adapter_listing(adapter, model.adapters.ready_view(adapter))
        )

    async def adapter(request: Request) -> Response:
        require_admin(request)
        model, stacked = _named_model(models, request.path_params["model"])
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
    ]
    handled = (ApiError, HTTPException, ClientDisconnect, Exception)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(handled, _error_response))


class _Inference:
    def __init__(self, models: Mapping[str, Model], path: str) -> None:
        self._models = models
        self._path = path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        body = (await request.body()).removeprefix(b"\xef\xbb\xbf")
        model, adapter = _named_model(self._models, _parse(body).get("model"))
        call = Call(self._path, body, request.headers.get("x-request-id") or uuid.uuid4().hex)
        await Relay(model, call, send).run(adapter)


def _parse(body: bytes) -> dict[str, Any]:
    try:
        document = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise ApiError(400, "invalid_json", f"The body is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise ApiError(400, "invalid_json", "The body must be a JSON object.")
    return document


def _named_model(models: Mapping[str, Model], name: Any) -> tuple[Model, str | None]:
    """The model, and the adapter if the name is `model:adapter`."""
    if isinstance(name, str):
        base, colon, adapter = name.partition(":")
        if base in models:
            return models[base], adapter if colon else None
    known = f"The models are: {', '.join(sorted(models)) or 'none'}."
    if not isinstance(name, str):
        raise ApiError(400, "model_required", f"The body must name a `model`. {known}", param="model")
    name = name[:_MAX_NAME_SHOWN]
    raise ApiError(
        404, "model_not_found", f"The model {name!r} does not exist. {known}{did_you_mean(name, models)}", param="model"
    )


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    if isinstance(error, HTTPException):
        code = "method_not_allowed" if error.status_code == 405 else "unknown_route"
        return ApiError(
            error.status_code, code, f"{error.detail}: {request.method} {request.url.path[:_MAX_NAME_SHOWN]}"
        ).response()
    if isinstance(error, ClientDisconnect):
        return ApiError(400, "incomplete_body", "The connection closed before the body was complete.").response()
    return ApiError(
        500, "internal_error", f"The ingress failed ({type(error).__name__}); its log has the cause."
    ).response()
