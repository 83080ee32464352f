"""Adds to vLLM's embedding and classification routes what they lack: NVIDIA's options, and plain chat messages.

NVIDIA's `input_type` chooses a prefix such as "query: " for the text, and its `truncate` says which end to cut.
"""

import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeGuard

from nemoserve.conversion.hf_files import PROMPTS_FILE
from nemoserve.errors import RefusedError
from nemoserve.json_types import JsonObject

POOLING_PATHS = ("/v1/embeddings", "/pooling", "/classify")
_INPUT_TYPES = ("query", "passage")
_TRUNCATION_SIDES = {"NONE": None, "START": "left", "END": "right"}
_TO_THE_CONTEXT_LENGTH = -1  # As a value of vLLM's `truncate_prompt_tokens`.
_CHAT_FORMATTING = frozenset(
    """messages add_generation_prompt add_special_tokens chat_template chat_template_kwargs
    continue_final_message""".split()
)
_NO_TEMPLATE = (
    "The model has no chat template, and its scores depend on the format that it was trained with. Send `input` as "
    "text in that format, or give the model a template as `engine.chat_template`."
)

_Conversation = list[JsonObject]


def recorded_prefixes(folder: Path) -> dict[str, str]:
    """Reads the model's prefix for each `input_type`. A conversion keeps them where sentence-transformers does."""
    path = folder / PROMPTS_FILE
    recorded = json.loads(path.read_bytes()) if path.exists() else {}
    prompts = recorded.get("prompts") or {}
    return {"query": prompts.get("query", ""), "passage": prompts.get("passage") or prompts.get("document", "")}


@dataclass(frozen=True)
class PoolingInputs:
    """Rewrites one model's embedding and classification requests into what vLLM understands."""

    prefixes: Mapping[str, str]  # By `input_type`.
    has_chat_template: bool
    needs_chat_template: bool = False  # Whether chat messages are refused without one, as opposed to joined.

    def prepare(self, request: JsonObject) -> JsonObject:
        """Returns a rewritten copy, or the very same object if there is nothing to rewrite."""
        needs_rewriting = request.keys() & {"input_type", "truncate", "messages"} or is_chat(request.get("input"))
        if not needs_rewriting:
            return request
        body = dict(request)
        input_type = body.pop("input_type", None)
        if input_type not in (None, *_INPUT_TYPES):
            raise _invalid_input("input_type must be `query` or `passage`, or be left out.")
        body = _truncation_fields(body.pop("truncate", None)) | body

        input_key = "messages" if body.get("messages") is not None else "input"
        has_template = self.has_chat_template or body.get("chat_template")
        if is_chat(body.get(input_key)) and not has_template:
            if self.needs_chat_template:
                raise _invalid_input(_NO_TEMPLATE)
            body["input"] = _chat_as_text(body.pop(input_key))
            input_key = "input"
        if prefix := self.prefixes.get(input_type):
            body[input_key] = _with_prefix(body.get(input_key), prefix)
        return body


def is_chat(value: object) -> bool:
    """Whether the value is a list of chat messages, or a list of such conversations."""
    if not isinstance(value, list) or not value:
        return False
    return isinstance(value[0], dict) or is_chat(value[0])


def needs_tokenizing(path: str, body: JsonObject) -> bool:
    """Of vLLM's routes, only that for embeddings takes several chats at once."""
    return path in ("/pooling", "/classify") and _is_list_of_conversations(body.get("messages"))


async def with_chats_as_token_ids(
    body: JsonObject, tokenize: Callable[[JsonObject], Awaitable[list[int]]]
) -> JsonObject:
    formatting = {key: value for key, value in body.items() if key in _CHAT_FORMATTING}
    formatting = {"model": body.get("model"), "add_generation_prompt": False} | formatting
    token_ids = [await tokenize(formatting | {"messages": chat}) for chat in body["messages"]]
    return {key: value for key, value in body.items() if key not in _CHAT_FORMATTING} | {"input": token_ids}


def _truncation_fields(truncate: object) -> JsonObject:
    """Restates NVIDIA's `truncate` in vLLM's fields."""
    choice = str(truncate or "NONE").upper()
    if choice not in _TRUNCATION_SIDES:
        raise _invalid_input("truncate must be NONE, START or END.")
    side = _TRUNCATION_SIDES[choice]
    return {"truncate_prompt_tokens": _TO_THE_CONTEXT_LENGTH, "truncation_side": side} if side else {}


def _is_list_of_conversations(value: object) -> TypeGuard[list[_Conversation]]:
    return isinstance(value, list) and bool(value) and is_chat(value[0])


def _chat_as_text(chat: _Conversation) -> str | list[object]:
    """Joins the messages' texts, one to a line, for a model with no chat template. A batch gives a list of texts."""
    if _is_list_of_conversations(chat):
        return [_chat_as_text(conversation) for conversation in chat]
    try:
        return "\n".join(_text_of(message) for message in chat)
    except (TypeError, KeyError):
        raise _invalid_input("The model has no chat template, so its messages can hold only text.") from None


def _text_of(message: JsonObject) -> str:
    content = message["content"]
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content)


def _with_prefix(value: object, prefix: str) -> object:
    """Puts the prefix before a text, before each input of a batch, or before a conversation's first message."""
    if isinstance(value, str):
        return prefix + value
    if isinstance(value, list):
        if all(isinstance(item, str | list) for item in value):
            return [_with_prefix(item, prefix) for item in value]
        first_message, *later_messages = value
        if isinstance(first_message, dict) and isinstance(first_message.get("content"), str):
            return [first_message | {"content": prefix + first_message["content"]}, *later_messages]
    raise _invalid_input(f"input_type puts {prefix!r} before a text, and this input is not text. Leave input_type out.")


def _invalid_input(message: str) -> RefusedError:
    return RefusedError(message, 400, "invalid_input")
