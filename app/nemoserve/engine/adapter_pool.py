"""The adapters that one engine holds: loaded on demand, counted while in use, and freed when idle."""

import asyncio
import logging
import time
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

PATIENCE_S = 1.0
IDLE_S = 600

logger = logging.getLogger(__name__)


class Loader(Protocol):
    async def load_adapter(self, version: str, folder: Path) -> None: ...

    async def unload_adapter(self, version: str) -> None: ...


@dataclass(eq=False)
class _Waiter:
    version: str
    since: float
    admitted: asyncio.Future[None]


class AdapterPool:
    """`slots` adapters can be in one batch, and `capacity` stay loaded.

    vLLM passes over a request whose adapter has no slot, so a steady flow for others would starve it. Requests
    therefore wait here, and once one has waited for `PATIENCE_S` none may overtake it.
    """

    def __init__(self, loader: Loader, slots: int, capacity: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._loader = loader
        self._slots, self._capacity = slots, max(capacity, slots)
        self._clock = clock
        self._users: Counter[str] = Counter()
        self._waiting: list[_Waiter] = []
        self._last_used: OrderedDict[str, float] = OrderedDict()  # Those that are loaded, least recent first.
        self._changing = asyncio.Lock()
        self._loading: set[asyncio.Task[None]] = set()  # The event loop holds tasks weakly.

    @asynccontextmanager
    async def hold(self, version: str, folder: Path) -> AsyncIterator[bool]:
        """Yields whether the adapter was loaded already."""
        waiter = _Waiter(version, self._clock(), asyncio.get_running_loop().create_future())
        self._waiting.append(waiter)
        self._admit()
        try:
            await waiter.admitted
            hit = version in self._last_used
            if not hit:  # Shielded, so that a client that leaves cannot part our record from the engine's.
                await asyncio.shield(self._start_loading(version, folder))
            yield hit
        finally:
            if waiter in self._waiting:
                self._waiting.remove(waiter)
            else:
                self._release(version)
            self._admit()

    def _admit(self) -> None:
        now = self._clock()
        for waiter in [each for each in self._waiting if not each.admitted.cancelled()]:
            if waiter.version in self._users or len(self._users) < self._slots:
                self._users[waiter.version] += 1
                self._waiting.remove(waiter)
                waiter.admitted.set_result(None)
            elif now - waiter.since >= PATIENCE_S:
                return

    def _release(self, version: str) -> None:
        self._users[version] -= 1
        if not self._users[version]:
            del self._users[version]
        if version in self._last_used:
            self._last_used[version] = self._clock()
            self._last_used.move_to_end(version)

    def _start_loading(self, version: str, folder: Path) -> asyncio.Task[None]:
        def ended(task: asyncio.Task[None]) -> None:
            self._loading.discard(task)
            if not task.cancelled() and task.exception():  # Its client may have left, and then nobody else would know.
                logger.error("The adapter %s could not be loaded: %r", version, task.exception())

        task = asyncio.create_task(self._load(version, folder))
        self._loading.add(task)
        task.add_done_callback(ended)
        return task

    async def _load(self, version: str, folder: Path) -> None:
        async with self._changing:
            if version not in self._last_used:
                await self._loader.load_adapter(version, folder)  # First, so that one that fails evicts nothing.
                self._last_used[version] = self._clock()
                await self._unload_while(lambda idle_s: len(self._last_used) > self._capacity)

    async def free_idle(self) -> None:
        async with self._changing:
            await self._unload_while(lambda idle_s: idle_s >= IDLE_S)

    async def _unload_while(self, due: Callable[[float], bool]) -> None:
        while (idle := next((each for each in self._last_used if each not in self._users), None)) is not None:
            if not due(self._clock() - self._last_used[idle]):
                return
            del self._last_used[idle]
            await self._loader.unload_adapter(idle)
