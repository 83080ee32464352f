"""The routes that say how the service is doing: `/health` and `/ready` for probes, and `/status` for people."""

from collections.abc import Callable

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from nemoserve.aliases import require_known_targets
from nemoserve.errors import ConfigError
from nemoserve_ray.ingress.access import Access
from nemoserve_ray.ingress.models.names import ModelNames
from nemoserve_ray.ingress.models.serve_status import IngressOverview
from nemoserve_ray.ingress.models.served_model import ServedModel
from nemoserve_ray.ingress.openapi import DescribedRoute
from nemoserve_ray.ingress.responses import ApiError


def status_routes(
    names: ModelNames, access: Access, overview: Callable[[], IngressOverview] | None
) -> list[DescribedRoute]:
    models = names.models

    async def health(request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def ready(request: Request) -> Response:
        not_ready = [f"{name} is {model.status.phase}" for name, model in models.items() if not model.can_answer]
        if not not_ready:
            return JSONResponse({"status": "ready"})
        # This route needs no key, but only a caller who has one may learn the models' names.
        may_see_names = access.allows(request.headers.get("authorization"))
        details = f": {'; '.join(not_ready)}" if may_see_names else ""
        raise ApiError(503, "not_ready", f"Not every model can answer{details}. See /status.")

    async def status(request: Request) -> Response:
        model_reports = {name: _model_report(models[name]) for name in sorted(models)}
        ingress_report = overview()._asdict() if overview else {}
        return JSONResponse(
            {
                "models": model_reports,
                "aliases": {alias: _alias_report(names, alias) for alias in names.aliases},
                **ingress_report,
            }
        )

    return [
        DescribedRoute("GET", "/health", health, "Whether the ingress is up"),
        DescribedRoute("GET", "/ready", ready, "Whether every model can answer"),
        DescribedRoute("GET", "/status", status, "Each model's phase, replicas, queue and last error"),
    ]


def _alias_report(names: ModelNames, alias: str) -> dict[str, object]:
    try:
        require_known_targets(names.aliases, alias, dict.fromkeys(names.models))
    except ConfigError as error:
        return {"targets": {}, "error": str(error)}
    return {"targets": names.shares_of(alias), "error": None}


def _model_report(model: ServedModel) -> dict[str, object]:
    """One model's part of `/status`. Its counts are those of all the ingress's replicas together."""
    info = model.info
    counts = model.total_counts
    adapters = None
    if model.adapters.enabled:
        adapters = model.adapters.status() | {"hits": counts.adapter_hits, "misses": counts.adapter_misses}
    return {
        "phase": model.status.phase,
        "detail": model.status.detail,
        **model.versions.status(),
        "replicas": {
            "running": model.state.running,
            "starting": model.state.starting,
            "stopping": model.state.stopping,
            "target": model.state.target,
            "min": info.min_replicas if info else None,
            "max": info.max_replicas if info else None,
        },
        "in_flight": counts.in_flight,
        "queued": model.queue.queued,
        "retried": counts.retried,
        "resumed": counts.resumed,
        "adapters": adapters,
        "resources": model.status.resources,
        "last_error": model.status.last_error,
    }
