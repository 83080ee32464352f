"""Calls from the ingress to one model's deployments, with Ray's errors turned into ours."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import AbstractContextManager
from typing import Any

import grpc
from ray.exceptions import RayActorError, RayTaskError, TaskCancelledError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from nemoserve.errors import NemoserveError, RefusedError, ReplicaLostError, TurnedAwayError
from nemoserve.protocol.calls import Call, Frame
from nemoserve_ray import ray_internals
from nemoserve_ray.ingress.responses import ApiError, model_unavailable_error
from nemoserve_ray.ingress.routing.affinity import with_replicas_to_avoid
from nemoserve_ray.model.deployment_info import CONVERTER, REPLICA

_PROCESS_LOST = (RayActorError, TaskCancelledError, grpc.RpcError)


class ModelLink:
    """Holds the Serve handles to one model's replicas and to its Converter. Each is made when it is first needed."""

    def __init__(self, application: str) -> None:
        self._application = application
        self._handles: dict[str, DeploymentHandle] = {}

    def connect(self) -> None:
        """Learn of the model's replicas now, while Serve's controller is known to answer."""
        ray_internals.learn_replicas_now(self._replica_handle)

    def knows_a_replica(self) -> bool:
        """Whether the router still has a replica that it has not found dead."""
        return ray_internals.knows_a_replica(self._replica_handle)

    def counted_as_queued(self) -> AbstractContextManager[None]:
        """During this block, Serve's autoscaler counts one more request as waiting for the model."""
        return ray_internals.counted_as_queued(self._replica_handle)

    async def call_replica(self, call: Call) -> AsyncGenerator[Frame, None]:
        """Send a call to one replica, and give its answer. Raises `ReplicaLostError` if another might finish it."""
        handle = self._replica_handle
        if key := with_replicas_to_avoid(call.affinity, call.avoid):
            handle = handle.options(multiplexed_model_id=key)
        response = ray_internals.call_with_own_request_id(handle, call)
        finished = False
        try:
            async for frame in response:
                finished = frame.last
                yield frame
        except (RayTaskError, NemoserveError) as error:
            raise _translate_remote_error(error) from None
        except _PROCESS_LOST:
            raise ReplicaLostError("its process ended") from None
        except asyncio.CancelledError:
            if _current_task_is_cancelled():
                raise
            raise ReplicaLostError("its node was lost") from None  # The call was cancelled, and not this request.
        except RuntimeError as error:
            if not ray_internals.died_before_accepting(error):
                raise
            raise ReplicaLostError("its process ended") from None
        except DeploymentUnavailableError:
            raise self._unavailable_error("its replicas failed to start") from None
        finally:
            if not finished:
                response.cancel()  # The replica then aborts the request in its engine.

    async def call_converter(self, method: str, *arguments: object) -> Any:
        """Call one of the Converter's methods by its name."""
        try:
            handle = self._handle(CONVERTER).options(method_name=method)
            return await ray_internals.call_with_own_request_id(handle, *arguments)
        except (RayTaskError, NemoserveError) as error:
            raise _translate_remote_error(error) from None
        except (*_PROCESS_LOST, DeploymentUnavailableError):
            raise self._unavailable_error("its Converter is away") from None

    async def close(self) -> None:
        for handle in self._handles.values():
            await handle.shutdown_async()

    @property
    def _replica_handle(self) -> DeploymentHandle:
        return self._handle(REPLICA, method_name="answer", stream=True)

    def _handle(self, deployment: str, **options: object) -> DeploymentHandle:
        if deployment not in self._handles:
            self._handles[deployment] = ray_internals.new_handle(self._application, deployment).options(**options)
        return self._handles[deployment]

    def _unavailable_error(self, reason: str) -> ApiError:
        return model_unavailable_error(f"The model {self._application!r} cannot answer: {reason}. See /status.")


def _current_task_is_cancelled() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


def _translate_remote_error(error: Exception) -> Exception:
    """What to raise here for an error that a replica or the Converter raised. Ray may have wrapped that one."""
    cause = getattr(error, "cause", error)
    if isinstance(cause, RefusedError):
        return ApiError(cause.status, cause.code, cause.message)
    if isinstance(cause, TurnedAwayError):
        return TurnedAwayError(cause.replica, had_begun=cause.had_begun)
    if isinstance(cause, ReplicaLostError):
        return ReplicaLostError(str(cause))
    if isinstance(cause, NemoserveError):
        return model_unavailable_error(str(cause))
    return error
