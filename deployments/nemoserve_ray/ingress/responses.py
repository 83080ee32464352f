"""Errors for clients, and the id that a response carries."""

import uuid

from starlette.requests import Request
from starlette.responses import Response

from nemoserve.protocol.error_shapes import error_body, error_event

VERSION_HEADER = "x-model-version"
MAX_NAME_SHOWN = 200  # An error repeats no more than this many characters of a name or path that the client sent.
_MAX_REQUEST_ID_LENGTH = 200
_OPENAI_ERROR_TYPES = {
    429: "rate_limit_error",
    500: "server_error",
    502: "server_error",
    503: "service_unavailable_error",
}


class ApiError(Exception):
    """An error for the client, with its HTTP status. `code` and `param` are the fields of OpenAI's error object."""

    def __init__(
        self, status: int, code: str, message: str, *, param: str | None = None, retry_after_s: int | None = None
    ) -> None:
        text = message.encode(errors="replace").decode()  # A path may hold bytes that are not UTF-8.
        super().__init__(text)
        self.status = status
        self.headers: dict[str, str] = {}
        if retry_after_s is not None:
            self.headers["Retry-After"] = str(retry_after_s)
        if status == 401:
            self.headers["WWW-Authenticate"] = "Bearer"
        error_type = _OPENAI_ERROR_TYPES.get(status, "invalid_request_error")
        self._error = {"message": text, "type": error_type, "param": param, "code": code}

    def response(self, path: str = "") -> Response:
        """It has the shape that the clients of this route expect."""
        return Response(error_body(path, self.status, self._error), self.status, self.headers, "application/json")

    def event(self, path: str, events_sent: int) -> bytes:
        return error_event(path, self.status, self._error, events_sent)


def model_unavailable_error(message: str) -> ApiError:
    """The 503 of a model that cannot answer now, but may later."""
    return ApiError(503, "model_unavailable", message, retry_after_s=30)


def request_id_of(request: Request) -> str:
    """The `X-Request-Id`. Serve adds one where the client did not, logs it, and repeats it in the response."""
    return request.headers.get("x-request-id", "")[:_MAX_REQUEST_ID_LENGTH] or uuid.uuid4().hex
