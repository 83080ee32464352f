"""Completions, chat, responses, Anthropic's messages, embeddings and vLLM's other inference routes.

The ingress only checks a request's size and its key, and finds its model. vLLM's own handlers do the rest.
"""

import orjson
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from nemoserve.config import Limits
from nemoserve.protocol.calls import INFERENCE_PATHS, INVOCATIONS_PATH, RESPONSES_PATH, TOKENIZER_INFO_PATH, Call
from nemoserve_ray.ingress.bodies import JsonBody, decode_without_blocking, parse_json
from nemoserve_ray.ingress.limits import read_body, require_few_answers
from nemoserve_ray.ingress.models.names import ModelNames
from nemoserve_ray.ingress.openapi import DescribedRoute
from nemoserve_ray.ingress.responses import ApiError
from nemoserve_ray.ingress.routing.relay import Relay
from nemoserve_ray.ingress.teams.expectations import expected_tokens, require_allowed_priority
from nemoserve_ray.ingress.teams.ticket import caller_of, ticket_of

_SUMMARY = "As in vLLM's own server"
_STORED_RESPONSE_PATH = RESPONSES_PATH + "/{response_id}"
_ROUTES_THAT_NEED_NO_NAME = (INVOCATIONS_PATH, TOKENIZER_INFO_PATH)


def inference_routes(names: ModelNames, limits: Limits) -> list[DescribedRoute]:
    return [
        *(DescribedRoute("POST", path, _InferenceEndpoint(names, path, limits), _SUMMARY) for path in INFERENCE_PATHS),
        DescribedRoute("GET", TOKENIZER_INFO_PATH, _InferenceEndpoint(names, TOKENIZER_INFO_PATH, limits), _SUMMARY),
        DescribedRoute("GET", _STORED_RESPONSE_PATH, _refuse_stored_response, "Refused: no response is stored"),
        DescribedRoute("POST", f"{_STORED_RESPONSE_PATH}/cancel", _refuse_stored_response, "Refused likewise"),
    ]


async def _refuse_stored_response(request: Request) -> Response:
    message = "nemoserve stores no responses. Keep the one that you were sent, and disconnect to cancel one."
    raise ApiError(400, "stored_state_unsupported", message)


class _InferenceEndpoint:
    """A plain ASGI app, so that the replica's status, headers and bytes reach the client as they come."""

    def __init__(self, names: ModelNames, path: str, limits: Limits) -> None:
        self._names = names
        self._path = path
        self._limits = limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        relay = await self._admit(Request(scope, receive))
        await relay.respond(send)

    async def _admit(self, request: Request) -> Relay:
        """The parsed body can be many times the size of its text, and is not kept while the answer comes."""
        is_get = self._path == TOKENIZER_INFO_PATH
        body = (
            orjson.dumps({"model": request.query_params.get("model")})
            if is_get
            else await read_body(request, self._limits)
        )
        body, document = await decode_without_blocking(self._parse, body, len(body))
        ticket, names = ticket_of(request), self._names.seen_by(caller_of(request))
        name = document.get("model")
        has_no_name = name is None and self._path in _ROUTES_THAT_NEED_NO_NAME
        addressee = names.find_only() if has_no_name else names.find(name, document)
        require_allowed_priority(addressee.caller, document)
        context = addressee.model.info.max_model_len if addressee.model.info else None
        ticket.admit(addressee, expected_tokens(document, len(body), context) if ticket.quota else 0)
        if addressee.name != name:  # So the answer names the model that gave it.
            body = orjson.dumps(document | {"model": addressee.name})
        return Relay(
            ticket, addressee, Call(self._path, body, ticket.request_id, "GET" if is_get else "POST"), document
        )

    def _parse(self, body: bytes) -> JsonBody:
        parsed = parse_json(body, self._limits)
        require_few_answers(parsed.document, self._limits)
        return parsed
