"""Calls from the ingress to one model's deployments, with Ray's errors turned into ours."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import AbstractContextManager
from typing import Any

import grpc
from ray.exceptions import RayActorError, RayTaskError, TaskCancelledError
from ray.serve.exceptions import DeploymentUnavailableError

from nemoserve.errors import NemoserveError, RefusedError, ReplicaLostError
from nemoserve.protocol.calls import Call, Frame
from nemoserve_ray import ray_internals
from nemoserve_ray.ingress.responses import ApiError
from nemoserve_ray.model.deployment_info import CONVERTER, REPLICA

_PROCESS_LOST = (RayActorError, TaskCancelledError, grpc.RpcError)


class ModelLink:
    def __init__(self, application: str) -> None:
        self._application = application
        self._handles: dict[str, Any] = {}

    def _handle(self, deployment: str, **options: Any) -> Any:
        if deployment not in self._handles:
            self._handles[deployment] = ray_internals.new_handle(self._application, deployment).options(**options)
        return self._handles[deployment]

    @property
    def _replicas(self) -> Any:
        return self._handle(REPLICA, method_name="answer", stream=True)

    def connect(self) -> None:
        ray_internals.connect(self._replicas)

    def knows_a_replica(self) -> bool:
        return ray_internals.knows_a_replica(self._replicas)

    def counted_as_queued(self) -> AbstractContextManager[None]:
        return ray_internals.counted_as_queued(self._replicas)

    async def call_replica(self, call: Call) -> AsyncGenerator[Frame, None]:
        handle = self._replicas
        if call.affinity:
            handle = handle.options(multiplexed_model_id=call.affinity)
        response = ray_internals.call_apart(handle, call)
        finished = False
        try:
            async for frame in response:
                finished = frame.last
                yield frame
        except (RayTaskError, NemoserveError) as error:
            raise _ours(error) from None
        except _PROCESS_LOST:
            raise ReplicaLostError("its process ended") from None
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise ReplicaLostError("its node was lost") from None  # The call was cancelled, and not this request.
        except RuntimeError as error:
            if not ray_internals.died_before_accepting(error):
                raise
            raise ReplicaLostError("its process ended") from None
        except DeploymentUnavailableError:
            raise self._unavailable("its replicas failed to start") from None
        finally:
            if not finished:
                response.cancel()  # The replica then aborts the request in its engine.

    async def call_converter(self, method: str, *arguments: Any) -> Any:
        try:
            return await ray_internals.call_apart(self._handle(CONVERTER).options(method_name=method), *arguments)
        except (RayTaskError, NemoserveError) as error:
            raise _ours(error) from None
        except (*_PROCESS_LOST, DeploymentUnavailableError):
            raise self._unavailable("its Converter is away") from None

    async def close(self) -> None:
        for handle in self._handles.values():
            await handle.shutdown_async()

    def _unavailable(self, why: str) -> ApiError:
        message = f"The model {self._application!r} cannot answer: {why}. See /status."
        return ApiError(503, "model_unavailable", message, retry_after_s=30)


def _ours(error: Exception) -> Exception:
    cause = getattr(error, "cause", error)
    if isinstance(cause, RefusedError):
        return ApiError(cause.status, cause.code, cause.message)
    if isinstance(cause, ReplicaLostError):
        return ReplicaLostError(str(cause))
    return (
        ApiError(503, "model_unavailable", str(cause), retry_after_s=30) if isinstance(cause, NemoserveError) else error
    )
