"""Calls from the ingress to one model's deployments, with their errors turned into those that a client gets."""

from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import grpc
from ray.exceptions import RayActorError, RayTaskError, TaskCancelledError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from nemoserve.errors import NemoserveError, RefusedError, ReplicaLostError, TurnedAwayError
from nemoserve.json_types import JsonObject
from nemoserve.protocol.calls import Call, Frame
from nemoserve_ray import ray_internals
from nemoserve_ray.channel.messages import ChannelAddress
from nemoserve_ray.ingress.responses import ApiError, model_unavailable_error
from nemoserve_ray.ingress.routing.prefill_broker import PrefillBroker
from nemoserve_ray.ingress.routing.replica_pool import ReplicaPool
from nemoserve_ray.model.deployment_info import CONVERTER, PREFILLER, REPLICA

_PROCESS_LOST = (RayActorError, TaskCancelledError, grpc.RpcError)


class ModelLink:
    """Requests go over the channels of `pool`. Serve's handles carry the rest, and each is made when first needed."""

    def __init__(self, application: str, count_prefill: Callable[[str, int], None]) -> None:
        self.prefills = PrefillBroker(count_prefill)
        self.pool = ReplicaPool(on_no_replica=self._tell_autoscaler)
        self.pool.on_question = self.prefills.take_question
        self._application = application
        self._handles: dict[str, DeploymentHandle] = {}
        self._held_back = 0
        self._load_of_others: int | None = None  # None unless this is the ingress that tells the autoscaler.
        self._serve_gave_up = False

    @property
    def load(self) -> int:
        """How many of this ingress's requests have a replica, or want one."""
        return self.pool.load + self._held_back

    def update_replicas(self, metadata: Mapping[str, JsonObject], can_start: bool) -> None:
        """Take in Serve's list of the running replicas, each with what it has published."""
        self._serve_gave_up = not can_start
        self.pool.update(_addresses(metadata))

    def update_prefillers(self, metadata: Mapping[str, JsonObject], can_start: bool) -> None:
        self.prefills.pool.update(_addresses(metadata))

    def tick(self) -> None:
        self.pool.tick()
        self.prefills.pool.tick()

    def hang_up(self) -> None:
        """Each channel is closed once its calls have ended."""
        self.pool.update({})
        self.prefills.pool.update({})

    @contextmanager
    def counted_as_queued(self) -> Iterator[None]:
        """During this block, one more request counts as wanting a replica."""
        self._held_back += 1
        try:
            yield
        finally:
            self._held_back -= 1

    def report_load(self, load_of_others: int | None) -> None:
        """One ingress tells Serve's autoscaler the load of them all. The others pass None."""
        self._load_of_others = load_of_others
        self._tell_autoscaler()

    def report_waiting_tokens(self, tokens_of_others: int | None) -> None:
        """The same for the prefillers, whose load is in tokens."""
        tokens = None if tokens_of_others is None else self.prefills.waiting_tokens + tokens_of_others
        self._report(PREFILLER, tokens, self.prefills.pool)

    async def forget_prefillers(self) -> None:
        """For a model whose config no longer has any."""
        self.prefills.pool.update({})
        if handle := self._handles.pop(PREFILLER, None):
            await handle.shutdown_async()

    async def call_replica(self, call: Call) -> AsyncGenerator[Frame, None]:
        """Send a call to one replica, and give its answer. Raises `ReplicaLostError` if another might finish it."""
        if self._serve_gave_up and not self.pool.has_a_replica:
            raise self._unavailable_error("its replicas failed to start")
        answer = await self.pool.send(call)
        try:
            while True:
                frame = await answer.next_frame()
                yield frame
                if frame.last:
                    return
        except (ReplicaLostError, TurnedAwayError):
            raise
        except NemoserveError as error:
            raise _for_the_client(error) from None
        finally:
            answer.close()

    async def call_converter(self, method: str, *arguments: object) -> Any:
        """Call one of the Converter's methods by its name."""
        try:
            handle = self._handle(CONVERTER).options(method_name=method)
            return await ray_internals.call_with_own_request_id(handle, *arguments)
        except (RayTaskError, NemoserveError) as error:
            cause = getattr(error, "cause", error)  # Ray may have wrapped it.
            raise (_for_the_client(cause) if isinstance(cause, NemoserveError) else error) from None
        except (*_PROCESS_LOST, DeploymentUnavailableError):
            raise self._unavailable_error("its Converter is away") from None

    async def close(self) -> None:
        self.hang_up()
        self._load_of_others = None
        for handle in list(self._handles.values()):
            await handle.shutdown_async()

    def _tell_autoscaler(self) -> None:
        load = None if self._load_of_others is None else self.load + self._load_of_others
        self._report(REPLICA, load, self.pool)

    def _report(self, deployment: str, load: int | None, pool: ReplicaPool) -> None:
        if load is not None or deployment in self._handles:
            ray_internals.report_load(self._handle(deployment), load or 0, at_once=not pool.has_a_replica)

    def _handle(self, deployment: str) -> DeploymentHandle:
        if deployment not in self._handles:
            self._handles[deployment] = ray_internals.new_handle(self._application, deployment)
        return self._handles[deployment]

    def _unavailable_error(self, reason: str) -> ApiError:
        return model_unavailable_error(f"The model {self._application!r} cannot answer: {reason}. See /status.")


def _addresses(metadata: Mapping[str, JsonObject]) -> dict[str, ChannelAddress]:
    """A replica of an earlier release has none. It may outlive the head in an upgrade."""
    return {name: ChannelAddress(**fields) for name, fields in metadata.items() if fields}


def _for_the_client(error: NemoserveError) -> ApiError:
    if isinstance(error, RefusedError):
        return ApiError(error.status, error.code, error.message)
    return model_unavailable_error(str(error))
