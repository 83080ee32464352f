"""Triton's HTTP routes, under `/v2`."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing

from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from nemoserve.config import Limits
from nemoserve.protocol.triton import http_codec, schema
from nemoserve.protocol.triton.tensors import InferRequest
from nemoserve_ray.ingress.bodies import decode_without_blocking, parse_json
from nemoserve_ray.ingress.limits import read_body
from nemoserve_ray.ingress.models.names import ModelNames
from nemoserve_ray.ingress.openapi import DescribedRoute, RequestBody
from nemoserve_ray.ingress.responses import MAX_NAME_SHOWN, ApiError
from nemoserve_ray.ingress.teams.ticket import ticket_of
from nemoserve_ray.ingress.triton.errors import REQUEST_ERRORS, triton_error_body
from nemoserve_ray.ingress.triton.model import TritonModel
from nemoserve_ray.ingress.triton.schemas import GENERATE_BODY, INFER_BODY

ModelHandler = Callable[[Request, TritonModel], Awaitable[Response]]

# An alias may have slashes, which Triton's clients do not encode. So the longer paths are tried first.
_MODEL_PATHS = ("/v2/models/{model:path}/versions/{version}", "/v2/models/{model:path}")


def triton_routes(names: ModelNames, limits: Limits) -> list[DescribedRoute]:
    def model_routes(
        method: str, suffix: str, handler: ModelHandler, summary: str, body: RequestBody | None = None
    ) -> list[DescribedRoute]:
        """The same route twice: with a version in its path, and without."""

        async def endpoint(request: Request) -> Response:
            name = request.path_params["model"]
            version = request.path_params.get("version", "")
            return await handler(request, TritonModel(names, name, version, limits, ticket_of(request)))

        return [DescribedRoute(method, path + suffix, endpoint, summary, body) for path in _MODEL_PATHS]

    return [
        DescribedRoute("GET", "/v2", _server_metadata, "Triton's server metadata"),
        DescribedRoute("GET", "/v2/health/live", _server_health, "Whether the ingress is up"),
        DescribedRoute("GET", "/v2/health/ready", _server_health, "Whether the ingress is up"),
        *model_routes("GET", "/ready", _model_ready, "Whether a model can answer"),
        *model_routes("GET", "/config", _model_config, "A model's config, as Triton writes it"),
        *model_routes("POST", "/infer", _infer, "Complete prompts that are given as tensors", INFER_BODY),
        *model_routes("POST", "/generate", _generate, "Complete prompts", GENERATE_BODY),
        *model_routes("POST", "/generate_stream", _generate_stream, "Stream completions", GENERATE_BODY),
        *model_routes("GET", "", _model_metadata, "A model's inputs and outputs"),
    ]


async def _server_metadata(request: Request) -> Response:
    return JSONResponse(schema.server_metadata())


async def _server_health(request: Request) -> Response:
    """NeMo's clients ask before each query, so one model that is not ready must not hold up the others."""
    return Response()


async def _model_metadata(request: Request, model: TritonModel) -> Response:
    return JSONResponse(schema.model_metadata(model.name, model.settings.version))


async def _model_ready(request: Request, model: TritonModel) -> Response:
    if not model.ready:
        raise ApiError(503, "not_ready", f"The model {model.name[:MAX_NAME_SHOWN]!r} is not ready. See /status.")
    return Response()


async def _model_config(request: Request, model: TritonModel) -> Response:
    return JSONResponse(schema.model_config(model.name, decoupled=False))  # NeMo's clients stream only over gRPC.


async def _infer(request: Request, model: TritonModel) -> Response:
    infer_request = await _read_infer_request(request, model.limits)
    tensors = await model.infer_whole(infer_request)
    body, json_length = http_codec.infer_reply(infer_request, model.name, model.settings.version, tensors)
    if json_length is None:  # No binary tensors follow the JSON.
        return Response(body, headers=model.version_header, media_type="application/json")
    headers = {http_codec.JSON_LENGTH_HEADER: str(json_length)} | model.version_header
    return Response(body, headers=headers, media_type="application/octet-stream")


async def _generate(request: Request, model: TritonModel) -> Response:
    infer_request = await _read_generate_request(request, model.limits)
    tensors = await model.infer_whole(infer_request)
    body = http_codec.generate_reply(infer_request, model.name, model.settings.version, tensors)
    return Response(body, headers=model.version_header, media_type="application/json")


async def _generate_stream(request: Request, model: TritonModel) -> Response:
    infer_request = await _read_generate_request(request, model.limits)
    events = _generate_events(infer_request, model)
    await anext(events)  # What fails before the first reply is raised here, and so gets an error status.
    return StreamingResponse(events, headers=model.version_header, media_type="text/event-stream; charset=utf-8")


async def _generate_events(infer_request: InferRequest, model: TritonModel) -> AsyncIterator[bytes]:
    """Yield an empty chunk once the first reply is there, and then the events. A later error is the last event."""
    has_begun = False
    try:
        async with aclosing(model.infer(infer_request, streamed=True)) as replies:
            async for tensors, _ in replies:
                if not has_begun:
                    yield b""
                    has_begun = True
                yield _event(http_codec.generate_reply(infer_request, model.name, model.settings.version, tensors))
    except REQUEST_ERRORS as error:
        if not has_begun:
            raise
        yield _event(triton_error_body(error))


def _event(data: bytes) -> bytes:
    return b"data: %s\n\n" % data


async def _read_infer_request(request: Request, limits: Limits) -> InferRequest:
    def decode(body: bytes) -> InferRequest:
        json_text, binary_tensors = http_codec.split_body(body, request.headers.get(http_codec.JSON_LENGTH_HEADER))
        hint = f" Binary tensors need {http_codec.JSON_LENGTH_HEADER}."
        return http_codec.read_infer(parse_json(json_text, limits, hint).document, binary_tensors)

    body = await read_body(request, limits)
    return await decode_without_blocking(decode, body, len(body))


async def _read_generate_request(request: Request, limits: Limits) -> InferRequest:
    def decode(body: bytes) -> InferRequest:
        return http_codec.read_generate(parse_json(body, limits).document)

    body = await read_body(request, limits)
    return await decode_without_blocking(decode, body, len(body))
