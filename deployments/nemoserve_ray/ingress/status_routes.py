"""The routes that say how the service is doing: `/health` and `/ready` for probes, and `/status` for people."""

from collections.abc import Callable
from functools import partial

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from nemoserve.versions import installed_versions
from nemoserve_ray.ingress.access import Access
from nemoserve_ray.ingress.models.names import ModelNames
from nemoserve_ray.ingress.models.serve_status import IngressOverview
from nemoserve_ray.ingress.models.served_model import ServedModel
from nemoserve_ray.ingress.openapi import DescribedRoute
from nemoserve_ray.ingress.responses import ApiError
from nemoserve_ray.ingress.teams.caller import Caller
from nemoserve_ray.ingress.teams.ticket import caller_of, ticket_of


def status_routes(
    all_names: ModelNames, access: Access, overview: Callable[[], IngressOverview] | None
) -> list[DescribedRoute]:
    versions = installed_versions()

    async def health(request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def ready(request: Request) -> Response:
        if all(model.can_answer for model in all_names.models.values()):
            return JSONResponse({"status": "ready"})
        # This route needs no key, but only a caller who has one may learn the models' names.
        caller = ticket_of(request).caller
        models = all_names.seen_by(caller).models if caller else {}
        not_ready = [f"{name} is {model.status.phase}" for name, model in models.items() if not model.can_answer]
        details = f": {'; '.join(not_ready)}" if not_ready else ""
        raise ApiError(503, "not_ready", f"Not every model can answer{details}. See /status.")

    async def status(request: Request) -> Response:
        caller = caller_of(request)
        names = all_names.seen_by(caller)
        report = {
            "models": {name: _model_report(model, caller) for name, model in names.models.items()},
            "aliases": {alias: _alias_report(names, alias) for alias in names.aliases},
            "keys_error": _keys_error_for(caller, access.keys_error),
        }
        return JSONResponse(report | (overview()._asdict() if overview else {}))

    async def show_version(request: Request) -> Response:
        """`version` is vLLM's, which is what its clients look for."""
        return JSONResponse({"version": versions["vLLM"], "nemoserve": versions["nemoserve"], "ray": versions["Ray"]})

    return [
        DescribedRoute("GET", "/health", health, "Whether the ingress is up"),
        DescribedRoute("GET", "/ping", health, "The same, for SageMaker"),
        DescribedRoute("POST", "/ping", health, "The same, for SageMaker"),
        DescribedRoute("GET", "/ready", ready, "Whether every model can answer"),
        DescribedRoute("GET", "/status", status, "Each model's phase, replicas, queue and last error"),
        DescribedRoute("GET", "/version", show_version, "The releases of vLLM, nemoserve and Ray"),
    ]


def _keys_error_for(caller: Caller, error: str | None) -> str | None:
    """The cause may name other teams' keys."""
    if error is None:
        return None
    return f"{error if caller.sees_everything else 'The keys file has a mistake.'} The earlier keys stay in force."


def _alias_report(names: ModelNames, alias: str) -> dict[str, object]:
    problem = names.problem_of(alias)
    return {"targets": {} if problem else names.visible_shares(alias), "error": problem}


def _prefill_report(model: ServedModel) -> dict[str, object] | None:
    if not (model.info and model.info.prefill):
        return None
    info, state, counts = model.info.prefill, model.state.prefill, model.total_counts
    return {
        "replicas": {
            "running": state.running,
            "starting": state.starting,
            "target": state.target,
            "min": info.min_replicas,
            "max": info.max_replicas,
        },
        "waiting_tokens": counts.waiting_tokens,
        "prefilled": counts.prefilled,
        "prefilled_tokens": counts.prefilled_tokens,
        "not_prefilled": counts.not_prefilled,
        "last_error": state.error,
    }


def _model_report(model: ServedModel, caller: Caller) -> dict[str, object]:
    """One model's part of `/status`. Its counts are those of all the ingress's replicas together."""
    info = model.info
    counts = model.total_counts
    adapters = None
    if model.adapters.enabled:
        adapters = model.adapters.status(partial(caller.may_use, model.name))
        adapters |= {"hits": counts.adapter_hits, "misses": counts.adapter_misses}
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
        "prefill": _prefill_report(model),
        "resources": model.status.resources,
        "last_error": model.status.last_error,
    }
