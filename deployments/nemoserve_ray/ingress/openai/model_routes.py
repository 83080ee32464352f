"""The routes under `/v1/models`. Each adapter is listed as a model of its own, named `model:adapter`."""

from collections.abc import Mapping

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from nemoserve.adapters.views import AdapterView
from nemoserve.json_types import JsonObject
from nemoserve_ray.ingress.models.served_model import ServedModel, find_model
from nemoserve_ray.ingress.openai.adapter_routes import adapter_routes
from nemoserve_ray.ingress.openapi import DescribedRoute


def model_routes(models: Mapping[str, ServedModel]) -> list[DescribedRoute]:
    async def list_models(request: Request) -> Response:
        listings = []
        for name in sorted(models):
            listings.append(_model_listing(models[name]))
            listings.extend(_adapter_listings(models[name]))
        return JSONResponse({"object": "list", "data": listings})

    async def show_model(request: Request) -> Response:
        model, adapter_name = find_model(models, request.path_params["model"])
        if adapter_name is None:
            return JSONResponse(_model_listing(model))
        view = model.adapters.ready_view(adapter_name)
        return JSONResponse(_adapter_listing(model, adapter_name, view))

    return [
        DescribedRoute("GET", "/v1/models", list_models, "The models and their adapters"),
        *adapter_routes(models),
        DescribedRoute("GET", "/v1/models/{model:path}", show_model, "One model or adapter"),
    ]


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


def _adapter_listings(model: ServedModel) -> list[JsonObject]:
    views = model.adapters.views
    return [_adapter_listing(model, name, views[name]) for name in model.adapters.usable_names()]
