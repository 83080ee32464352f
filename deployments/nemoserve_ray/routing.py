"""Serve's side of `affinity`: a router that tries the replicas in that order."""

import asyncio
from collections import Counter
from typing import Any

from ray.serve.request_router import RequestRouter

from nemoserve_ray import ray_internals
from nemoserve_ray.affinity import rank_replicas


class AffinityRouter(RequestRouter):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._known: dict[Any, Any] = {}
        self._farewells: set[asyncio.Task[None]] = set()
        self._chosen: Counter[str] = Counter()  # Serve routes a whole burst before it counts any of it as sent.

    def update_replicas(self, replicas: list[Any]) -> None:
        before, self._known = self._known, {replica.replica_id: replica for replica in replicas}
        for gone in before.keys() - self._known.keys():
            task = asyncio.create_task(ray_internals.hang_up_when_dead(before[gone]))
            self._farewells.add(task)
            task.add_done_callback(self._farewells.discard)
        super().update_replicas(replicas)

    async def choose_replicas(self, candidate_replicas: list[Any], pending_request: Any = None) -> list[list[Any]]:
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        loads = {name: self.replica_queue_len_cache.get(replica.replica_id) or 0 for name, replica in replicas.items()}
        key = ""
        if pending_request is not None:
            key = pending_request.metadata.multiplexed_model_id
            ray_internals.forget_requests_by_key(self)
            pending_request.routing_context.should_backoff = True  # Else Serve spins while every replica is full.
        ranked = rank_replicas(key, {name: load + self._chosen[name] for name, load in loads.items()})
        self._chosen.update(ranked[:1])
        return [[replicas[name]] for name in ranked]

    def on_send_request(self, replica_id: Any) -> None:
        self._chosen.clear()
        super().on_send_request(replica_id)
