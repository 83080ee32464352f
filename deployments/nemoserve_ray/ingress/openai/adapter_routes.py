"""`PUT` and `DELETE /v1/models/{model}/adapters/{name}`."""

import asyncio
import uuid
from contextlib import suppress

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from nemoserve.config import ADAPTER_NAME, ADAPTER_NAME_RULE
from nemoserve_ray.ingress.limits import declared_length
from nemoserve_ray.ingress.models.served_model import ServedModel
from nemoserve_ray.ingress.responses import ApiError

_PIECE_BYTES = 2**20


async def change_adapter(request: Request, model: ServedModel, name: str) -> Response:
    if not ADAPTER_NAME.fullmatch(name):
        raise ApiError(400, "invalid_name", f"That is not a name for an adapter: {ADAPTER_NAME_RULE}.")
    async with model.waiting_for_replica():
        assert model.seen.card is not None
        limit = model.seen.card.max_upload_bytes
    if limit is None:
        raise ApiError(
            409, "no_adapter_dir", f"The model {model.name!r} has no `adapter_dir`. Set one in the serve config."
        )
    described = {"id": f"{model.name}:{name}", "object": "model", "parent": model.name}
    if request.method == "DELETE":
        await model.adapters.call_converter("delete_adapter", name)
        return JSONResponse(described | {"deleted": True})
    version, new = await _upload(request, model, name, limit)
    return JSONResponse(described | {"version": version}, 201 if new else 200)


async def _upload(request: Request, model: ServedModel, name: str, limit: int) -> tuple[str, bool]:
    too_large = ApiError(
        413, "too_large", f"An adapter may have {limit:,} bytes at most. Raise `max_adapter_bytes` for more."
    )
    if declared_length(request) > limit:
        raise too_large
    call, upload = model.adapters.call_converter, uuid.uuid4().hex
    try:
        piece, offset = bytearray(), 0
        async for data in request.stream():
            piece += data
            if offset + len(piece) > limit:
                raise too_large
            if len(piece) >= _PIECE_BYTES:
                await call("write_upload", upload, offset, bytes(piece))
                piece, offset = bytearray(), offset + len(piece)
        await call("write_upload", upload, offset, bytes(piece))
        committed: tuple[str, bool] = await call("commit_upload", upload, name)
        return committed
    except BaseException:
        with suppress(ApiError):
            await asyncio.shield(call("discard_upload", upload))
        raise
