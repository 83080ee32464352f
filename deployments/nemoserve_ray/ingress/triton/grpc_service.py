"""Triton's gRPC service. Serve calls the ingress's method of the same name as each RPC."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any

import grpc
from tritonclient.grpc import service_pb2

from nemoserve.config import Limits
from nemoserve.protocol.triton import grpc_codec, schema
from nemoserve.protocol.triton.tensors import InferRequest
from nemoserve_ray.ingress.access import Access
from nemoserve_ray.ingress.bodies import decoded
from nemoserve_ray.ingress.limits import require_size
from nemoserve_ray.ingress.models.served_model import ServedModel
from nemoserve_ray.ingress.responses import ApiError
from nemoserve_ray.ingress.triton.model import FAILURES, TritonModel, status_of
from nemoserve_ray.triton_servicer import SERVICE

_CODES = {
    401: "UNAUTHENTICATED",
    413: "RESOURCE_EXHAUSTED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    500: "INTERNAL",
    501: "UNIMPLEMENTED",
    503: "UNAVAILABLE",
}
_MODEL_FIELDS = {"ModelInfer": "model_name", "ModelReady": "name", "ModelMetadata": "name", "ModelConfig": "name"}

Rpc = Callable[..., Awaitable[Any]]


def _unary(name: str, fields: Rpc) -> Rpc:
    """The RPC whose reply has these fields. A failure becomes its status, with our own words as the details."""
    reply = getattr(service_pb2, SERVICE.methods_by_name[name].output_type.name)

    async def rpc(self: Any, request: Any, grpc_context: Any) -> Any:
        try:
            if name not in ("ServerLive", "ServerReady"):
                self._admit(request, grpc_context, getattr(request, _MODEL_FIELDS.get(name, ""), None))
            result = await fields(self, request, grpc_context)
            return reply(**result) if isinstance(result, dict) else result
        except FAILURES as error:
            grpc_context.set_code(grpc.StatusCode[_CODES.get(status_of(error), "INVALID_ARGUMENT")])
            grpc_context.set_details(str(error))
            return reply()

    return rpc


def _rpc(fields: Rpc) -> Rpc:
    return _unary(fields.__name__, fields)


class TritonService:
    models: Mapping[str, ServedModel]
    access: Access
    limits: Limits

    def _admit(self, request: Any, context: Any, model: str | None) -> None:
        self.access.require(dict(context.invocation_metadata()).get("authorization"), model)
        require_size(request.ByteSize(), self.limits)

    def _model(self, name: str, version: str, context: Any) -> TritonModel:
        return TritonModel(self.models, name, version, self.limits, context.request_id())

    @_rpc
    async def ServerLive(self, request: Any, context: Any) -> Any:
        return {"live": True}

    @_rpc
    async def ServerReady(self, request: Any, context: Any) -> Any:
        return {"ready": True}

    @_rpc
    async def ServerMetadata(self, request: Any, context: Any) -> Any:
        return schema.server_metadata()

    @_rpc
    async def ModelReady(self, request: Any, context: Any) -> Any:
        try:
            return {"ready": self._model(request.name, request.version, context).ready}
        except ApiError:
            return {"ready": False}

    @_rpc
    async def ModelMetadata(self, request: Any, context: Any) -> Any:
        model = self._model(request.name, request.version, context)
        return schema.model_metadata(model.name, model.settings.version)

    @_rpc
    async def ModelConfig(self, request: Any, context: Any) -> Any:
        model = self._model(request.name, request.version, context)
        return {"config": schema.model_config(model.name, decoupled=model.settings.decoupled)}

    @_rpc
    async def ModelInfer(self, request: Any, context: Any) -> Any:
        model = self._model(request.model_name, request.model_version, context)
        tensors = await model.infer_whole(await _read_infer(request))
        return grpc_codec.infer_reply(request.id, model.name, model.settings.version, tensors)

    async def ModelStreamInfer(self, requests: AsyncIterator[Any], grpc_context: Any) -> AsyncIterator[Any]:
        """The requests of one stream run side by side. A client that reads slowly gets fewer, longer replies."""
        replies: asyncio.Queue[Any] = asyncio.Queue(1)
        room = asyncio.Semaphore(schema.MAX_BATCH_SIZE)

        async def answer_all() -> None:
            async with asyncio.TaskGroup() as group:
                async for request in requests:
                    await room.acquire()  # Or refusals that nobody reads could pile up.
                    group.create_task(_stream(self, request, grpc_context, replies.put)).add_done_callback(
                        lambda _: room.release()
                    )

        answering = asyncio.create_task(answer_all())
        waiting = None
        try:
            while not (answering.done() and replies.empty()):
                waiting = asyncio.create_task(replies.get())
                await asyncio.wait([waiting, answering], return_when=asyncio.FIRST_COMPLETED)
                if not waiting.cancel():
                    yield waiting.result()
            answering.result()
        finally:
            for task in filter(None, (answering, waiting)):
                task.cancel()


async def _read_infer(message: Any) -> InferRequest:
    return await decoded(message, grpc_codec.read_infer, service_pb2.ModelInferRequest.ByteSize)


async def _stream(service: TritonService, message: Any, context: Any, send: Callable[[Any], Awaitable[None]]) -> None:
    try:
        service._admit(message, context, message.model_name)
        model = service._model(message.model_name, message.model_version, context)
        request = await _read_infer(message)
        identity = message.id, model.name, model.settings.version
        # A client that asks for an empty last reply throws away the tensors of the one that is marked as final.
        ends_apart = bool(request.parameters.get("triton_enable_empty_final_response"))
        async with aclosing(model.infer(request, streamed=model.settings.decoupled)) as replies:
            async for tensors, last in replies:
                reply = grpc_codec.infer_reply(*identity, tensors)
                await send(grpc_codec.stream_reply(reply, final=last and not ends_apart))
        if ends_apart:
            await send(grpc_codec.stream_reply(grpc_codec.infer_reply(*identity, []), final=True))
    except FAILURES as error:
        reply = grpc_codec.infer_reply(message.id, message.model_name, message.model_version, [])
        await send(grpc_codec.stream_reply(reply, final=True, error=str(error)))


async def _not_offered(self: Any, request: Any, context: Any) -> Any:
    raise ApiError(501, "not_offered", "nemoserve offers health, metadata, config and inference only. See /status.")


# For an RPC that has no method, Serve would answer with a list of the ingress's attributes.
for _name in SERVICE.methods_by_name.keys() - vars(TritonService).keys():
    setattr(TritonService, _name, _unary(_name, _not_offered))
