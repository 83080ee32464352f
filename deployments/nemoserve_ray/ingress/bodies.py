"""A request's JSON, for OpenAI's routes and Triton's alike."""

import asyncio
import codecs
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import orjson

from nemoserve.config import Limits
from nemoserve_ray.ingress.limits import require_shallow, too_deep
from nemoserve_ray.ingress.responses import ApiError

_LARGE_BYTES = 2**17

Body = TypeVar("Body")
T = TypeVar("T")


class JsonBody(NamedTuple):
    text: bytes  # With no BOM.
    document: dict[str, Any]


def parse_json(body: bytes, limits: Limits, hint: str = "") -> JsonBody:
    text = body.removeprefix(codecs.BOM_UTF8)
    try:
        document = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg or "recursion" in error.msg:
            raise too_deep(limits) from None
        raise ApiError(400, "invalid_json", f"The body is not valid JSON: {error}.{hint}") from None
    if not isinstance(document, dict):
        raise ApiError(400, "invalid_json", "The body must be a JSON object.")
    require_shallow(text, document, limits)
    return JsonBody(text, document)


async def decoded(body: Body, decode: Callable[[Body], T], size_of: Callable[[Any], int] = len) -> T:
    """Checking a large body can take seconds, which every stream would wait out. A small one is not worth a thread."""
    return await asyncio.to_thread(decode, body) if size_of(body) > _LARGE_BYTES else decode(body)
