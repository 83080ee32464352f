"""The Converter: it keeps its model from being pruned, and is the one owner of the model's adapters."""

import asyncio
import logging
import time
from pathlib import Path
from typing import Any

from ray import serve

from nemoserve.adapters.base import AdapterBase
from nemoserve.adapters.catalog import SETTLE_S, AdapterCatalog
from nemoserve.adapters.store import AdapterStore
from nemoserve.adapters.uploads import Uploads
from nemoserve.background import keep_running
from nemoserve.checkpoint.source import CheckpointSource
from nemoserve.config import ModelArgs, cache_root
from nemoserve.conversion.cache import Cache
from nemoserve.engine.model_folder import adapter_dtype
from nemoserve_ray.metrics import ConversionMetrics
from nemoserve_ray.model.adapter_feed import AdapterFeed, Snapshot

SCAN_INTERVAL_S = 2

logger = logging.getLogger("ray.serve")


class _CountingStore(AdapterStore):
    def __init__(self, metrics: ConversionMetrics, folder: Path, base: AdapterBase, max_rank: int, dtype: str) -> None:
        super().__init__(folder, base, max_rank, dtype)
        self._metrics = metrics

    def convert(self, located: CheckpointSource) -> tuple[str, int]:
        outcome = "refused"
        try:
            result, outcome = super().convert(located), "converted"
            return result
        finally:
            self._metrics.count("adapter", outcome)


class Converter:
    async def __init__(  # type: ignore[misc]  # Serve awaits it.
        self, args: ModelArgs, folder: Path, max_rank: int | None, converted: bool, replica: Any
    ) -> None:
        name = serve.get_replica_context().app_name
        metrics = ConversionMetrics(name)
        if converted:  # By an actor that was gone before Ray could ask it for metrics.
            metrics.count("model", "converted")
        cache = Cache(cache_root(args.cache_dir))
        self._leases = [cache.lease(folder)]
        if max_rank is None:
            return
        base = AdapterBase.from_folder(folder)
        home = cache.adapters_folder(name, base.fingerprint)
        self._leases.append(cache.lease(home))
        store = _CountingStore(metrics, home, base, max_rank, adapter_dtype(args, folder, base))
        self._catalog = AdapterCatalog(store, args.adapters, args.adapter_dir)
        self._feed = AdapterFeed(base.fingerprint, str(self._catalog.store.versions))
        self._wanted: set[str] = set()
        self._scan_fault: str | None = None
        self._publishing = asyncio.Lock()
        # Files count once two scans agree, and the first listing is to be whole.
        await self._scan()
        await asyncio.sleep(SETTLE_S)
        await self._scan()
        self._scanning = keep_running(self._keep_scanning, f"looks through the adapters of {name!r}", logger)

    async def _keep_scanning(self) -> None:
        while True:
            if not await self._scan():
                await asyncio.sleep(SCAN_INTERVAL_S)

    async def _scan(self) -> bool:
        """Whether conversions still wait. They take turns with scans, so that a backlog hides no new adapter."""
        busy = False
        try:
            await asyncio.to_thread(self._catalog.scan)
            self._scan_fault = self._catalog.folder_fault
            deadline = time.monotonic() + SCAN_INTERVAL_S
            while (
                busy := await asyncio.to_thread(self._catalog.convert_next, set(self._wanted))
            ) and time.monotonic() < deadline:
                if self._wanted:
                    await self._publish()
        except Exception as error:
            logger.exception("Could not look through the adapters. They are taken to be as they were.")
            self._scan_fault = f"Looking through the adapters failed: {error!r}. See the Converter's log."
        try:
            await asyncio.to_thread(self._catalog.collect, self._feed.versions_in_use())
        except Exception:
            logger.exception("Could not clear unused adapters out of the cache.")
        await self._publish()
        return busy

    async def _publish(self) -> None:
        async with self._publishing:  # Or an older view could be published after a newer.
            self._feed.publish(await asyncio.to_thread(self._catalog.views), self._scan_fault)

    async def next_snapshot(self, ingress: str, revision: tuple[str, int] | None, in_use: list[str]) -> Snapshot | None:
        return await self._feed.next_snapshot(ingress, revision, in_use)

    async def hurry(self, name: str) -> None:
        """A request waits for this adapter."""
        self._wanted.add(name)
        asyncio.get_running_loop().call_later(SCAN_INTERVAL_S, self._wanted.discard, name)

    async def write_upload(self, upload: str, offset: int, data: bytes) -> None:
        await asyncio.to_thread(Uploads(self._catalog).write, upload, offset, data)

    async def discard_upload(self, upload: str) -> None:
        await asyncio.to_thread(Uploads(self._catalog).discard, upload)

    async def commit_upload(self, upload: str, name: str) -> tuple[str, bool]:
        result = await asyncio.to_thread(Uploads(self._catalog).commit, upload, name)
        await self._publish()
        await self._feed.until_heard()
        return result

    async def delete_adapter(self, name: str) -> None:
        await asyncio.to_thread(Uploads(self._catalog).delete, name)
        await self._publish()
        await self._feed.until_heard()
