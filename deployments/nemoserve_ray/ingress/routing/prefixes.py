"""Find the parts at the start of a request's prompt that a replica may have in its prefix cache."""

import hashlib
from typing import NamedTuple

import orjson

from nemoserve.json_types import JsonObject

# A shorter prefix saves too little to matter.
_PREFIX_CHARACTERS = 512
_PREFIX_TOKENS = 128
_SYSTEM_PROMPT_CHARACTERS = 16 * _PREFIX_CHARACTERS  # System prompts that agree this far count as the same.
_BEFORE_THE_MESSAGES = ("tools", "system", "instructions")  # Chat templates put these into the system prompt.
_SYSTEM_ROLES = ("system", "developer")


class Prefixes(NamedTuple):
    """What a request may share with earlier ones."""

    digests: tuple[str, ...] = ()  # From coarse to fine: the system prompt, then the opening of the conversation.
    answered_turns: int = 0  # The earlier turns of its conversation, which some replica has answered.


def prefixes_of(body: JsonObject) -> Prefixes:
    """The prefixes of a completion or a chat. The body has not been validated, and any other has none."""
    prompt = body.get("prompt")
    if isinstance(prompt, str | list):
        return _prefixes_of_prompt(prompt)
    if messages := _messages_of(body):
        return _prefixes_of_chat(messages, [body.get(key) for key in _BEFORE_THE_MESSAGES])
    return Prefixes()


def opening_of(body: JsonObject) -> str | None:
    """A digest that is the same for every turn of a conversation. None if the request is not a chat."""
    messages = _messages_of(body)
    if not messages:
        return None
    first_turn = _index_of_first_turn(messages)
    return short_digest([message.get("content") for message in messages[first_turn : first_turn + 1]])


def short_digest(value: object) -> str:
    """A hash of bytes or of a JSON value that, unlike `hash`, is the same in every process."""
    data = value if isinstance(value, bytes) else orjson.dumps(value)
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def _messages_of(body: JsonObject) -> list[JsonObject]:
    """Those of OpenAI's chats and responses, and of Anthropic's messages."""
    messages = body.get("messages") or body.get("input")
    if isinstance(messages, list) and all(isinstance(message, dict) for message in messages):
        return messages
    return []


def _prefixes_of_prompt(prompt: str | list[object]) -> Prefixes:
    length = _PREFIX_CHARACTERS if isinstance(prompt, str) else _PREFIX_TOKENS
    if len(prompt) < length:
        return Prefixes()
    return Prefixes((short_digest(prompt[:length]),))


def _prefixes_of_chat(messages: list[JsonObject], preamble: object) -> Prefixes:
    first_turn = _index_of_first_turn(messages)
    turns = messages[first_turn:]
    system_prompt = orjson.dumps([preamble, messages[:first_turn]])
    opening = orjson.dumps(turns[:1])
    digests = []
    if len(system_prompt) >= _PREFIX_CHARACTERS:
        digests.append(short_digest(system_prompt[:_SYSTEM_PROMPT_CHARACTERS]))
    if len(turns) > 1 or len(opening) >= _PREFIX_CHARACTERS:
        digests.append(short_digest([short_digest(system_prompt), short_digest(opening[:_PREFIX_CHARACTERS])]))
    answered_turns = sum(turn.get("role") == "assistant" for turn in turns)
    return Prefixes(tuple(digests), answered_turns)


def _index_of_first_turn(messages: list[JsonObject]) -> int:
    """Where the system messages end, or 0 if there is nothing else."""
    for index, message in enumerate(messages):
        if message.get("role") not in _SYSTEM_ROLES:
            return index
    return 0
