"""Refuse a request that is too large, before it costs a replica anything."""

import re

from starlette.requests import Request

from nemoserve.config import Limits
from nemoserve.json_types import JsonObject
from nemoserve_ray.ingress.responses import ApiError

# An empty list is two bytes of JSON, and thirty times that once parsed. So each list or object counts as this many.
_BYTES_PER_CONTAINER = 32
_CONTENT_LENGTH = re.compile(r"[0-9]{1,20}")
# The fields in which one of vLLM's routes takes a list of prompts.
_PROMPT_KEYS = (
    "prompt",
    "input",
    "messages",
    "documents",
    "queries",
    "items",
    "text_1",
    "text_2",
    "data_1",
    "data_2",
    "texts",
    "inputs",
    "images",
)


async def read_body(request: Request, limits: Limits) -> bytes:
    """Read a request's whole body, but stop as soon as it is known to be too large."""
    require_size(declared_length(request), limits)
    chunks = []
    size = 0
    async for chunk in request.stream():
        size += len(chunk)
        require_size(size, limits)
        chunks.append(chunk)
    body = b"".join(chunks)
    max_containers = limits.max_body_bytes // _BYTES_PER_CONTAINER
    if _count_opening_brackets(body) > max_containers:
        raise _limit_error(f"The request has over {max_containers:,} opening brackets", "max_body_bytes", 413)
    return body


def declared_length(request: Request) -> int:
    """The request's `Content-Length`, or 0 if it has none."""
    length = request.headers.get("content-length", "0")
    if not _CONTENT_LENGTH.fullmatch(length):
        raise ApiError(400, "invalid_header", "Content-Length must be the number of bytes in the body.")
    return int(length)


def require_size(size: int, limits: Limits) -> None:
    if size > limits.max_body_bytes:
        raise _limit_error(f"The request has over {limits.max_body_bytes:,} bytes", "max_body_bytes", 413)


def require_shallow(body: bytes, document: JsonObject, limits: Limits) -> None:
    """Raise if `document`, which is `body` parsed, is nested too deeply."""
    if _count_opening_brackets(body) <= limits.max_json_depth:
        return  # Most bodies have too few brackets to be worth walking.
    containers: list[JsonObject | list[object]] = [document]
    for _ in range(limits.max_json_depth):
        containers = _containers_inside(containers)
    if containers:
        raise too_deep_error(limits)


def too_deep_error(limits: Limits) -> ApiError:
    return _limit_error(f"The JSON is nested over {limits.max_json_depth:,} levels deep", "max_json_depth")


def require_few_answers(document: JsonObject, limits: Limits) -> None:
    """Raise if an OpenAI request has too many prompts, or asks for too many answers to each."""
    prompts = max(_count_prompts(key, document.get(key)) for key in _PROMPT_KEYS)
    answers_per_prompt = max(_count_answers(document.get(key)) for key in ("n", "best_of"))
    if answers_per_prompt > limits.max_n:
        raise _limit_error(f"`n` asks for over {limits.max_n:,} answers", "max_n")
    if prompts > 1:  # A single prompt is bounded by `max_n` alone.
        require_few_prompts(prompts * answers_per_prompt, limits)


def require_few_prompts(count: float, limits: Limits) -> None:
    if count > limits.max_prompts:
        raise _limit_error(
            f"The request has over {limits.max_prompts:,} prompts, each counted `n` times", "max_prompts"
        )


def _count_opening_brackets(body: bytes) -> int:
    """An upper bound on the lists and objects in a JSON text, found without parsing it."""
    return body.count(b"[") + body.count(b"{")


def _containers_inside(containers: list[JsonObject | list[object]]) -> list[JsonObject | list[object]]:
    """The lists and objects that lie one level further down."""
    inside: list[JsonObject | list[object]] = []
    for container in containers:
        values = container.values() if type(container) is dict else container
        for value in values:
            if type(value) is dict or type(value) is list:
                inside.append(value)
    return inside


def _count_prompts(key: str, value: object) -> int:
    """How many prompts one field of a request holds. A list of token ids is one, and so is a list of messages."""
    if not isinstance(value, list) or not value:
        return 1
    is_token_ids = isinstance(value[0], int | float)
    is_one_chat = key in ("messages", "input") and isinstance(value[0], dict)
    return 1 if is_token_ids or is_one_chat else len(value)


def _count_answers(value: object) -> float:
    """Read `n` or `best_of` as leniently as vLLM does, which takes "200" for 200."""
    if not isinstance(value, int | float | str):
        return 1
    try:
        return max(1, float(value))
    except ValueError:
        return 1


def _limit_error(excess: str, limit_name: str, status: int = 400) -> ApiError:
    return ApiError(status, "too_large", f"{excess}. Send less, or raise the ingress's limits.{limit_name}.")
