"""Parse a request's JSON body, for OpenAI's routes and Triton's alike."""

import asyncio
import codecs
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import orjson

from nemoserve.config import Limits
from nemoserve.json_types import JsonObject
from nemoserve_ray.ingress.limits import require_shallow, too_deep_error
from nemoserve_ray.ingress.responses import ApiError

_LARGE_BODY_BYTES = 2**17

Encoded = TypeVar("Encoded")
Decoded = TypeVar("Decoded")


class JsonBody(NamedTuple):
    """A request's body, both as it came and parsed."""

    text: bytes  # With no byte order mark.
    document: JsonObject


def parse_json(body: bytes, limits: Limits, hint: str = "") -> JsonBody:
    """Parse a body that must be a JSON object. `hint` is added to the error if it is not valid JSON."""
    text = body.removeprefix(codecs.BOM_UTF8)
    try:
        document = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg or "recursion" in error.msg:
            raise too_deep_error(limits) from None
        raise ApiError(400, "invalid_json", f"The body is not valid JSON: {error}.{hint}") from None
    if not isinstance(document, dict):
        raise ApiError(400, "invalid_json", "The body must be a JSON object.")
    require_shallow(text, document, limits)
    return JsonBody(text, document)


async def decode_without_blocking(decode: Callable[[Encoded], Decoded], body: Encoded, size: int) -> Decoded:
    """Call `decode` on a body of `size` bytes, in a thread if the body is large.

    Checking a large body can take seconds, which every stream would wait out. A small one is not worth a thread.
    """
    if size > _LARGE_BODY_BYTES:
        return await asyncio.to_thread(decode, body)
    return decode(body)
