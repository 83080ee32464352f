"""What a request to embed or classify needs beyond vLLM's handlers: NVIDIA's options, and plain chat messages."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemoserve.conversion.hf_files import PROMPTS_FILE
from nemoserve.errors import RefusedError

POOLING_PATHS = ("/v1/embeddings", "/pooling", "/classify")
_INPUT_TYPES = ("query", "passage")
_TRUNCATIONS = {"NONE": None, "START": "left", "END": "right"}


def recorded_prefixes(folder: Path) -> dict[str, str]:
    """In the file where sentence-transformers keeps them, and a conversion too."""
    path = folder / PROMPTS_FILE
    prompts = (json.loads(path.read_bytes()).get("prompts") if path.exists() else None) or {}
    return {"query": prompts.get("query", ""), "passage": prompts.get("passage") or prompts.get("document", "")}


@dataclass(frozen=True)
class PoolingInputs:
    prefixes: Mapping[str, str]
    has_chat_template: bool

    def prepare(self, given: dict[str, Any]) -> dict[str, Any]:
        if not given.keys() & {"input_type", "truncate", "messages"} and not is_chat(given.get("input")):
            return given
        body = dict(given)
        input_type, truncate = body.pop("input_type", None), str(body.pop("truncate", None) or "NONE").upper()
        if input_type not in (None, *_INPUT_TYPES):
            raise _refused("input_type must be `query` or `passage`, or be left out.")
        if truncate not in _TRUNCATIONS:
            raise _refused("truncate must be NONE, START or END.")
        if side := _TRUNCATIONS[truncate]:
            body = {"truncate_prompt_tokens": -1, "truncation_side": side} | body
        key = "messages" if body.get("messages") is not None else "input"
        if is_chat(body.get(key)) and not (self.has_chat_template or body.get("chat_template")):
            body["input"], key = _as_text(body.pop(key)), "input"
        if prefix := self.prefixes.get(input_type):
            body[key] = _prefixed(body.get(key), prefix)
        return body


def is_chat(value: Any) -> bool:
    """Whether it is a conversation, or a list of them."""
    return isinstance(value, list) and bool(value) and (isinstance(value[0], dict) or is_chat(value[0]))


def _as_text(chat: Any) -> Any:
    """A model that knows no turns gets their texts, one to a line."""
    if is_chat(chat) and isinstance(chat[0], list):
        return [_as_text(each) for each in chat]
    try:
        contents = [message["content"] for message in chat]
        return "\n".join(
            each if isinstance(each, str) else "\n".join(part["text"] for part in each) for each in contents
        )
    except (TypeError, KeyError):
        raise _refused("The model has no chat template, so its messages can hold only text.") from None


def _prefixed(value: Any, prefix: str) -> Any:
    if isinstance(value, str):
        return prefix + value
    if isinstance(value, list) and all(isinstance(each, str | list) for each in value):
        return [_prefixed(each, prefix) for each in value]
    if is_chat(value) and isinstance(value[0], dict) and isinstance(value[0].get("content"), str):
        return [value[0] | {"content": prefix + value[0]["content"]}, *value[1:]]
    raise _refused(f"input_type puts {prefix!r} before a text, and this input is not text. Leave input_type out.")


def _refused(message: str) -> RefusedError:
    return RefusedError(message, 400, "invalid_input")
