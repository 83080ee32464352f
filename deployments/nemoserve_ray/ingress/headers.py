"""Middleware in front of Serve's own, which answers 500 if one of the headers that it reads is not UTF-8."""

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send


def middleware() -> list[Middleware]:
    """Serve calls this, as the callback that `RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH` names."""
    return [Middleware(DropUnreadableHeaders)]


class DropUnreadableHeaders:
    """Removes the headers that are not UTF-8. A request that loses its id in this way is given a new one.

    `Authorization` stays, since a key may be any bytes and Serve does not read it.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["headers"] = [
            (name, value) for name, value in scope["headers"] if name == b"authorization" or _is_utf8(value)
        ]
        await self._app(scope, receive, send)


def _is_utf8(value: bytes) -> bool:
    try:
        value.decode()
    except UnicodeDecodeError:
        return False
    return True
