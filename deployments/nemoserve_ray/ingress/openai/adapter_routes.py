"""Upload and remove LoRA adapters: `PUT` and `DELETE /v1/models/{model}/adapters/{name}`.

The model's Converter owns its adapters, so the ingress only checks the request and passes it on.
"""

import asyncio
import uuid
from contextlib import suppress

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from nemoserve.config import ADAPTER_NAME, ADAPTER_NAME_RULE
from nemoserve.json_types import JsonObject
from nemoserve_ray.ingress.limits import declared_length
from nemoserve_ray.ingress.models.names import ModelNames
from nemoserve_ray.ingress.models.served_model import ServedModel
from nemoserve_ray.ingress.openapi import STRING, DescribedRoute, RequestBody
from nemoserve_ray.ingress.responses import ApiError
from nemoserve_ray.ingress.teams.ticket import caller_of

_PATH = "/v1/models/{model:path}/adapters/{name:path}"
_UPLOAD_BODY = RequestBody(STRING | {"format": "binary"}, "application/octet-stream")
_CHUNK_BYTES = 2**20  # An upload goes to the Converter in chunks of about this size.


def adapter_routes(names: ModelNames) -> list[DescribedRoute]:
    async def put_adapter(request: Request) -> Response:
        model, name = _addressed_adapter(names, request)
        max_bytes = await _require_adapter_dir(model)
        version, is_new = await _upload(request, model, name, max_bytes)
        return JSONResponse(_description(model, name) | {"version": version}, 201 if is_new else 200)

    async def delete_adapter(request: Request) -> Response:
        model, name = _addressed_adapter(names, request)
        await _require_adapter_dir(model)
        await model.adapters.call_converter("delete_adapter", name)
        return JSONResponse(_description(model, name) | {"deleted": True})

    return [
        DescribedRoute("PUT", _PATH, put_adapter, "Add or replace an adapter", _UPLOAD_BODY),
        DescribedRoute("DELETE", _PATH, delete_adapter, "Remove an adapter"),
    ]


def _addressed_adapter(names: ModelNames, request: Request) -> tuple[ServedModel, str]:
    """The base model and the adapter's name that the request's path gives."""
    caller = caller_of(request)
    model = names.seen_by(caller).find_base(request.path_params["model"])
    name = request.path_params["name"]
    if not ADAPTER_NAME.fullmatch(name):
        raise ApiError(400, "invalid_name", f"That is not a name for an adapter: {ADAPTER_NAME_RULE}.")
    if not caller.may_use(model.name, name):  # Whether or not there is such an adapter.
        raise ApiError(
            404, "model_not_found", f"The key {caller.name!r} manages no adapter {name!r} of {model.name!r}."
        )
    return model, name


async def _require_adapter_dir(model: ServedModel) -> int:
    """Wait until the model is deployed, and raise if it takes no uploads. Returns the most bytes that one may have."""
    async with model.queue.waiting_for_replica():
        assert model.info is not None
        max_bytes = model.info.max_upload_bytes
    if max_bytes is None:
        message = f"The model {model.name!r} has no `adapter_dir`. Set one in the serve config."
        raise ApiError(409, "no_adapter_dir", message)
    return max_bytes


def _description(model: ServedModel, name: str) -> JsonObject:
    return {"id": f"{model.name}:{name}", "object": "model", "parent": model.name}


async def _upload(request: Request, model: ServedModel, name: str, max_bytes: int) -> tuple[str, bool]:
    """Stream the request's body to the Converter. Returns the adapter's version, and whether its name is new."""
    _require_upload_size(declared_length(request), max_bytes)
    call_converter = model.adapters.call_converter
    upload_id = uuid.uuid4().hex
    try:
        chunk = bytearray()
        offset = 0
        async for data in request.stream():
            chunk += data
            _require_upload_size(offset + len(chunk), max_bytes)
            if len(chunk) >= _CHUNK_BYTES:
                await call_converter("write_upload", upload_id, offset, bytes(chunk))
                offset += len(chunk)
                chunk = bytearray()
        await call_converter("write_upload", upload_id, offset, bytes(chunk))
        version, is_new = await call_converter("commit_upload", upload_id, name)
        return version, is_new
    except BaseException:  # Also when the client leaves, which cancels this task.
        with suppress(ApiError):
            await asyncio.shield(call_converter("discard_upload", upload_id))
        raise


def _require_upload_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        message = f"An adapter may have {max_bytes:,} bytes at most. Raise `max_adapter_bytes` for more."
        raise ApiError(413, "too_large", message)
