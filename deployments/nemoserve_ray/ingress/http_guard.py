"""What every HTTP request passes on its way to its route: the check of its key, and the opening of its ticket."""

from collections.abc import Sequence

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nemoserve_ray.ingress.access import PROBE_PATHS, Access
from nemoserve_ray.ingress.http_errors import error_response, route_path
from nemoserve_ray.ingress.page import page_response
from nemoserve_ray.ingress.responses import ApiError, request_id_of
from nemoserve_ray.ingress.teams.quotas import Quotas
from nemoserve_ray.ingress.teams.ticket import SCOPE_KEY, Ticket


class RequestGuard:
    """Middleware around every route, so that a new route needs a key unless `Access` makes it an exception."""

    def __init__(self, app: ASGIApp, access: Access, quotas: Quotas, triton_routes: Sequence[Route]) -> None:
        self.app = app
        self._access = access
        self._quotas = quotas
        self._triton_routes = triton_routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        request = Request(scope)
        ticket = scope[SCOPE_KEY] = Ticket(request_id_of(request), route_path(scope))

        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.start":
                if message["status"] != 200 or ticket.addressee is None:  # A model's answer may yet fail, or be left.
                    ticket.status = message["status"]
                limits = [(name.encode(), value.encode()) for name, value in ticket.limit_headers().items()]
                message["headers"] = [*message["headers"], *limits]
            await send(message)

        try:
            answer = await self._refusal(request, ticket) or self.app
            await answer(scope, receive, send_and_note)
        except Exception:
            ticket.status = 500
            raise
        finally:
            if ticket.route not in PROBE_PATHS:
                ticket.close()

    async def _refusal(self, request: Request, ticket: Ticket) -> Response | None:
        """The response to a request that may go no further."""
        path = ticket.route
        try:
            triton_model = self._triton_model(request.scope, path)
            ticket.caller = self._access.caller_for_route(request.method, path, request.headers, triton_model)
            ticket.quota = self._quotas.of(ticket.caller.rights if ticket.caller else None)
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
