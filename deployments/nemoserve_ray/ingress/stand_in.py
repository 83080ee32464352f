"""What stands in for an ingress that cannot start. It uses no private interface, so that any Ray can run it.

With no replica behind the route, Serve would hold each request, or answer 404. This answers 503 with the cause, and
knows of no model. Its application never counts as running, so KubeRay leaves the traffic with the cluster that works.
"""

from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

import grpc
import ray
from ray import serve
from ray.serve.exceptions import RayServeException
from starlette.requests import Request
from starlette.responses import Response
from tritonclient.grpc import service_pb2

from nemoserve_ray import ray_internals
from nemoserve_ray.ingress.responses import ApiError
from nemoserve_ray.model.deployment_info import INGRESS
from nemoserve_ray.triton_servicer import SERVICE

if TYPE_CHECKING:
    from google.protobuf.message import Message
    from ray.serve.grpc_util import RayServegRPCContext


def refuse_to_start(cause: str) -> serve.Application:
    """The application to deploy in place of an ingress that failed for this cause."""
    print(f"nemoserve: the ingress failed: {cause}")
    if not ray.is_initialized() or ray_internals.has_replicas_named(INGRESS):
        raise RayServeException(cause) from None  # A builder that fails leaves an older ingress serving.
    no_cpu = {"num_cpus": 0}
    failure = serve.deployment(Failure, ray_actor_options=no_cpu, max_constructor_retry_count=1).bind(cause)
    return serve.deployment(Refusal, ray_actor_options=no_cpu, max_ongoing_requests=1000).bind(cause, failure)


class Failure:
    """A deployment that never starts. That fails the application, with the cause as its status message."""

    def __init__(self, cause: str) -> None:
        raise RayServeException(cause)


class Refusal:
    """A deployment that answers every HTTP request and every gRPC call with the cause."""

    def __init__(self, cause: str, failure: object) -> None:
        """`failure` is an argument only because that is how a deployment joins an application."""
        self._message = f"The ingress did not start: {cause}"

    async def __call__(self, request: Request) -> Response:
        return ApiError(503, "ingress_failed", self._message).response()

    async def refuse_call(self, request: "Message", grpc_context: "RayServegRPCContext") -> "Message":
        grpc_context.set_code(grpc.StatusCode.UNAVAILABLE)
        grpc_context.set_details(self._message)
        return request  # Serve needs some message, which gRPC does not send with an error.

    async def refuse_stream(
        self, requests: AsyncIterator["Message"], grpc_context: "RayServegRPCContext"
    ) -> AsyncIterator["Message"]:
        yield service_pb2.ModelStreamInferResponse(error_message=self._message)


# Serve calls the method that has the same name as the RPC.
for _rpc in SERVICE.methods:
    setattr(Refusal, _rpc.name, Refusal.refuse_stream if _rpc.server_streaming else Refusal.refuse_call)
