"""The Converter: the actor that looks after a model's files in the cache for as long as the model is deployed.

It keeps the converted model from being pruned, and it alone converts, adds and removes the model's adapters and,
if the model follows a run, its versions. The first version is converted before this deployment exists, in
`initial_conversion`.
"""

import asyncio
import logging
import time
from functools import partial

from ray import serve
from ray.serve.handle import DeploymentHandle

from nemoserve.adapters.catalog import STABLE_AFTER_S, AdapterCatalog
from nemoserve.adapters.uploads import Uploads
from nemoserve.background import keep_running
from nemoserve.config import ModelArgs, cache_root
from nemoserve.conversion.cache import Cache
from nemoserve.conversion.version_records import VersionRecord
from nemoserve.engine.model_folder import adapter_base, lease_from_cache, open_adapter_store
from nemoserve.errors import RefusedError
from nemoserve.following import history
from nemoserve_ray.metrics import ConversionMetrics
from nemoserve_ray.model.adapter_feed import AdapterFeed, Revision, Snapshot
from nemoserve_ray.model.initial_conversion import ServableModel, until_available
from nemoserve_ray.model.version_keeper import VersionKeeper
from nemoserve_ray.model.version_notes import Location

SCAN_INTERVAL_S = 2

logger = logging.getLogger("ray.serve")


class Converter:
    """The Serve deployment. The ingress calls its public methods."""

    async def __init__(  # type: ignore[misc]  # Serve awaits it.
        self, args: ModelArgs, model: ServableModel, build: str, max_rank: int | None, *replicas: DeploymentHandle
    ) -> None:
        """`max_rank` is None for a model without adapters. `replicas` are bound only so that Serve deploys them."""
        name = serve.get_replica_context().app_name
        metrics = ConversionMetrics(name)
        if model.converted_now:  # The actor that converted it was gone before Ray could ask it for metrics.
            metrics.count("model", "converted")
        self._versions: VersionKeeper | None = None
        if args.follow:
            take_over = partial(VersionKeeper, name, args, model.record, build, partial(metrics.count, "model"))
            self._versions = await asyncio.to_thread(until_available, take_over, logger.warning)
            location = self._versions.start_location  # The version that the model was built on may be long gone.
            self._versions.start()
        else:
            location = Location(model.folder, model.url)
            self._leases = lease_from_cache(args, model.folder, url=model.url)
        if max_rank is None:
            return

        def open_catalog() -> tuple[AdapterCatalog, str]:
            base = adapter_base(args, *location)
            store = open_adapter_store(args, name, base, max_rank)
            store.count_conversion = partial(metrics.count, "adapter")
            return AdapterCatalog(store, args.adapters, args.adapter_dir), base.fingerprint

        self._catalog, fingerprint = await asyncio.to_thread(until_available, open_catalog, logger.warning)
        self._adapters_lease = Cache(cache_root(args.cache_dir)).lease(self._catalog.store.folder)
        self._feed = AdapterFeed(fingerprint, self._catalog.store.versions_location)
        self._awaited_names: set[str] = set()
        self._scan_fault: str | None = None
        self._publishing = asyncio.Lock()
        # A file counts once two scans agree on it, so it takes two for the first listing to be whole.
        await self._scan()
        await asyncio.sleep(STABLE_AFTER_S)
        await self._scan()
        self._scanning = keep_running(self._keep_scanning, f"looks through the adapters of {name!r}", logger)

    async def _keep_scanning(self) -> None:
        while True:
            has_backlog = await self._scan()
            if not has_backlog:
                await asyncio.sleep(SCAN_INTERVAL_S)

    async def _scan(self) -> bool:
        """Look for changed adapters, convert some, and publish the result. Returns whether more wait to be converted.

        Conversions take turns with scans, so that a backlog hides no new adapter.
        """
        has_backlog = False
        try:
            await asyncio.to_thread(self._catalog.scan)
            self._scan_fault = self._catalog.folder_fault
            deadline = time.monotonic() + SCAN_INTERVAL_S
            while True:
                has_backlog = await asyncio.to_thread(self._catalog.convert_next, set(self._awaited_names))
                if not has_backlog or time.monotonic() >= deadline:
                    break
                if self._awaited_names:
                    await self._publish()
        except Exception as error:
            logger.exception("Could not look through the adapters. They are taken to be as they were.")
            self._scan_fault = f"Looking through the adapters failed: {error!r}. See the Converter's log."
        try:
            await asyncio.to_thread(self._catalog.remove_unused_versions, self._feed.versions_in_use())
        except Exception:
            logger.exception("Could not clear unused adapters out of the cache.")
        await self._publish()
        return has_backlog

    async def _publish(self) -> None:
        async with self._publishing:  # Or an older view could be published after a newer.
            self._feed.publish(await asyncio.to_thread(self._catalog.views), self._scan_fault)

    async def versions(self) -> VersionRecord:
        return self._keeper().record

    async def pin(self, version: str) -> VersionRecord:
        return await self._keeper().command(partial(history.pin, version_id=version))

    async def unpin(self) -> VersionRecord:
        return await self._keeper().command(history.unpin)

    async def roll_back(self) -> VersionRecord:
        return await self._keeper().command(history.roll_back)

    async def offer_version(self, version: str) -> bool:
        return self._keeper().offer(version)

    def _keeper(self) -> VersionKeeper:
        if self._versions is None:  # The ingress asks only for a model that follows, so the config is changing.
            raise RefusedError("The model is being updated. Try again in a moment.", 503, "model_unavailable")
        return self._versions

    async def next_snapshot(self, ingress: str, revision: Revision | None, in_use: list[str]) -> Snapshot | None:
        return await self._feed.next_snapshot(ingress, revision, in_use)

    async def hurry(self, name: str) -> None:
        """Convert this adapter before the others, because a request waits for it."""
        self._awaited_names.add(name)
        asyncio.get_running_loop().call_later(SCAN_INTERVAL_S, self._awaited_names.discard, name)

    async def write_upload(self, upload: str, offset: int, data: bytes) -> None:
        await asyncio.to_thread(Uploads(self._catalog).write, upload, offset, data)

    async def discard_upload(self, upload: str) -> None:
        await asyncio.to_thread(Uploads(self._catalog).discard, upload)

    async def commit_upload(self, upload: str, name: str) -> tuple[str, bool]:
        """It returns once every ingress serves the adapter, so the client can use it at once."""
        result = await asyncio.to_thread(Uploads(self._catalog).commit, upload, name)
        await self._publish()
        await self._feed.until_heard()
        return result

    async def delete_adapter(self, name: str) -> None:
        await asyncio.to_thread(Uploads(self._catalog).delete, name)
        await self._publish()
        await self._feed.until_heard()
