"""The routes under `/v1/models`. Each adapter is listed as a model of its own, named `model:adapter`."""

from contextlib import suppress
from functools import partial

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from nemoserve.adapters.views import AdapterView
from nemoserve.json_types import JsonObject
from nemoserve_ray.ingress.models.names import ModelNames
from nemoserve_ray.ingress.models.served_model import ServedModel
from nemoserve_ray.ingress.openai.adapter_routes import adapter_routes
from nemoserve_ray.ingress.openai.version_routes import version_routes
from nemoserve_ray.ingress.openapi import DescribedRoute
from nemoserve_ray.ingress.responses import ApiError, model_unavailable_error
from nemoserve_ray.ingress.teams.caller import Caller
from nemoserve_ray.ingress.teams.ticket import caller_of


def model_routes(all_names: ModelNames) -> list[DescribedRoute]:
    async def list_models(request: Request) -> Response:
        names = all_names.seen_by(caller_of(request))
        listings: dict[str, JsonObject] = {}
        for name, model in names.models.items():
            if names.caller.may_use(name):
                listings[name] = _model_listing(model)
            listings |= {listing["id"]: listing for listing in _adapter_listings(model, names.caller)}
        for alias in names.aliases:
            with suppress(ApiError):  # It leads nowhere, which `/status` reports.
                listings[alias] = _alias_listing(names, alias)
        return JSONResponse({"object": "list", "data": list(listings.values())})

    async def show_model(request: Request) -> Response:
        name = request.path_params["model"]
        names = all_names.seen_by(caller_of(request))
        addressee = names.find(name)
        model, adapter_name = addressee.model, addressee.adapter
        if adapter_name is not None and not model.adapters_are_known:
            raise model_unavailable_error(f"The adapters of {model.name!r} are not known yet. Try again shortly.")
        view = model.adapters.ready_view(adapter_name, addressee.shows_adapter) if adapter_name is not None else None
        if addressee.alias:
            return JSONResponse(_alias_listing(names, name))
        if adapter_name is None or view is None:
            return JSONResponse(_model_listing(model))
        return JSONResponse(_adapter_listing(model, adapter_name, view))

    return [
        DescribedRoute("GET", "/v1/models", list_models, "The models, their adapters and the aliases"),
        *adapter_routes(all_names),
        *version_routes(all_names),
        DescribedRoute("GET", "/v1/models/{model:path}", show_model, "One model, adapter or alias"),
    ]


def _alias_listing(names: ModelNames, alias: str) -> JsonObject:
    """Its context is the shortest among its targets."""
    models = names.models_behind(alias)
    if not models:
        raise ApiError(404, "model_not_found", f"The alias {alias!r} leads to no model.")
    listings = sorted(map(_model_listing, models), key=lambda listing: listing["max_model_len"] or 0)
    return listings[0] | {"id": alias, "targets": names.visible_shares(alias)}


def _model_listing(model: ServedModel) -> JsonObject:
    return {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "nemoserve",
        "max_model_len": model.info.max_model_len if model.info else None,
    }


def _adapter_listing(model: ServedModel, name: str, view: AdapterView) -> JsonObject:
    return _model_listing(model) | {"id": f"{model.name}:{name}", "parent": model.name, "version": view.version}


def _adapter_listings(model: ServedModel, caller: Caller) -> list[JsonObject]:
    views = model.adapters.views
    names = model.adapters.usable_names(partial(caller.may_use, model.name))
    return [_adapter_listing(model, name, views[name]) for name in names]
