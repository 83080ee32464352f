"""Triton's HTTP routes, under `/v2`."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing

import orjson
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from nemoserve.config import Limits
from nemoserve.triton import http_codec, schema
from nemoserve_ray.ingress.limits import read_body
from nemoserve_ray.ingress.models import Model
from nemoserve_ray.ingress.responses import ApiError, request_id_of
from nemoserve_ray.ingress.triton_models import FAILURES, TritonModel, status_of

Handler = Callable[[Request, TritonModel], Awaitable[Response]]


def triton_routes(models: Mapping[str, Model], limits: Limits) -> list[Route]:
    async def server(request: Request) -> Response:
        return JSONResponse(schema.server_metadata())

    async def up(request: Request) -> Response:
        """NeMo's clients ask before each query, so one model that is not ready must not hold up the others."""
        return Response()

    def of_a_model(suffix: str, method: str, handler: Handler) -> list[Route]:
        async def endpoint(request: Request) -> Response:
            path = request.path_params
            model = TritonModel(models, path["name"], path.get("version", ""), limits, request_id_of(request))
            return await handler(request, model)

        stems = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
        return [Route(stem + suffix, endpoint, methods=[method]) for stem in stems]

    return [
        Route("/v2", server),
        Route("/v2/health/live", up),
        Route("/v2/health/ready", up),
        *of_a_model("", "GET", _metadata),
        *of_a_model("/ready", "GET", _ready),
        *of_a_model("/config", "GET", _config),
        *of_a_model("/infer", "POST", _infer),
        *of_a_model("/generate", "POST", _generate),
        *of_a_model("/generate_stream", "POST", _generate_stream),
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


async def _infer(request: Request, model: TritonModel) -> Response:
    asked = http_codec.read_infer(
        await read_body(request, model.limits), request.headers.get(http_codec.JSON_LENGTH_HEADER)
    )
    body, json_length = http_codec.infer_reply(
        asked, model.name, model.settings.version, await model.infer_whole(asked)
    )
    if json_length is None:
        return Response(body, media_type="application/json")
    return Response(body, 200, {http_codec.JSON_LENGTH_HEADER: str(json_length)}, "application/octet-stream")


async def _generate(request: Request, model: TritonModel) -> Response:
    asked = http_codec.read_generate(await read_body(request, model.limits))
    body = http_codec.generate_reply(asked, model.name, model.settings.version, await model.infer_whole(asked))
    return Response(body, media_type="application/json")


async def _generate_stream(request: Request, model: TritonModel) -> Response:
    asked = http_codec.read_generate(await read_body(request, model.limits))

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
