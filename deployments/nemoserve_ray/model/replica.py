"""The Replica: one vLLM engine with its tensor- and pipeline-parallel workers, in a placement group of its own."""

import asyncio
import logging

import ray
from ray import serve

from nemoserve.config import Device, ModelArgs
from nemoserve.engine.interface import EngineStarter
from nemoserve.engine.options import EngineSpec
from nemoserve.errors import EngineStartError, ReplicaLostError
from nemoserve.json_types import JsonObject
from nemoserve.protocol.calls import EngineStats
from nemoserve_ray import ray_internals
from nemoserve_ray.model import group_nodes
from nemoserve_ray.model.deployment_info import error_note, fault_key, start_key
from nemoserve_ray.model.engine_actor import EngineActor

_RAY_TIMEOUT_S = 2

logger = logging.getLogger("ray.serve")


class Replica(EngineActor):
    """The Serve deployment. The ingress sends requests to `answer`, which it inherits."""

    async def __init__(  # type: ignore[misc]  # Serve awaits it.
        self, args: ModelArgs, device: Device, spec: EngineSpec, build: str, starter: EngineStarter
    ) -> None:
        ray_internals.keep_warnings_in_serve_log()
        context = serve.get_replica_context()
        super().__init__(args, device, log_name=context.replica_id.unique_id)
        self._build = build
        try:
            await self.start_engine(spec, context.app_name, starter)
        except EngineStartError as error:
            ray_internals.write_note(start_key(build), error_note(str(error)))
            raise
        ray_internals.write_note(start_key(build), None)
        self._own_node = ray.get_runtime_context().get_node_id()
        self._other_nodes = group_nodes.node_ids() - {self._own_node}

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
        """Serve awaits this when it stops the replica."""
        await self.stop_engine()

    def _report_outage(self, message: str) -> None:
        ray_internals.write_note(start_key(self._build), error_note(message))

    def _report_fault(self, fault: str) -> None:
        message = f"A replica was replaced because {fault}."
        logger.error(message)
        ray_internals.write_note(fault_key(self._build), error_note(message))
