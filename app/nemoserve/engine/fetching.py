"""How an engine's nodes get a folder that lies in a bucket."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Protocol

from nemoserve.engine.adapter_pool import AdapterLoader
from nemoserve.errors import NemoserveError, RefusedError
from nemoserve.storage.node_cache import NodeCache


class Fetcher(Protocol):
    def holding(self, url: str) -> AbstractAsyncContextManager[Path]:
        """Yield the folder in which each node of the engine has the files, for as long as the block lasts."""


class ThisNode:
    """The fetcher of an engine whose workers are all on this node."""

    def __init__(self, cache: NodeCache) -> None:
        self._cache = cache

    @asynccontextmanager
    async def holding(self, url: str) -> AsyncIterator[Path]:
        with await asyncio.to_thread(self._cache.hold, url):
            yield self._cache.folder_for(url)


@asynccontextmanager
async def adapter_folder(location: str, fetcher: Fetcher) -> AsyncIterator[Path]:
    """Yield the local folder of an adapter that may be in a bucket."""
    if "://" not in location:
        yield Path(location)
        return
    is_fetched = False
    try:
        async with fetcher.holding(location) as folder:
            is_fetched = True
            yield folder
    except NemoserveError as error:
        if is_fetched:
            raise
        raise RefusedError(f"The adapter could not be fetched. {error}", 503, "adapter_unavailable") from None


class FetchingLoader:
    """Loads adapters by their locations. An engine keeps what it has loaded, so the files are needed only meanwhile."""

    def __init__(self, engine: AdapterLoader, fetcher: Fetcher) -> None:
        self._engine = engine
        self._fetcher = fetcher

    async def load_adapter(self, version: str, folder: str) -> None:
        async with adapter_folder(folder, self._fetcher) as local_folder:
            await self._engine.load_adapter(version, str(local_folder))

    async def unload_adapter(self, version: str) -> None:
        await self._engine.unload_adapter(version)
