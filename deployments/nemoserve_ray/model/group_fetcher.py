"""Fetch a folder from the bucket on every node of this actor's placement group, once for all its workers."""

import asyncio
import uuid
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nemoserve.engine.fetching import ThisNode
from nemoserve.errors import NemoserveError, ReplicaLostError
from nemoserve.storage.node_cache import NodeCache
from nemoserve_ray.model import group_nodes


class NodeHolder:
    """An actor on another node. What it holds is free again once it ends, which it does with its owner."""

    def __init__(self, root: Path) -> None:
        self._cache = NodeCache(root)
        self._leases: dict[str, ExitStack] = {}

    async def hold(self, ticket: str, url: str) -> NemoserveError | None:
        """An error is returned and not raised, because Ray would wrap it in a traceback."""
        lease = self._leases[ticket] = ExitStack()
        try:
            lease.enter_context(await asyncio.to_thread(self._cache.hold, url))
        except NemoserveError as error:
            return error
        if ticket not in self._leases:  # It was released meanwhile.
            lease.close()
        return None

    async def release(self, ticket: str) -> None:
        self._leases.pop(ticket, ExitStack()).close()


class GroupFetcher:
    def __init__(self, cache: NodeCache) -> None:
        self._this_node = ThisNode(cache)
        other_nodes = group_nodes.node_ids() - {ray.get_runtime_context().get_node_id()}
        holder_class = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=1)(NodeHolder)
        self._holders = [
            holder_class.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote(
                cache.root
            )
            for node in other_nodes
        ]

    @asynccontextmanager
    async def holding(self, url: str) -> AsyncIterator[Path]:
        ticket = uuid.uuid4().hex
        elsewhere = [holder.hold.remote(ticket, url) for holder in self._holders]
        try:
            async with self._this_node.holding(url) as folder:
                for failure in await asyncio.gather(*elsewhere, return_exceptions=True):
                    if isinstance(failure, ray.exceptions.RayError):
                        raise ReplicaLostError("one of its nodes is gone") from failure
                    if failure:
                        raise failure
                yield folder
        finally:
            for holder in self._holders:
                holder.release.remote(ticket)
