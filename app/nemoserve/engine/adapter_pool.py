"""The LoRA adapters in one engine: loaded on demand, counted while in use, and unloaded when idle."""

import asyncio
import logging
import time
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Protocol

from nemoserve.background import run_to_its_end

OVERTAKING_LIMIT_S = 1.0  # Once a request has waited this long for a slot, no later one may overtake it.
UNLOAD_AFTER_IDLE_S = 600

logger = logging.getLogger(__name__)


class AdapterLoader(Protocol):
    """What the pool needs from an engine. An adapter's `folder` is a path, or an address in a bucket."""

    async def load_adapter(self, version: str, folder: str) -> None: ...

    async def unload_adapter(self, version: str) -> None: ...


@dataclass(eq=False)
class _WaitingRequest:
    version: str
    arrived_at: float
    admitted: asyncio.Future[None]


class AdapterPool:
    """Decides which adapters are loaded, and when a request for one may enter the engine.

    `slots` adapters can be in one batch (vLLM's `max_loras`), and `capacity` adapters stay loaded.

    vLLM skips a request whose adapter has no slot, so a steady flow of requests for other adapters would starve it.
    Requests therefore wait here, and once one has waited for `OVERTAKING_LIMIT_S` none may overtake it.
    """

    def __init__(
        self, loader: AdapterLoader, slots: int, capacity: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._loader = loader
        self._slots = slots
        self._capacity = max(capacity, slots)
        self._clock = clock
        self._active_requests: Counter[str] = Counter()  # By version. Each version in here takes a slot.
        self._waiting: list[_WaitingRequest] = []
        self._loaded: OrderedDict[str, float] = OrderedDict()  # When each was last used, least recent first.
        self._load_lock = asyncio.Lock()

    @asynccontextmanager
    async def hold(self, version: str, folder: str) -> AsyncIterator[bool]:
        """Waits for a slot, and keeps the adapter loaded for one request. Yields whether it was loaded already."""
        request = _WaitingRequest(version, self._clock(), asyncio.get_running_loop().create_future())
        self._waiting.append(request)
        self._admit_waiting()
        try:
            await request.admitted
            was_loaded = version in self._loaded
            if not was_loaded:
                # Shielded, so that our record and the engine's still agree if the client leaves meanwhile.
                await asyncio.shield(self._start_loading(version, folder))
            yield was_loaded
        finally:
            if request in self._waiting:
                self._waiting.remove(request)
            else:
                self._release(version)
            self._admit_waiting()

    async def free_idle(self) -> None:
        """Unloads the adapters that no request has used for `UNLOAD_AFTER_IDLE_S`."""
        async with self._load_lock:
            while (version := self._least_recently_used_idle()) is not None:
                if self._clock() - self._loaded[version] < UNLOAD_AFTER_IDLE_S:
                    return
                await self._unload(version)

    async def unload_all(self) -> None:
        async with self._load_lock:
            for version in list(self._loaded):
                await self._unload(version)

    def _admit_waiting(self) -> None:
        now = self._clock()
        still_waiting = [request for request in self._waiting if not request.admitted.cancelled()]
        for request in still_waiting:
            has_slot = request.version in self._active_requests
            if has_slot or len(self._active_requests) < self._slots:
                self._active_requests[request.version] += 1
                self._waiting.remove(request)
                request.admitted.set_result(None)
            elif now - request.arrived_at >= OVERTAKING_LIMIT_S:
                return

    def _release(self, version: str) -> None:
        self._active_requests[version] -= 1
        if not self._active_requests[version]:
            del self._active_requests[version]
        if version in self._loaded:
            self._loaded[version] = self._clock()
            self._loaded.move_to_end(version)

    def _start_loading(self, version: str, folder: str) -> asyncio.Task[None]:
        def on_done(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and task.exception():  # Its client may have left, and then nobody else would know.
                logger.error("The adapter %s could not be loaded: %r", version, task.exception())

        task = run_to_its_end(self._load(version, folder))
        task.add_done_callback(on_done)
        return task

    async def _load(self, version: str, folder: str) -> None:
        async with self._load_lock:
            if version in self._loaded:
                return
            await self._loader.load_adapter(version, folder)  # First, so that one that fails evicts nothing.
            self._loaded[version] = self._clock()
            await self._evict_down_to_capacity()

    async def _evict_down_to_capacity(self) -> None:
        while len(self._loaded) > self._capacity:
            version = self._least_recently_used_idle()
            if version is None:
                return
            await self._unload(version)

    def _least_recently_used_idle(self) -> str | None:
        return next((version for version in self._loaded if version not in self._active_requests), None)

    async def _unload(self, version: str) -> None:
        del self._loaded[version]
        await self._loader.unload_adapter(version)
