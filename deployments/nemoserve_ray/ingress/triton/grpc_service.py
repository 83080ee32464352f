"""Triton's gRPC service. For each RPC, Serve calls the ingress's method of the same name.

Serve passes the call's context only to a parameter that is named `grpc_context`.
"""

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from http import HTTPStatus

import grpc
from google.protobuf.message import Message
from ray.serve.grpc_util import RayServegRPCContext
from tritonclient.grpc import service_pb2

from nemoserve.config import Limits
from nemoserve.protocol.triton import grpc_codec, schema
from nemoserve.protocol.triton.tensors import InferRequest, TritonTensor
from nemoserve_ray.ingress.access import Access
from nemoserve_ray.ingress.bodies import decode_without_blocking
from nemoserve_ray.ingress.limits import require_size
from nemoserve_ray.ingress.models.names import ModelNames
from nemoserve_ray.ingress.responses import VERSION_HEADER, ApiError
from nemoserve_ray.ingress.teams.quotas import Quotas
from nemoserve_ray.ingress.teams.ticket import Ticket
from nemoserve_ray.ingress.triton.errors import REQUEST_ERRORS, http_status_of
from nemoserve_ray.ingress.triton.model import TritonModel
from nemoserve_ray.triton_servicer import SERVICE

_GRPC_CODE_OF_HTTP_STATUS = {
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    500: grpc.StatusCode.INTERNAL,
    501: grpc.StatusCode.UNIMPLEMENTED,
    503: grpc.StatusCode.UNAVAILABLE,
}
_PROBE_RPCS = ("ServerLive", "ServerReady")  # These never need a key.
# The field of each RPC's request that names the model.
_MODEL_FIELDS = {"ModelInfer": "model_name", "ModelReady": "name", "ModelMetadata": "name", "ModelConfig": "name"}

UnaryHandler = Callable[["TritonService", Message, Ticket], Awaitable[Message]]
UnaryMethod = Callable[["TritonService", Message, RayServegRPCContext], Awaitable[Message]]


def _unary_rpc(handler: UnaryHandler, name: str | None = None) -> UnaryMethod:
    """Make the method for an RPC that has one request and one reply. `name` is the RPC's, if not the handler's.

    The method checks the key and the size first. An error becomes the call's status, with our words as its details.
    """
    rpc_name = name or handler.__name__
    reply_class = getattr(service_pb2, SERVICE.methods_by_name[rpc_name].output_type.name)
    model_field = _MODEL_FIELDS.get(rpc_name)

    async def rpc(self: "TritonService", request: Message, grpc_context: RayServegRPCContext) -> Message:
        try:
            if rpc_name in _PROBE_RPCS:
                return await handler(self, request, Ticket("", rpc_name))
            model_name = getattr(request, model_field) if model_field else None
            with self._ticket(rpc_name, request, grpc_context, model_name) as ticket:
                reply = await handler(self, request, ticket)
            if ticket.version:
                grpc_context.set_trailing_metadata([(VERSION_HEADER, ticket.version)])
            return reply
        except REQUEST_ERRORS as error:
            code = _GRPC_CODE_OF_HTTP_STATUS.get(http_status_of(error), grpc.StatusCode.INVALID_ARGUMENT)
            grpc_context.set_code(code)
            grpc_context.set_details(str(error))
            return reply_class()

    return rpc


