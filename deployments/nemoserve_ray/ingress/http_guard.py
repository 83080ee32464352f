"""The checks that every HTTP request passes before it reaches its route."""

from collections.abc import Sequence

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from nemoserve_ray.ingress.access import Access
from nemoserve_ray.ingress.http_errors import error_response, route_path
from nemoserve_ray.ingress.page import page_response
from nemoserve_ray.ingress.responses import ApiError


class RequestGuard:
    """Middleware around every route, so that a new route needs a key unless `Access` makes it an exception."""

    def __init__(self, app: ASGIApp, access: Access, triton_routes: Sequence[Route]) -> None:
        self._triton_routes = triton_routes
        self.app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = await self._refusal(Request(scope)) if scope["type"] == "http" else None
        if refusal is None:
            await self.app(scope, receive, send)
        else:
            await refusal(scope, receive, send)

    async def _refusal(self, request: Request) -> Response | None:
        """The response to a request that may go no further."""
        path = route_path(request.scope)
        try:
            self._access.require_key_for_route(
                request.method, path, request.headers.get("authorization"), self._triton_model(request.scope, path)
            )
            if not request.scope["query_string"].isascii():  # Starlette would fail on it when it redirects.
                raise ApiError(400, "invalid_url", "The URL's query has bytes that must be percent-encoded.")
        except ApiError as error:
            if path == "/" and error.status == 401:
                return page_response(401)  # A browser cannot send a key, so it gets the page, which asks for one.
            return await error_response(request, error)
        return None

    def _triton_model(self, scope: Scope, path: str) -> str | None:
        """The model that a request to Triton's routes names. The routes say, since an alias may have a `/`."""
        if not path.startswith("/v2/models/"):
            return None
        for route in self._triton_routes:
            match, matched_scope = route.matches(scope)
            if match is Match.FULL:
                return str(matched_scope["path_params"]["model"])
        return None
