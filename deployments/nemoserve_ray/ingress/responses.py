"""Errors in OpenAI's shape, and the id that a response carries."""

import uuid

import orjson
from starlette.requests import Request
from starlette.responses import Response

_TYPES = {429: "rate_limit_error", 500: "server_error", 502: "server_error", 503: "service_unavailable_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, code: str, message: str, *, param: str | None = None, retry_after_s: int | None = None
    ) -> None:
        text = message.encode(errors="replace").decode()  # A path may hold bytes that are not UTF-8.
        super().__init__(text)
        self.status = status
        self.headers = {} if retry_after_s is None else {"Retry-After": str(retry_after_s)}
        if status == 401:
            self.headers["WWW-Authenticate"] = "Bearer"
        kind = _TYPES.get(status, "invalid_request_error")
        self._body = orjson.dumps({"error": {"message": text, "type": kind, "param": param, "code": code}})

    def response(self) -> Response:
        return Response(self._body, self.status, self.headers, media_type="application/json")

    def event(self) -> bytes:
        """For a stream that has begun. No `[DONE]` follows, so that no client can take it for finished."""
        return b"data: " + self._body + b"\n\n"


def request_id_of(request: Request) -> str:
    """Serve adds the header where the client did not, logs it, and repeats it in the response."""
    return request.headers.get("x-request-id", "")[:200] or uuid.uuid4().hex
