"""List, pin and roll back a model's versions. The model's Converter owns them, so the ingress passes the request on."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from nemoserve.config import Limits
from nemoserve.json_types import JsonObject
from nemoserve_ray.ingress.bodies import parse_json
from nemoserve_ray.ingress.limits import read_body
from nemoserve_ray.ingress.models.names import ModelNames
from nemoserve_ray.ingress.models.versions import ModelVersions
from nemoserve_ray.ingress.openapi import STRING, DescribedRoute, RequestBody, object_with
from nemoserve_ray.ingress.responses import ApiError
from nemoserve_ray.ingress.teams.ticket import caller_of

_PATH = "/v1/models/{model:path}"
_PIN_BODY = RequestBody(object_with({"version": STRING}, required=["version"]))
_PIN_LIMITS = Limits(max_body_bytes=4096)


def version_routes(names: ModelNames) -> list[DescribedRoute]:
    def versions_of(request: Request) -> ModelVersions:
        caller = caller_of(request)
        model = names.seen_by(caller).find_base(request.path_params["model"])
        if request.method not in ("GET", "HEAD") and not caller.may_use(model.name):
            raise ApiError(403, "not_allowed", f"The key {caller.name!r} manages only adapters of {model.name!r}.")
        return model.versions

    async def list_versions(request: Request) -> Response:
        return _response(await versions_of(request).listing())

    async def roll_back(request: Request) -> Response:
        return _response(await versions_of(request).command("roll_back"))

    async def pin(request: Request) -> Response:
        versions = versions_of(request)
        version = parse_json(await read_body(request, _PIN_LIMITS), _PIN_LIMITS).document.get("version")
        if not isinstance(version, str):
            raise ApiError(400, "invalid_version", 'Send {"version": ...} with one from the list.', param="version")
        return _response(await versions.command("pin", version))

    async def unpin(request: Request) -> Response:
        return _response(await versions_of(request).command("unpin"))

    return [
        DescribedRoute("GET", f"{_PATH}/versions", list_versions, "A model's versions, oldest first"),
        DescribedRoute("POST", f"{_PATH}/rollback", roll_back, "Serve the version before, and pin it"),
        DescribedRoute("PUT", f"{_PATH}/pin", pin, "Serve this version until the pin is removed", _PIN_BODY),
        DescribedRoute("DELETE", f"{_PATH}/pin", unpin, "Follow the run again"),
    ]


def _response(versions: list[JsonObject]) -> Response:
    return JSONResponse({"object": "list", "data": versions})
