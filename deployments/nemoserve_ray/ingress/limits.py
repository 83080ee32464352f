"""Refuse a request that is too large, before it costs a replica anything."""

import re
from typing import Any

from starlette.requests import Request

from nemoserve.config import Limits
from nemoserve_ray.ingress.responses import ApiError

_BYTES_A_CONTAINER = 32
_LENGTH = re.compile(r"[0-9]{1,20}")
_PROMPT_KEYS = ("prompt", "input", "messages", "documents", "queries", "items", "text_1", "text_2", "data_1", "data_2")


async def read_body(request: Request, limits: Limits) -> bytes:
    require_size(declared_length(request), limits)
    pieces, size = [], 0
    async for piece in request.stream():
        require_size(size := size + len(piece), limits)
        pieces.append(piece)
    body, most = b"".join(pieces), limits.max_body_bytes // _BYTES_A_CONTAINER
    if _containers(body) > most:  # An empty list is two bytes of JSON, and thirty times that once parsed.
        raise _beyond("The request has over", most, "opening brackets", "max_body_bytes", 413)
    return body


def declared_length(request: Request) -> int:
    """0 if the request declares none."""
    length = request.headers.get("content-length", "0")
    if not _LENGTH.fullmatch(length):
        raise ApiError(400, "invalid_header", "Content-Length must be the number of bytes in the body.")
    return int(length)


def _containers(body: bytes) -> int:
    return body.count(b"[") + body.count(b"{")


def require_size(size: int, limits: Limits) -> None:
    if size > limits.max_body_bytes:
        raise _beyond("The request has over", limits.max_body_bytes, "bytes", "max_body_bytes", 413)


def require_shallow(body: bytes, document: Any, limits: Limits) -> None:
    if _containers(body) <= limits.max_json_depth:
        return
    level = [document]
    for _ in range(limits.max_json_depth):
        inner = (each for outer in level for each in (outer.values() if type(outer) is dict else outer))
        level = [each for each in inner if type(each) in (dict, list)]
    if level:
        raise too_deep(limits)


def too_deep(limits: Limits) -> ApiError:
    return _beyond("The JSON is nested over", limits.max_json_depth, "levels deep", "max_json_depth")


def require_few_answers(document: dict[str, Any], limits: Limits) -> None:
    prompts = max(_count(key, document.get(key)) for key in _PROMPT_KEYS)
    each = max(_number(document.get(key)) for key in ("n", "best_of"))
    if each > limits.max_n:
        raise _beyond("`n` asks for over", limits.max_n, "answers", "max_n")
    require_few_prompts(prompts if prompts == 1 else prompts * each, limits)


def require_few_prompts(count: float, limits: Limits) -> None:
    if count > limits.max_prompts:
        raise _beyond("The request has over", limits.max_prompts, "prompts, each counted `n` times", "max_prompts")


def _count(key: str, value: Any) -> int:
    """A list of token ids is one prompt, and so is a list of messages."""
    if not isinstance(value, list) or not value or isinstance(value[0], int | float):
        return 1
    return 1 if key == "messages" and isinstance(value[0], dict) else len(value)


def _number(value: Any) -> float:
    try:
        return max(1, float(value))  # vLLM takes "200" for 200.
    except (TypeError, ValueError):
        return 1


def _beyond(start: str, limit: int, unit: str, key: str, status: int = 400) -> ApiError:
    return ApiError(status, "too_large", f"{start} {limit:,} {unit}. Send less, or raise the ingress's limits.{key}.")
