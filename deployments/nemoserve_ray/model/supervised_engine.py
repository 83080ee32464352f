"""An engine in a Ray actor's process, in that actor's placement group. It ends the process when it fails."""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from functools import partial

from nemoserve.background import keep_running
from nemoserve.config import Device, ModelArgs
from nemoserve.engine.model_folder import lease_from_cache
from nemoserve.engine.options import EngineSpec
from nemoserve.engine.running import Backend, RunningModel
from nemoserve.engine.supervision.janitor import Janitor
from nemoserve.engine.supervision.watchdog import Watchdog
from nemoserve.errors import EngineStartError, NemoserveError
from nemoserve.protocol.calls import AdapterRef, Call, Frame
from nemoserve_ray.model import actor_process
from nemoserve_ray.model.shared_gpu import DISTURBED_START, turn_on_the_gpu

StartBackend = Callable[[EngineSpec, str], Awaitable[Backend]]

_SWEEP_INTERVAL_S = 30
_MOST_DISTURBED_STARTS = 3

logger = logging.getLogger("ray.serve")


class HostedEngine:
    def __init__(self, args: ModelArgs, device: Device, log_name: str, report_fault: Callable[[str], None]) -> None:
        self._args = args
        self._shares_its_gpu = device == "cuda" and args.gpu_fraction < 1
        self._report_fault = report_fault
        self._log = actor_process.log_to_file(log_name)
        actor_process.prepare_environment(threads=max(1, int(args.cpus_per_worker)) if device == "cpu" else None)
        self._janitor = Janitor()
        self._tasks: list[asyncio.Task[None]] = []

    async def start(
        self, spec: EngineSpec, name: str, start_backend: StartBackend, adapters: Iterable[AdapterRef] = ()
    ) -> None:
        try:
            await actor_process.require_folder_on_every_node(spec.folder)
            # A Converter's lease is on the newest version, and during an update this may be an older one.
            self._leases = lease_from_cache(self._args, spec.folder, adapters)
            async with self._turn():
                self.backend = await self._start_backend(spec, name, start_backend)
        except NemoserveError as error:
            raise EngineStartError(str(error)) from error
        except Exception as error:
            raise self._not_started(actor_process.root_cause(error, self._log)) from error
        self._janitor.settle()
        self._model = RunningModel(self.backend, spec)
        self._tasks = [
            keep_running(self._keep_freeing_adapters, "frees idle adapters", logger),
            keep_running(self._exit_on_fault, "watches the engine", logger),
        ]

    async def _start_backend(self, spec: EngineSpec, name: str, start_backend: StartBackend) -> Backend:
        for _ in range(_MOST_DISTURBED_STARTS):
            logged_before = self._log.stat().st_size
            try:
                return await start_backend(spec, name)
            except NemoserveError:
                raise
            except Exception as error:
                failure, cause = error, actor_process.root_cause(error, self._log, logged_before)
                if DISTURBED_START not in cause:
                    break
        raise self._not_started(cause) from failure

    def _not_started(self, cause: str) -> EngineStartError:
        return EngineStartError(f"The engine did not start: {cause} (see {self._log})")

    def _turn(self) -> AbstractAsyncContextManager[None]:
        return turn_on_the_gpu(self._log.parent) if self._shares_its_gpu else nullcontext()

    async def answer(self, call: Call) -> AsyncGenerator[Frame, None]:
        try:
            async with aclosing(self._model.answer(call)) as frames:
                async for frame in frames:
                    yield frame
        except NemoserveError:
            if self.backend.dead:  # Before the retry can be routed straight back here.
                self._exit("the engine core or a worker died")
            raise

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            async with self._turn():
                await self.backend.close()

    async def _keep_freeing_adapters(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_INTERVAL_S)
            await self._model.free_idle_adapters()

    async def _exit_on_fault(self) -> None:
        vitals = partial(actor_process.vitals_of, self.backend.processes)
        self._exit(await Watchdog(self.backend, vitals, self._args.hang_timeout_s).wait_for_fault())

    def _exit(self, fault: str) -> None:
        """Serve would drain an unhealthy replica for minutes. Exiting frees its requests; the janitor cleans up."""
        try:
            self._report_fault(f"{fault} (see {self._log})")
        finally:
            os._exit(1)
