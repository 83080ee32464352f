"""Assemble the ingress's HTTP API from its routes, its check of keys and its error handler."""

from collections.abc import Callable, Mapping

from starlette.applications import Starlette
from starlette.middleware import Middleware

from nemoserve.config import Limits
from nemoserve_ray.ingress import openapi
from nemoserve_ray.ingress.access import Access
from nemoserve_ray.ingress.http_errors import HANDLED_ERRORS, error_response
from nemoserve_ray.ingress.http_guard import RequestGuard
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
) -> Starlette:
    """`models` is live: its owner keeps it up to date. `overview` gives what `/status` says beside the models."""
    access = access or Access()
    limits = limits or Limits()
    routes: list[openapi.DescribedRoute] = [
        *inference_routes(models, limits),
        *model_routes(models),
        *status_routes(models, access, overview),
        openapi.document_route(lambda: openapi.document(routes, sorted(models))),
        page_route(),
        *triton_routes(models, limits),
    ]
    return Starlette(
        routes=routes,
        exception_handlers=dict.fromkeys(HANDLED_ERRORS, error_response),
        middleware=[Middleware(RequestGuard, access)],
    )
