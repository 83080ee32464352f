"""What a request asks for, as far as its key's rights go. Its body has not been validated yet."""

from nemoserve.json_types import JsonObject
from nemoserve_ray.ingress.responses import ApiError
from nemoserve_ray.ingress.teams.caller import Caller

BYTES_PER_TOKEN = 4
_LENGTH_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


def expected_tokens(body: JsonObject, body_bytes: int, context: int | None) -> int:
    """A guess from the body's size and the length that it asks for. No one answer is longer than the context."""
    lengths = [body[key] for key in _LENGTH_FIELDS if type(body.get(key)) is int]
    guess: int = body_bytes // BYTES_PER_TOKEN + max([0, *lengths])
    answers = body["n"] if type(body.get("n")) is int else 1
    return min(guess, context or guess) * max(1, answers)


def require_allowed_priority(caller: Caller, body: JsonObject) -> None:
    """The engine raises any priority that gets past this, such as none at all, to the key's lowest."""
    priority = body.get("priority")
    if caller.rights and isinstance(priority, int | float) and priority < caller.rights.min_priority:
        message = f"The key {caller.name!r} may not ask for a `priority` below {caller.rights.min_priority}."
        raise ApiError(403, "priority_not_allowed", message, param="priority")
