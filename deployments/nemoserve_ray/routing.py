"""Send a request to a replica that holds its adapter, unless that replica is much busier than the rest.

Every ingress ranks the replicas for an adapter in the same order, by a rendezvous hash, so they need share nothing.
When a replica comes or goes, only its share of the adapters moves.
"""

import hashlib
import random
from collections.abc import Mapping
from typing import Any

from ray.serve.request_router import RequestRouter

LOAD_FACTOR, LOAD_SLACK = 1.25, 2  # A replica is passed over above this multiple of the mean load, plus this much.


def rank_replicas(key: str, loads: Mapping[str, int]) -> list[str]:
    """The replicas in the order to try them. With no key, the least busy comes first."""
    if not key:
        return sorted(loads, key=lambda replica: (loads[replica], random.random()))
    limit = LOAD_FACTOR * sum(loads.values()) / len(loads) + LOAD_SLACK

    def order(replica: str) -> tuple[bool, bytes]:
        return loads[replica] > limit, hashlib.blake2b(f"{key} {replica}".encode(), digest_size=8).digest()

    return sorted(loads, key=order)


class AffinityRouter(RequestRouter):
    async def choose_replicas(self, candidate_replicas: list[Any], pending_request: Any = None) -> list[list[Any]]:
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        loads = {name: self.replica_queue_len_cache.get(replica.replica_id) or 0 for name, replica in replicas.items()}
        key = ""
        if pending_request is not None:
            key = pending_request.metadata.multiplexed_model_id
            pending_request.routing_context.should_backoff = True  # Else Serve spins while every replica is full.
        return [[replicas[name]] for name in rank_replicas(key, loads)]
