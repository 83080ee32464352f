"""What a replica and a batch's worker have in common: a Ray actor that runs one engine, and exits if that fails."""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, nullcontext
from functools import partial
from typing import NoReturn

from nemoserve.background import keep_running
from nemoserve.config import Device, ModelArgs
from nemoserve.engine.interface import Engine, EngineStarter
from nemoserve.engine.model_folder import lease_from_cache
from nemoserve.engine.options import EngineSpec
from nemoserve.engine.requests.handler import RequestHandler
from nemoserve.engine.supervision.janitor import Janitor
from nemoserve.engine.supervision.watchdog import Watchdog
from nemoserve.errors import EngineStartError, NemoserveError, SourceUnavailableError
from nemoserve.protocol.calls import AdapterRef, Call, Frame
from nemoserve.storage.node_cache import NodeCache
from nemoserve_ray.model import actor_process, group_nodes
from nemoserve_ray.model.group_fetcher import GroupFetcher
from nemoserve_ray.model.shared_gpu import DISTURBED_START, exclusive_use_of_gpu

_IDLE_ADAPTER_INTERVAL_S = 30
_MOST_DISTURBED_STARTS = 3
_OUTAGE_RETRY_S = 10

logger = logging.getLogger("ray.serve")


class EngineActor:
    """The base of an actor that runs an engine in its own placement group."""

    _background_tasks: Sequence[asyncio.Task[None]] = ()  # None run until the engine has started.

    def __init__(self, args: ModelArgs, device: Device, log_name: str) -> None:
        self._args = args
        self._shares_its_gpu = device == "cuda" and args.gpu_fraction < 1
        self._log = actor_process.log_to_file(log_name)
        threads = max(1, int(args.cpus_per_worker)) if device == "cpu" else None
        actor_process.prepare_environment(threads)
        self._janitor = Janitor()
        self._fetcher: GroupFetcher | None = None  # It is needed if the cache is in a bucket.

    async def start_engine(
        self, spec: EngineSpec, name: str, starter: EngineStarter, adapters: Iterable[AdapterRef] = ()
    ) -> None:
        """Raises `EngineStartError`, with the cause. `adapters` are kept in the cache for as long as the model is."""
        try:
            self.model_files = await self._hold_model_once_available(spec, adapters)
            async with self._gpu_lock():
                self.engine = await self._start_until_undisturbed(spec, name, starter)
        except NemoserveError as error:
            raise EngineStartError(str(error)) from error
        except Exception as error:
            raise self._start_error(actor_process.root_cause(error, self._log)) from error
        self._janitor.finish_startup()
        self._handler = RequestHandler(self.engine, spec, self._fetcher)
        self._background_tasks = [
            keep_running(self._keep_freeing_adapters, "frees idle adapters", logger),
            keep_running(self._watch_engine, "watches the engine", logger),
        ]

    async def answer(self, call: Call) -> AsyncGenerator[Frame, None]:
        try:
            async with aclosing(self._handler.answer(call)) as frames:
                async for frame in frames:
                    yield frame
        except NemoserveError:
            if self.engine.dead:  # Exit before the retry can be routed straight back here.
                self.give_up("the engine core or a worker died")
            raise

    async def stop_engine(self) -> None:
        """It does nothing if the engine never started."""
        if not self._background_tasks:
            return
        for task in self._background_tasks:
            task.cancel()
        async with self._gpu_lock():
            await self.engine.close()

    def _report_fault(self, fault: str) -> None:
        """Say why the actor is about to exit. What is printed goes to the engine's log."""
        print(fault)

    async def _hold_model_once_available(self, spec: EngineSpec, adapters: Iterable[AdapterRef]) -> AsyncExitStack:
        while True:  # Serve gives a model up once its replicas have failed to start a few times.
            try:
                return await self._hold_model(spec, adapters)
            except SourceUnavailableError as error:
                self._report_outage(f"{error} nemoserve keeps trying.")
                await asyncio.sleep(_OUTAGE_RETRY_S)

    async def _hold_model(self, spec: EngineSpec, adapters: Iterable[AdapterRef] = ()) -> AsyncExitStack:
        """Get the model's files to every node, and keep them there and in the cache until the result is closed."""
        async with AsyncExitStack() as leases:
            # A Converter's lease is on the newest version, and during an update this may be an older one.
            leases.enter_context(lease_from_cache(self._args, spec.folder, adapters, spec.url))
            if spec.url is None:
                await group_nodes.require_folder_on_every_node(spec.folder)
            else:
                self._fetcher = self._fetcher or GroupFetcher(NodeCache.that_holds(spec.folder))
                await leases.enter_async_context(self._fetcher.holding(spec.url))
            return leases.pop_all()

    def _report_outage(self, message: str) -> None:
        print(message)

    async def _start_until_undisturbed(self, spec: EngineSpec, name: str, starter: EngineStarter) -> Engine:
        """A start is made again if it failed only because a neighbour on the same GPU freed memory meanwhile."""
        for _ in range(_MOST_DISTURBED_STARTS):
            logged_before = self._log.stat().st_size
            try:
                return await starter(spec, name)
            except NemoserveError:
                raise
            except Exception as error:
                failure = error
                cause = actor_process.root_cause(error, self._log, logged_before)
                if DISTURBED_START not in cause:
                    break
        raise self._start_error(cause) from failure

    def _start_error(self, cause: str) -> EngineStartError:
        return EngineStartError(f"The engine did not start: {cause} (see {self._log})")

    def _gpu_lock(self) -> AbstractAsyncContextManager[None]:
        return exclusive_use_of_gpu(self._log.parent) if self._shares_its_gpu else nullcontext()

    async def _keep_freeing_adapters(self) -> None:
        while True:
            await asyncio.sleep(_IDLE_ADAPTER_INTERVAL_S)
            await self._handler.free_idle_adapters()

    async def _watch_engine(self) -> None:
        read_vitals = partial(group_nodes.vitals_of, self.engine.processes)
        watchdog = Watchdog(self.engine, read_vitals, self._args.hang_timeout_s)
        self.give_up(await watchdog.wait_for_fault())

    def give_up(self, fault: str) -> NoReturn:
        """Serve would drain an unhealthy replica for minutes. Exiting frees its requests; the janitor cleans up."""
        try:
            self._report_fault(f"{fault} (see {self._log})")
        finally:
            os._exit(1)
