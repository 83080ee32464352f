"""Serve's side of `affinity`: a router that tries the replicas in that order."""

import asyncio
import logging
from collections import Counter
from functools import partial
from typing import Any

from ray.serve.request_router import RequestRouter

from nemoserve.background import keep_running
from nemoserve_ray import ray_internals
from nemoserve_ray.ingress.routing.affinity import Ranking

logger = logging.getLogger("ray.serve")


class AffinityRouter(RequestRouter):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._known: dict[Any, Any] = {}
        self._farewells: set[asyncio.Task[None]] = set()
        self._chosen: Counter[str] = Counter()  # Serve routes a whole burst before it counts any of it as sent.
        self._open: Counter[Any] = Counter()  # Serve forgets a load that has not changed for 10 s, as of long streams.
        self._ranking = Ranking()

    def update_replicas(self, replicas: list[Any]) -> None:
        before, self._known = self._known, {replica.replica_id: replica for replica in replicas}
        for gone in before.keys() - self._known.keys():
            hang_up = partial(ray_internals.hang_up_when_dead, before[gone])
            task = keep_running(hang_up, "hangs up on a lost replica", logger)
            self._farewells.add(task)
            task.add_done_callback(self._farewells.discard)
        super().update_replicas(replicas)

    async def choose_replicas(self, candidate_replicas: list[Any], pending_request: Any = None) -> list[list[Any]]:
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        loads = {name: self._load_of(replica.replica_id) + self._chosen[name] for name, replica in replicas.items()}
        key = ""
        if pending_request is not None:
            key = pending_request.metadata.multiplexed_model_id
            ray_internals.forget_requests_by_key(self)
            ray_internals.back_off_between_tries(pending_request)
        ranked = self._ranking.of(key, loads)
        self._chosen.update(ranked[:1])
        return [[replicas[name]] for name in ranked]

    def _load_of(self, replica_id: Any) -> int:
        load: int | None = self.replica_queue_len_cache.get(replica_id)
        return self._open[replica_id] if load is None else load

    def on_send_request(self, replica_id: Any) -> None:
        self._chosen.clear()
        self._open[replica_id] += 1
        super().on_send_request(replica_id)

    def on_request_routed(self, pending_request: Any, replica_id: Any, result: Any) -> None:
        self._ranking.went(pending_request.metadata.multiplexed_model_id, replica_id.unique_id)

    def on_request_completed(self, replica_id: Any, internal_request_id: str) -> None:
        self._open[replica_id] -= 1
        if self._open[replica_id] <= 0:  # Serve also reports one that it could not send.
            del self._open[replica_id]
