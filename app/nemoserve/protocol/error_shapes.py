"""How each protocol words an error, as a whole answer and as the last event of a stream."""

import orjson

from nemoserve.json_types import JsonObject
from nemoserve.protocol.calls import MESSAGES_PATH, RESPONSES_PATH

_ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(path: str, status: int, error: JsonObject) -> bytes:
    """`error` is OpenAI's error object."""
    if not path.startswith(MESSAGES_PATH):
        return orjson.dumps({"error": error})
    error_type = _ANTHROPIC_ERROR_TYPES.get(status, "invalid_request_error")
    return orjson.dumps({"type": "error", "error": {"type": error_type, "message": error["message"]}})


def error_event(path: str, status: int, error: JsonObject, events_sent: int) -> bytes:
    """No end mark follows it, so that no client takes the stream for finished."""
    if path == RESPONSES_PATH:  # OpenAI's own client raises only if the event has an `error` too.
        event = error | {"type": "error", "sequence_number": events_sent, "error": error}
        return b"event: error\ndata: %b\n\n" % orjson.dumps(event)
    name = b"event: error\n" if path == MESSAGES_PATH else b""
    return b"%bdata: %b\n\n" % (name, error_body(path, status, error))