class TritonService:
    """The gRPC methods of the `Ingress`, which inherits them and sets these attributes."""

    names: ModelNames
    access: Access
    limits: Limits
    quotas: Quotas

    @_unary_rpc
    async def ServerLive(self, request: Message, ticket: Ticket) -> Message:
        return service_pb2.ServerLiveResponse(live=True)

    @_unary_rpc
    async def ServerReady(self, request: Message, ticket: Ticket) -> Message:
        return service_pb2.ServerReadyResponse(ready=True)

    @_unary_rpc
    async def ServerMetadata(self, request: Message, ticket: Ticket) -> Message:
        return service_pb2.ServerMetadataResponse(**schema.server_metadata())

    @_unary_rpc
    async def ModelReady(self, request: Message, ticket: Ticket) -> Message:
        try:
            ready = self._triton_model(request.name, request.version, ticket).ready
        except ApiError:  # There is no such model or version.
            ready = False
        return service_pb2.ModelReadyResponse(ready=ready)

    @_unary_rpc
    async def ModelMetadata(self, request: Message, ticket: Ticket) -> Message:
        model = self._triton_model(request.name, request.version, ticket)
        return service_pb2.ModelMetadataResponse(**schema.model_metadata(model.name, model.settings.version))

    @_unary_rpc
    async def ModelConfig(self, request: Message, ticket: Ticket) -> Message:
        model = self._triton_model(request.name, request.version, ticket)
        config = schema.model_config(model.name, decoupled=model.settings.decoupled)
        return service_pb2.ModelConfigResponse(config=config)

    @_unary_rpc
    async def ModelInfer(self, request: Message, ticket: Ticket) -> Message:
        model = self._triton_model(request.model_name, request.model_version, ticket)
        tensors = await model.infer_whole(await _read_infer_request(request))
        return _infer_reply(request, model, tensors)

    async def ModelStreamInfer(
        self, requests: AsyncIterator[Message], grpc_context: RayServegRPCContext
    ) -> AsyncIterator[Message]:
        """The requests of one stream run side by side. A client that reads slowly gets fewer, longer replies."""
        replies: asyncio.Queue[Message] = asyncio.Queue(maxsize=1)
        answering = asyncio.create_task(self._answer_stream(requests, grpc_context, replies))
        next_reply = None
        try:
            while not (answering.done() and replies.empty()):
                next_reply = asyncio.create_task(replies.get())
                await asyncio.wait([next_reply, answering], return_when=asyncio.FIRST_COMPLETED)
                if next_reply.done():
                    yield next_reply.result()
                else:
                    next_reply.cancel()
            answering.result()  # This raises its error, if it had one.
        finally:
            answering.cancel()
            if next_reply is not None:
                next_reply.cancel()

    async def _answer_stream(
        self, requests: AsyncIterator[Message], context: RayServegRPCContext, replies: asyncio.Queue[Message]
    ) -> None:
        """Answer each request of a stream in a task of its own, until the client has sent its last."""
        open_requests = asyncio.Semaphore(schema.MAX_BATCH_SIZE)  # Or refusals that nobody reads could pile up.
        async with asyncio.TaskGroup() as tasks:
            async for request in requests:
                await open_requests.acquire()
                task = tasks.create_task(self._answer_streamed_request(request, context, replies))
                task.add_done_callback(lambda _: open_requests.release())

    async def _answer_streamed_request(
        self, request: Message, context: RayServegRPCContext, replies: asyncio.Queue[Message]
    ) -> None:
        """An error becomes the request's last reply, so that the stream's other requests go on."""
        try:
            with self._ticket("ModelStreamInfer", request, context, request.model_name) as ticket:
                await self._stream_replies(request, ticket, replies)
        except REQUEST_ERRORS as error:
            reply = grpc_codec.infer_reply(request.id, request.model_name, request.model_version, [])
            await replies.put(grpc_codec.stream_reply(reply, final=True, error=str(error)))

    async def _stream_replies(self, request: Message, ticket: Ticket, replies: asyncio.Queue[Message]) -> None:
        model = self._triton_model(request.model_name, request.model_version, ticket)
        infer_request = await _read_infer_request(request)
        # A client that asks for an empty last reply throws away the tensors of the one that is marked as final.
        wants_empty_last_reply = bool(infer_request.parameters.get("triton_enable_empty_final_response"))
        async with aclosing(model.infer(infer_request, streamed=model.settings.decoupled)) as outputs:
            async for tensors, is_last in outputs:
                reply = _infer_reply(request, model, tensors)
                await replies.put(grpc_codec.stream_reply(reply, final=is_last and not wants_empty_last_reply))
        if wants_empty_last_reply:
            await replies.put(grpc_codec.stream_reply(_infer_reply(request, model, []), final=True))

    @contextmanager
    def _ticket(
        self, rpc_name: str, request: Message, context: RayServegRPCContext, model_name: str | None
    ) -> Iterator[Ticket]:
        """Check a request's key and its size, and account for it once the block ends."""
        ticket = Ticket(context.request_id() or uuid.uuid4().hex, rpc_name)
        try:
            ticket.caller = self.access.require_caller(dict(context.invocation_metadata()), model_name)
            ticket.quota = self.quotas.of(ticket.caller.rights)
            require_size(request.ByteSize(), self.limits)
            yield ticket
            ticket.status = HTTPStatus.OK
        except Exception as error:
            ticket.status = http_status_of(error)
            raise
        finally:
            ticket.close()

    def _triton_model(self, name: str, version: str, ticket: Ticket) -> TritonModel:
        return TritonModel(self.names, name, version, self.limits, ticket)


def _infer_reply(request: Message, model: TritonModel, tensors: list[TritonTensor]) -> Message:
    """The version of the weights is a parameter, since the replies of one stream may come from several."""
    reply = grpc_codec.infer_reply(request.id, model.name, model.settings.version, tensors)
    for name, value in model.version_header.items():
        reply.parameters[name].string_param = value
    return reply


async def _read_infer_request(request: Message) -> InferRequest:
    return await decode_without_blocking(grpc_codec.read_infer, request, request.ByteSize())


async def _not_offered(service: TritonService, request: Message, ticket: Ticket) -> Message:
    raise ApiError(501, "not_offered", "nemoserve offers health, metadata, config and inference only. See /status.")


# For an RPC that has no method, Serve would answer with a list of the ingress's attributes.
for _rpc_name in SERVICE.methods_by_name.keys() - vars(TritonService).keys():
    setattr(TritonService, _rpc_name, _unary_rpc(_not_offered, _rpc_name))
