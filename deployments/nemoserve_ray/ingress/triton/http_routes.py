"""Triton's HTTP routes, under `/v2`."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing

import orjson
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from nemoserve.config import Limits
from nemoserve.protocol.triton import http_codec, schema
from nemoserve.protocol.triton.tensors import InferRequest
from nemoserve_ray.ingress import openapi
from nemoserve_ray.ingress.bodies import decoded, parse_json
from nemoserve_ray.ingress.limits import read_body
from nemoserve_ray.ingress.models.served_model import ServedModel
from nemoserve_ray.ingress.openapi import DescribedRoute
from nemoserve_ray.ingress.responses import ApiError, request_id_of
from nemoserve_ray.ingress.triton.model import FAILURES, TritonModel, status_of

Handler = Callable[[Request, TritonModel], Awaitable[Response]]


def triton_routes(models: Mapping[str, ServedModel], limits: Limits) -> list[DescribedRoute]:
    async def server(request: Request) -> Response:
        return JSONResponse(schema.server_metadata())

    async def up(request: Request) -> Response:
        """NeMo's clients ask before each query, so one model that is not ready must not hold up the others."""
        return Response()

    def of_a_model(
        suffix: str, method: str, handler: Handler, summary: str, body: openapi.Body | None = None
    ) -> list[DescribedRoute]:
        async def endpoint(request: Request) -> Response:
            path = request.path_params
            model = TritonModel(models, path["model"], path.get("version", ""), limits, request_id_of(request))
            return await handler(request, model)

        stems = ("/v2/models/{model}", "/v2/models/{model}/versions/{version}")
        return [DescribedRoute(method, stem + suffix, endpoint, summary, body) for stem in stems]

    return [
        DescribedRoute("GET", "/v2", server, "Triton's server metadata"),
        DescribedRoute("GET", "/v2/health/live", up, "Whether the ingress is up"),
        DescribedRoute("GET", "/v2/health/ready", up, "Whether the ingress is up"),
        *of_a_model("", "GET", _metadata, "A model's inputs and outputs"),
        *of_a_model("/ready", "GET", _ready, "Whether a model can answer"),
        *of_a_model("/config", "GET", _config, "A model's config, as Triton writes it"),
        *of_a_model("/infer", "POST", _infer, "Complete prompts that are given as tensors", openapi.TRITON_INFER),
        *of_a_model("/generate", "POST", _generate, "Complete prompts", openapi.TRITON_GENERATE),
        *of_a_model("/generate_stream", "POST", _generate_stream, "Stream completions", openapi.TRITON_GENERATE),
    ]


def error_response(error: Exception) -> Response:
    headers = error.headers if isinstance(error, ApiError) else None
    return Response(_error_body(error), status_of(error), headers, "application/json")


def _error_body(error: Exception) -> bytes:
    return orjson.dumps({"error": str(error)})


async def _metadata(request: Request, model: TritonModel) -> Response:
    return JSONResponse(schema.model_metadata(model.name, model.settings.version))


async def _ready(request: Request, model: TritonModel) -> Response:
    if not model.ready:
        raise ApiError(503, "not_ready", f"The model {model.name[:200]!r} is not ready. See /status.")
    return Response()


async def _config(request: Request, model: TritonModel) -> Response:
    return JSONResponse(schema.model_config(model.name, decoupled=False))  # NeMo's clients stream only over gRPC.


async def _read_infer(request: Request, limits: Limits) -> InferRequest:
    def decode(body: bytes) -> InferRequest:
        text, tensors = http_codec.split_body(body, request.headers.get(http_codec.JSON_LENGTH_HEADER))
        hint = f" Binary tensors need {http_codec.JSON_LENGTH_HEADER}."
        return http_codec.read_infer(parse_json(text, limits, hint).document, tensors)

    return await decoded(await read_body(request, limits), decode)


async def _read_generate(request: Request, limits: Limits) -> InferRequest:
    def decode(body: bytes) -> InferRequest:
        return http_codec.read_generate(parse_json(body, limits).document)

    return await decoded(await read_body(request, limits), decode)


async def _infer(request: Request, model: TritonModel) -> Response:
    asked = await _read_infer(request, model.limits)
    body, json_length = http_codec.infer_reply(
        asked, model.name, model.settings.version, await model.infer_whole(asked)
    )
    if json_length is None:
        return Response(body, media_type="application/json")
    return Response(body, 200, {http_codec.JSON_LENGTH_HEADER: str(json_length)}, "application/octet-stream")


async def _generate(request: Request, model: TritonModel) -> Response:
    asked = await _read_generate(request, model.limits)
    body = http_codec.generate_reply(asked, model.name, model.settings.version, await model.infer_whole(asked))
    return Response(body, media_type="application/json")


async def _generate_stream(request: Request, model: TritonModel) -> Response:
    asked = await _read_generate(request, model.limits)

    async def events() -> AsyncIterator[bytes]:
        begun = False
        try:
            async with aclosing(model.infer(asked, streamed=True)) as replies:
                async for tensors, _ in replies:
                    if not begun:
                        yield b""  # What fails before this is an error status.
                        begun = True
                    yield b"data: %s\n\n" % http_codec.generate_reply(
                        asked, model.name, model.settings.version, tensors
                    )
        except FAILURES as error:
            if not begun:
                raise
            yield b"data: %s\n\n" % _error_body(error)

    await anext(stream := events())
    return StreamingResponse(stream, media_type="text/event-stream; charset=utf-8")
