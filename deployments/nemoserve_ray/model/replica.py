"""The Replica: one vLLM engine with its tensor- and pipeline-parallel workers, in a placement group of its own."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack

import ray
from ray import serve

from nemoserve.background import keep_running
from nemoserve.config import Device, ModelArgs
from nemoserve.conversion.version_records import VersionRecord
from nemoserve.engine.interface import EngineStarter
from nemoserve.engine.options import EngineSpec
from nemoserve.engine.prefill_options import listening_at
from nemoserve.engine.requests.gate import VersionGate
from nemoserve.errors import EngineStartError, ReplicaLostError
from nemoserve.following.identity import lineage_of
from nemoserve.json_types import JsonObject
from nemoserve.protocol.calls import Call, EngineStats, Frame
from nemoserve_ray import ray_internals
from nemoserve_ray.channel.replica_end import ChannelServer
from nemoserve_ray.model import group_nodes
from nemoserve_ray.model.deployment_info import DeploymentInfo, error_note, fault_key, prefillers_build, start_key
from nemoserve_ray.model.engine_actor import EngineActor
from nemoserve_ray.model.version_notes import Location
from nemoserve_ray.model.weight_swapper import WeightSwapper, first_bulletin

_RAY_TIMEOUT_S = 2

logger = logging.getLogger("ray.serve")


class Replica(EngineActor):
    """The class of the Replica and Prefiller deployments. Requests come over its channels, and not through Serve."""

    _channels: ChannelServer | None = None  # None until the engine has started.

    async def __init__(  # type: ignore[misc]  # Serve awaits it.
        self,
        args: ModelArgs,
        device: Device,
        spec: EngineSpec,
        info: DeploymentInfo,
        record: VersionRecord,
        starter: EngineStarter,
    ) -> None:
        ray_internals.keep_warnings_in_serve_log()
        context = serve.get_replica_context()
        name, own_id = context.app_name, context.replica_id.unique_id
        super().__init__(args, device, log_name=own_id)
        is_prefiller = spec.split is not None and spec.split.is_prefiller
        self._build = prefillers_build(info.build) if is_prefiller else info.build  # In the keys of its notes.
        host = ray.util.get_node_ip_address()
        if spec.split:
            spec = listening_at(spec, host)
        self._spec = spec
        try:
            if args.follow:
                bulletin = await first_bulletin(name, lineage_of(name, args, record.layout), info.build)
                self._gate = VersionGate(own_id, bulletin.record.start_version.id)
                await self.start_engine(spec.with_weights(*bulletin.locations[self._gate.version]), name, starter)
                swapper = WeightSwapper(self, self._gate, name, bulletin, args.follow.swap_timeout_s)
                await swapper.catch_up()
                swapping = keep_running(swapper.follow_orders, "swaps the weights", logger)
                self._background_tasks = [*self._background_tasks, swapping]
            else:
                self._gate = VersionGate(own_id, record.serving)
                await self.start_engine(spec, name, starter)
        except EngineStartError as error:
            ray_internals.write_note(start_key(self._build), error_note(str(error)))
            raise
        ray_internals.write_note(start_key(self._build), None)
        self._own_node = ray.get_runtime_context().get_node_id()
        self._other_nodes = group_nodes.node_ids() - {self._own_node}
        # Requests beyond a batch wait in the ingress, where a new replica can still take them.
        channels = ChannelServer(self.answer, capacity=info.capacity + info.kept_for_base)
        await channels.start(host)
        self._channels = channels

    async def record_replica_metadata(self) -> JsonObject:
        """Serve asks for this once, and passes it on to the ingresses."""
        assert self._channels is not None
        return self._channels.address._asdict()

    def answer(self, call: Call) -> AsyncGenerator[Frame, None]:
        return self._gate.answer(call, super().answer)

    async def fetch_model(self, location: Location) -> AsyncExitStack:
        return await self._hold_model(self._spec.with_weights(*location))

    async def swap_weights(self, location: Location) -> None:
        await self._handler.swap_weights(self._spec.with_weights(*location))

    async def answers_finitely(self) -> bool:
        return await self.engine.answers_finitely()

    async def check_health(self) -> None:
        """Report the replica as unhealthy when a node that holds some of its workers is draining.

        By itself, Serve moves a replica only when the replica's own node drains. Either way its requests may finish,
        and a new replica starts on nodes that stay.
        """
        if not self._other_nodes:
            return
        try:
            draining = await asyncio.wait_for(asyncio.to_thread(ray_internals.draining_nodes), _RAY_TIMEOUT_S)
        except (TimeoutError, ray.exceptions.RayError):
            return  # The head may be away, which the engine outlives.
        if self._other_nodes & draining and self._own_node not in draining:
            raise ReplicaLostError("a node that holds some of its workers is draining")

    async def reconfigure(self, deployment_info: JsonObject) -> None:
        """Serve requires this of a deployment that has a `user_config`. Ours is there only for the ingress to read."""

    async def stats(self) -> EngineStats:
        return self.engine.stats

    async def loaded_adapters(self) -> int:
        return await self.engine.loaded_adapters()

    async def __del__(self) -> None:
        """Serve awaits this when it stops the replica, for `drain_timeout_s` at most."""
        if self._channels:
            await self._channels.drain()
        await self.stop_engine()

    def _report_outage(self, message: str) -> None:
        ray_internals.write_note(start_key(self._build), error_note(message))

    def _report_fault(self, fault: str) -> None:
        message = f"A replica was replaced because {fault}."
        logger.error(message)
        ray_internals.write_note(fault_key(self._build), error_note(message))
