"""The request router that Serve runs for each model, inside the ingress. It tries replicas in `affinity`'s order."""

import asyncio
import logging
from collections import Counter
from functools import partial

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from nemoserve.background import keep_running
from nemoserve_ray import ray_internals
from nemoserve_ray.ingress.routing.affinity import NO_KEY, ReplicaRanker

logger = logging.getLogger("ray.serve")


class AffinityRouter(RequestRouter):
    """Its public methods are Serve's hooks. A request's affinity key arrives as its `multiplexed_model_id`."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._known_replicas: dict[ReplicaID, RunningReplica] = {}
        self._hang_up_tasks: set[asyncio.Task[None]] = set()
        # Serve routes a whole burst before it counts any of it as sent.
        self._chosen_but_unsent: Counter[str] = Counter()
        # Serve forgets a load that has not changed for 10 s, as happens with long streams.
        self._open_requests: Counter[ReplicaID] = Counter()
        self._ranker = ReplicaRanker()

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        previous_replicas = self._known_replicas
        self._known_replicas = {replica.replica_id: replica for replica in replicas}
        for departed_id in previous_replicas.keys() - self._known_replicas.keys():
            self._hang_up_when_dead(previous_replicas[departed_id])
        super().update_replicas(replicas)

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Serve tries one inner list after the other, so each replica gets a list of its own."""
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        loads = {name: self._load_of(replica.replica_id) for name, replica in replicas.items()}
        key = NO_KEY
        if pending_request is not None:
            key = pending_request.metadata.multiplexed_model_id
            ray_internals.forget_requests_by_key(self)
            ray_internals.back_off_between_tries(pending_request)
        ranked = self._ranker.rank(key, loads)
        if ranked:
            self._chosen_but_unsent[ranked[0]] += 1
        return [[replicas[name]] for name in ranked]

    def on_send_request(self, replica_id: ReplicaID) -> None:
        self._chosen_but_unsent.clear()
        self._open_requests[replica_id] += 1
        super().on_send_request(replica_id)

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: object) -> None:
        self._ranker.record_routing(pending_request.metadata.multiplexed_model_id, replica_id.unique_id)

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._open_requests[replica_id] -= 1
        if self._open_requests[replica_id] <= 0:  # Serve also reports a request that it could not send.
            del self._open_requests[replica_id]

    def _load_of(self, replica_id: ReplicaID) -> int:
        """How many requests a replica holds, or is about to be sent."""
        load: int | None = self.replica_queue_len_cache.get(replica_id)
        if load is None:
            load = self._open_requests[replica_id]
        return load + self._chosen_but_unsent[replica_id.unique_id]

    def _hang_up_when_dead(self, replica: RunningReplica) -> None:
        """See that the calls to a replica that has left do not wait for ever."""
        task = keep_running(partial(ray_internals.hang_up_when_dead, replica), "hangs up on a lost replica", logger)
        self._hang_up_tasks.add(task)
        task.add_done_callback(self._hang_up_tasks.discard)
