"""Completions, chat, embeddings and vLLM's other inference routes.

The ingress only checks a request's size and finds its model. vLLM's own handlers, in a replica, do the rest.
"""

from collections.abc import Mapping

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from nemoserve.config import Limits
from nemoserve.protocol.calls import INFERENCE_PATHS, Call
from nemoserve_ray.ingress.bodies import JsonBody, decode_without_blocking, parse_json
from nemoserve_ray.ingress.limits import read_body, require_few_answers
from nemoserve_ray.ingress.models.served_model import ServedModel, find_model
from nemoserve_ray.ingress.openai.schemas import inference_body
from nemoserve_ray.ingress.openapi import DescribedRoute
from nemoserve_ray.ingress.responses import request_id_of
from nemoserve_ray.ingress.routing.relay import Relay


def inference_routes(models: Mapping[str, ServedModel], limits: Limits) -> list[DescribedRoute]:
    routes = []
    for path in INFERENCE_PATHS:
        endpoint = _InferenceEndpoint(models, path, limits)
        routes.append(DescribedRoute("POST", path, endpoint, "As in vLLM's own server", inference_body(path, limits)))
    return routes


class _InferenceEndpoint:
    """A plain ASGI app, so that the replica's status, headers and bytes reach the client as they come."""

    def __init__(self, models: Mapping[str, ServedModel], path: str, limits: Limits) -> None:
        self._models = models
        self._path = path
        self._limits = limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        body = await read_body(request, self._limits)
        body, document = await decode_without_blocking(self._parse, body, len(body))
        model, adapter_name = find_model(self._models, document.get("model"))
        relay = Relay(model, Call(self._path, body, request_id_of(request)), document)
        del document  # It can be many times the size of the body, and the answer may take long.
        await relay.respond(adapter_name, send)

    def _parse(self, body: bytes) -> JsonBody:
        parsed = parse_json(body, self._limits)
        require_few_answers(parsed.document, self._limits)
        return parsed
