"""The Replica: one engine, in the placement group that Serve made for it."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import ray
from ray import serve

from nemoserve.config import Device, ModelArgs
from nemoserve.engine.options import EngineSpec
from nemoserve.errors import EngineStartError, ReplicaLostError
from nemoserve.protocol.calls import Call, EngineStats, Frame
from nemoserve_ray import ray_internals
from nemoserve_ray.model import actor_process
from nemoserve_ray.model.deployment_info import fault_key, start_key
from nemoserve_ray.model.supervised_engine import HostedEngine, StartBackend

_ASKING_RAY_S = 2

logger = logging.getLogger("ray.serve")


class Replica:
    async def __init__(  # type: ignore[misc]  # Serve awaits it.
        self, args: ModelArgs, device: Device, spec: EngineSpec, build: str, start_backend: StartBackend
    ) -> None:
        def report(fault: str) -> None:
            logger.error(message := f"A replica was replaced because {fault}.")
            ray_internals.write_note(fault_key(build), {"error": message, "time": time.time()})

        ray_internals.keep_warnings_in_serve_log()
        context = serve.get_replica_context()
        self._engine = HostedEngine(args, device, context.replica_id.unique_id, report)
        try:
            await self._engine.start(spec, context.app_name, start_backend)
        except EngineStartError as error:
            ray_internals.write_note(start_key(build), {"error": str(error), "time": time.time()})
            raise
        ray_internals.write_note(start_key(build), None)
        self._own_node = ray.get_runtime_context().get_node_id()
        self._other_nodes = actor_process.nodes_of_the_group() - {self._own_node}

    async def check_health(self) -> None:
        """Serve moves a replica only when its own node drains. Told that it is unhealthy, it does so for any other.

        Either way its requests may finish, and a new replica starts on nodes that stay.
        """
        if not self._other_nodes:
            return
        try:
            draining = await asyncio.wait_for(asyncio.to_thread(ray_internals.draining_nodes), _ASKING_RAY_S)
        except (TimeoutError, ray.exceptions.RayError):
            return  # The head may be away, which the engine outlives.
        if self._other_nodes & draining and self._own_node not in draining:
            raise ReplicaLostError("a node that holds some of its workers is draining")

    async def reconfigure(self, card: dict[str, Any]) -> None:
        """Serve wants this of a deployment that has a `user_config`. The card is there for the ingress to read."""

    async def answer(self, call: Call) -> AsyncGenerator[Frame, None]:
        async with aclosing(self._engine.answer(call)) as frames:
            async for frame in frames:
                yield frame

    async def stats(self) -> EngineStats:
        return self._engine.backend.stats

    async def loaded_adapters(self) -> int:
        return await self._engine.backend.loaded_adapters()

    async def __del__(self) -> None:
        if hasattr(self, "_engine"):
            await self._engine.close()
