"""Completions, chat, embeddings and vLLM's other inference routes.

The ingress only checks a request's size and finds its model. vLLM's own handlers, in a replica, do the rest.
"""

import orjson
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from nemoserve.config import Limits
from nemoserve.protocol.calls import INFERENCE_PATHS, Call
from nemoserve_ray.ingress.bodies import JsonBody, decode_without_blocking, parse_json
from nemoserve_ray.ingress.limits import read_body, require_few_answers
from nemoserve_ray.ingress.models.names import ModelNames
from nemoserve_ray.ingress.openai.schemas import inference_body
from nemoserve_ray.ingress.openapi import DescribedRoute
from nemoserve_ray.ingress.responses import request_id_of
from nemoserve_ray.ingress.routing.relay import Relay


def inference_routes(names: ModelNames, limits: Limits) -> list[DescribedRoute]:
    routes = []
    for path in INFERENCE_PATHS:
        endpoint = _InferenceEndpoint(names, path, limits)
        routes.append(DescribedRoute("POST", path, endpoint, "As in vLLM's own server", inference_body(path, limits)))
    return routes


class _InferenceEndpoint:
    """A plain ASGI app, so that the replica's status, headers and bytes reach the client as they come."""

    def __init__(self, names: ModelNames, path: str, limits: Limits) -> None:
        self._names = names
        self._path = path
        self._limits = limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        body = await read_body(request, self._limits)
        body, document = await decode_without_blocking(self._parse, body, len(body))
        addressee = self._names.find(document.get("model"), document)
        if addressee.alias:  # So the answer names the model that gave it.
            body = orjson.dumps(document | {"model": addressee.name})
        relay = Relay(addressee, Call(self._path, body, request_id_of(request)), document)
        del document  # It can be many times the size of the body, and the answer may take long.
        await relay.respond(send)

    def _parse(self, body: bytes) -> JsonBody:
        parsed = parse_json(body, self._limits)
        require_few_answers(parsed.document, self._limits)
        return parsed
