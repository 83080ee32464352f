"""The Replica: one engine, in the placement group that Serve made for it."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

from ray import serve

from nemoserve.config import Device, ModelArgs, cache_root
from nemoserve.conversion.cache import Cache
from nemoserve.engine.calls import Call, Frame
from nemoserve.engine.janitor import Janitor
from nemoserve.engine.options import EngineSpec
from nemoserve.engine.running import Backend, RunningModel
from nemoserve.engine.watchdog import Watchdog
from nemoserve.errors import EngineStartError, NemoserveError
from nemoserve_ray import engine_host, ray_internals
from nemoserve_ray.cards import fault_key, start_key

StartBackend = Callable[[EngineSpec, str], Awaitable[Backend]]

_SWEEP_INTERVAL_S = 30

logger = logging.getLogger("ray.serve")


class Replica:
    async def __init__(  # type: ignore[misc]  # Serve awaits it.
        self, args: ModelArgs, device: Device, spec: EngineSpec, build: str, start_backend: StartBackend
    ) -> None:
        context = serve.get_replica_context()
        self._build = build
        self._log = engine_host.log_to_file(context.replica_id.unique_id)
        engine_host.prepare_environment(threads=args.cpus_per_worker if device == "cpu" else None)
        self._janitor = Janitor()
        try:
            await engine_host.require_folder_on_every_node(spec.folder)
            # The Converter's lease is on the newest version, and during an update this may be an older one.
            self._lease = Cache(cache_root(args.cache_dir)).lease(spec.folder)
            self._backend = await start_backend(spec, context.app_name)
        except Exception as error:
            message = str(error)
            if not isinstance(error, NemoserveError):
                message = f"The engine did not start: {engine_host.root_cause(error, self._log)} (see {self._log})"
            ray_internals.write_note(start_key(build), {"error": message, "time": time.time()})
            raise EngineStartError(message) from error
        self._janitor.settle()
        ray_internals.write_note(start_key(build), None)
        self._model = RunningModel(self._backend, spec)
        vitals = partial(engine_host.vitals_of, self._backend.processes)
        self._sweeping = asyncio.create_task(self._keep_freeing_adapters())
        self._watching = asyncio.create_task(self._exit_on_fault(Watchdog(self._backend, vitals, args.hang_timeout_s)))

    async def reconfigure(self, card: dict[str, Any]) -> None:
        """Serve wants this of a deployment that has a `user_config`. The card is there for the ingress to read."""

    async def answer(self, call: Call) -> AsyncGenerator[Frame, None]:
        try:
            async with aclosing(self._model.answer(call)) as frames:
                async for frame in frames:
                    yield frame
        except NemoserveError:
            if self._backend.dead:  # Before the retry can be routed straight back here.
                self._exit("the engine core or a worker died")
            raise

    async def loaded_adapters(self) -> int:
        return await self._backend.loaded_adapters()

    async def _keep_freeing_adapters(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_INTERVAL_S)
            await self._model.free_idle_adapters()

    async def _exit_on_fault(self, watchdog: Watchdog) -> None:
        self._exit(await watchdog.wait_for_fault())

    def _exit(self, fault: str) -> None:
        """Serve would drain an unhealthy replica for minutes. Exiting frees its requests; the janitor cleans up."""
        try:
            message = f"A replica was replaced because {fault} (see {self._log})."
            logger.error(message)
            ray_internals.write_note(fault_key(self._build), {"error": message, "time": time.time()})
        finally:
            os._exit(1)

    async def __del__(self) -> None:
        if hasattr(self, "_watching"):
            self._watching.cancel()
            self._sweeping.cancel()
            await self._backend.close()
