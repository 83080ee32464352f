"""The router as Serve drives it, with no cluster."""

import weakref
from collections import Counter
from types import SimpleNamespace

import pytest
from ray.serve._private.common import DeploymentHandleSource, DeploymentID, ReplicaID, RequestMetadata
from ray.serve.request_router import PendingRequest

from nemoserve_ray.ingress.routing.affinity import NEW_PREFIX_MARK, NEXT_TURN_MARK
from nemoserve_ray.ingress.routing.router import AffinityRouter

DEPLOYMENT = DeploymentID("Replica", "m")
REPLICAS = [SimpleNamespace(replica_id=ReplicaID(name, DEPLOYMENT)) for name in "abcd"]


@pytest.fixture
async def router():
    return AffinityRouter(DEPLOYMENT, DeploymentHandleSource.REPLICA)


def name_of(replica):
    return replica.replica_id.unique_id


def request_with_key(key):
    return PendingRequest([], {}, RequestMetadata("id", "id", multiplexed_model_id=key))


async def first_choice(router, request=None):
    ranks = await router.choose_replicas(REPLICAS, request)
    return ranks[0][0]


async def test_a_burst_is_spread_before_any_of_it_is_sent(router):
    choices = [name_of(await first_choice(router)) for _ in range(40)]
    assert Counter(choices) == {"a": 10, "b": 10, "c": 10, "d": 10}


async def test_long_streams_count_after_serve_has_forgotten_their_load(router):
    for idle_replica in REPLICAS:
        for replica in REPLICAS * 3:
            router.on_send_request(replica.replica_id)
        for _ in range(3):
            router.on_request_completed(idle_replica.replica_id, "id")
        for replica in REPLICAS:
            router.replica_queue_len_cache.invalidate_key(replica.replica_id)
        assert await first_choice(router) is idle_replica
        # For the idle replica these are three too many, which must not count against it in the next round.
        for replica in REPLICAS * 3:
            router.on_request_completed(replica.replica_id, "id")


@pytest.mark.parametrize("replica", REPLICAS, ids=name_of)
async def test_a_next_turn_goes_to_the_replica_that_took_the_last(router, replica):
    router.on_request_routed(request_with_key(NEW_PREFIX_MARK + "key"), replica.replica_id, None)
    assert await first_choice(router, request_with_key(NEXT_TURN_MARK + "key")) is replica


async def test_the_router_keeps_no_request_that_it_has_routed(router):
    request = request_with_key("key")
    router._add_pending_request_to_indices(request)
    await router.choose_replicas(REPLICAS, request)
    router._remove_pending_request_from_indices(request)
    reference = weakref.ref(request)
    del request
    assert reference() is None
