"""Assemble the ingress's HTTP API from its routes, its check of keys and its error handler."""

from collections.abc import Callable, Mapping

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from nemoserve.config import IngressArgs
from nemoserve_ray.ingress import openapi
from nemoserve_ray.ingress.access import Access
from nemoserve_ray.ingress.http_errors import HANDLED_ERRORS, error_response
from nemoserve_ray.ingress.http_guard import RequestGuard
from nemoserve_ray.ingress.metrics_route import metrics_route
from nemoserve_ray.ingress.models.names import ModelNames
from nemoserve_ray.ingress.models.serve_status import IngressOverview
from nemoserve_ray.ingress.models.served_model import ServedModel
from nemoserve_ray.ingress.openai.inference_routes import inference_routes
from nemoserve_ray.ingress.openai.model_routes import model_routes
from nemoserve_ray.ingress.page import page_route
from nemoserve_ray.ingress.responses import VERSION_HEADER
from nemoserve_ray.ingress.status_routes import status_routes
from nemoserve_ray.ingress.teams.quotas import Quotas
from nemoserve_ray.ingress.triton.http_routes import triton_routes

_HEADERS_FOR_BROWSERS = [
    VERSION_HEADER,
    "x-request-id",
    "retry-after",
    *(f"x-ratelimit-{what}-{kind}" for what in ("limit", "remaining", "reset") for kind in ("requests", "tokens")),
]


def http_app(
    models: Mapping[str, ServedModel],
    args: IngressArgs | None = None,
    access: Access | None = None,
    quotas: Quotas | None = None,
    overview: Callable[[], IngressOverview] | None = None,
) -> Starlette:
    """`models` is live: its owner keeps it up to date. `overview` gives what `/status` says beside the models."""
    args = args or IngressArgs()
    access = access or Access(args)
    names = ModelNames(models, args.aliases)
    routes_of_triton = triton_routes(names, args.limits)
    routes: list[openapi.DescribedRoute] = [
        *inference_routes(names, args.limits),
        *model_routes(names),
        *status_routes(names, access, overview),
        metrics_route(names),
        page_route(),
        *routes_of_triton,
    ]
    routes.append(openapi.document_route(routes, names))
    middleware = [Middleware(RequestGuard, access, quotas or Quotas(), routes_of_triton)]
    if args.cors_origins:  # It comes first, since a browser's preflight has no key.
        cors = Middleware(
            CORSMiddleware,
            args.cors_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=_HEADERS_FOR_BROWSERS,
        )
        middleware.insert(0, cors)
    return Starlette(
        routes=routes, exception_handlers=dict.fromkeys(HANDLED_ERRORS, error_response), middleware=middleware
    )
