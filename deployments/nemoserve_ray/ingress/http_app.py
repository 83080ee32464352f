"""Assemble the ingress's HTTP API from its routes, its check of keys and its error handler."""

from collections.abc import Callable, Mapping

from starlette.applications import Starlette
from starlette.middleware import Middleware

from nemoserve.aliases import Aliases
from nemoserve.config import Limits
from nemoserve_ray.ingress import openapi
from nemoserve_ray.ingress.access import Access
from nemoserve_ray.ingress.http_errors import HANDLED_ERRORS, error_response
from nemoserve_ray.ingress.http_guard import RequestGuard
from nemoserve_ray.ingress.models.names import ModelNames
from nemoserve_ray.ingress.models.serve_status import IngressOverview
from nemoserve_ray.ingress.models.served_model import ServedModel
from nemoserve_ray.ingress.openai.inference_routes import inference_routes
from nemoserve_ray.ingress.openai.model_routes import model_routes
from nemoserve_ray.ingress.page import page_route
from nemoserve_ray.ingress.status_routes import status_routes
from nemoserve_ray.ingress.triton.http_routes import triton_routes


def http_app(
    models: Mapping[str, ServedModel],
    access: Access | None = None,
    limits: Limits | None = None,
    overview: Callable[[], IngressOverview] | None = None,
    aliases: Aliases | None = None,
) -> Starlette:
    """`models` is live: its owner keeps it up to date. `overview` gives what `/status` says beside the models."""
    access = access or Access()
    limits = limits or Limits()
    names = ModelNames(models, aliases)
    routes_of_triton = triton_routes(names, limits)
    routes: list[openapi.DescribedRoute] = [
        *inference_routes(names, limits),
        *model_routes(names),
        *status_routes(names, access, overview),
        openapi.document_route(lambda: openapi.document(routes, sorted({*models, *names.aliases}))),
        page_route(),
        *routes_of_triton,
    ]
    return Starlette(
        routes=routes,
        exception_handlers=dict.fromkeys(HANDLED_ERRORS, error_response),
        middleware=[Middleware(RequestGuard, access, routes_of_triton)],
    )
