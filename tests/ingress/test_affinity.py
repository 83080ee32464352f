"""Routing by adapter and prefix, against replicas that are nothing but a load and a cache."""

import random
import weakref
from collections import Counter
from types import SimpleNamespace

import pytest
from ray.serve._private.common import DeploymentHandleSource, DeploymentID, ReplicaID, RequestMetadata
from ray.serve.request_router import PendingRequest

from nemoserve_ray.ingress.routing.affinity import STAY, WEAK, Affinity, Ranking, prefixes_of
from nemoserve_ray.ingress.routing.router import AffinityRouter

REPLICAS = "abcd"
rank_replicas = Ranking().of


class Ingress(Affinity):
    def __init__(self):
        super().__init__()
        self.ranking = Ranking()


def chat(system, *turns):
    roles = ("user", "assistant")
    messages = [{"role": roles[index % 2], "content": text} for index, text in enumerate(turns)]
    return {"messages": [{"role": "system", "content": system}, *messages]}


def route(ingress, body, loads=None, adapter=None):
    key = ingress.key_for(adapter, prefixes_of(body), len(REPLICAS))
    replica = ingress.ranking.of(key, loads or dict.fromkeys(REPLICAS, 5))[0]
    ingress.ranking.went(key, replica)
    return replica


def homes(replicas):
    return {key: rank_replicas(key, dict.fromkeys(replicas, 3))[0] for key in map(str, range(1000))}


def test_keys_spread_evenly_and_few_move_when_a_replica_comes():
    three, four = homes("abc"), homes("dcba")
    assert all(280 < count < 390 for count in Counter(three.values()).values())
    assert {four[key] for key in three if three[key] != four[key]} == {"d"}


def test_a_busy_key_spreads_over_as_many_replicas_as_it_needs():
    loads = dict.fromkeys(REPLICAS, 0)
    used = []
    for _ in range(200):
        loads[rank_replicas("hot", loads)[0]] += 1
        used.append(sum(map(bool, loads.values())))
    assert (used[2], used[-1]) == (1, 4)
    assert max(loads.values()) <= 1.25 * 50 + 3


def test_with_nothing_cached_the_least_busy_comes_first():
    loads, ingress = {"a": 4, "b": 1, "c": 2, "d": 3}, Ingress()
    assert rank_replicas("", loads) == ["b", "c", "d", "a"]
    bodies = [{"prompt": "short"}, *({"prompt": f"{index} " * 600} for index in range(50)), {"messages": 7}, {}]
    assert {route(ingress, body, loads) for body in bodies} == {"b"}


def test_a_conversation_stays_on_one_replica_whichever_ingress_it_meets():
    chance, ingresses, system = random.Random(0), [Ingress() for _ in range(3)], "Be brief. " * 100
    for index in range(60):  # Every conversation has this system prompt, so it says nothing about where to go.
        route(ingresses[index % 3], chat(system, "warm"))
    visited = {index: set() for index in range(40)}
    for turn in range(1, 5):
        for index in visited:
            visited[index].add(route(chance.choice(ingresses), chat(system, f"topic {index}", *["and?"] * 2 * turn)))
    assert all(len(replicas) == 1 for replicas in visited.values())
    assert set.union(*visited.values()) == set(REPLICAS)


@pytest.mark.parametrize("least_busy", REPLICAS)
def test_a_conversation_stays_where_it_began_until_another_ingress_sees_it(least_busy):
    first, second = Ingress(), Ingress()
    turns = [chat("", "opening " * 100, *["and?"] * 2 * turn) for turn in range(7)]
    went = [route(first, turns[0], dict.fromkeys(REPLICAS, 5) | {least_busy: 0})]
    went += [
        route(each, turn) for each, turn in zip([first, first, second, first, first, second], turns[1:], strict=True)
    ]
    assert went == [least_busy] * 3 + [route(Ingress(), turns[1])] * 4


def test_a_conversation_leaves_a_replica_that_is_gone_or_overloaded():
    ingress, turns = Ingress(), [chat("", "opening " * 100, *["and?"] * 2 * turn) for turn in range(4)]
    assert route(ingress, turns[0], {"a": 0, "b": 5}) == "a"
    assert route(ingress, turns[1], {"a": 50, "b": 5}) == "b"
    assert route(ingress, turns[2], {"a": 5, "b": 5}) == "b"
    assert route(ingress, turns[3], {"a": 5}) == "a"


def test_requests_that_share_a_rare_system_prompt_meet():
    ingress, loads = Ingress(), {"a": 5, "b": 6, "c": 4, "d": 5}
    rounds = [[route(ingress, chat(f"{tenant} " * 400, f"{n}?"), loads) for tenant in range(20)] for n in range(4)]
    assert rounds[1] == rounds[2] == rounds[3]
    assert set(rounds[1]) == set(REPLICAS)


@pytest.mark.parametrize("others_before", [0, 1000])
def test_one_very_hot_prefix_goes_by_load(others_before):
    ingress, body = Ingress(), {"prompt": "x" * 600}
    for index in range(others_before):
        route(ingress, {"prompt": f"{index} " * 600})
    assert [ingress.key_for(None, prefixes_of(body), 4) for _ in range(10)][-1] == ""
    assert route(ingress, body, {"a": 4, "b": 4, "c": 3, "d": 4}) == "c"


def test_a_rare_adapter_outweighs_the_prefix_and_a_common_one_does_not():
    ingress = Ingress()
    went = [route(ingress, chat("", f"topic {index}", "a", "b"), adapter="version") for index in range(60)]
    assert (len(set(went[:8])), set(went[8:])) == (1, set(REPLICAS))


def router_and_replicas():
    deployment = DeploymentID("Replica", "m")
    replicas = [SimpleNamespace(replica_id=ReplicaID(name, deployment)) for name in REPLICAS]
    return AffinityRouter(deployment, DeploymentHandleSource.REPLICA), replicas


async def test_a_burst_is_spread_before_any_of_it_is_sent():
    router, replicas = router_and_replicas()
    firsts = [(await router.choose_replicas(replicas))[0][0].replica_id.unique_id for _ in range(40)]
    assert Counter(firsts) == dict.fromkeys(REPLICAS, 10)


async def first_choice(router, replicas, request=None):
    return (await router.choose_replicas(replicas, request))[0][0]


async def test_long_streams_count_after_serve_has_forgotten_their_load():
    router, replicas = router_and_replicas()
    for idle in replicas:
        for replica in replicas * 3:
            router.on_send_request(replica.replica_id)
        for _ in range(3):
            router.on_request_completed(idle.replica_id, "id")
        for replica in replicas:
            router.replica_queue_len_cache.invalidate_key(replica.replica_id)
        assert await first_choice(router, replicas) is idle
        for replica in replicas * 3:
            router.on_request_completed(replica.replica_id, "id")


async def test_the_router_sends_a_next_turn_to_the_replica_that_took_the_last():
    for taker in range(len(REPLICAS)):
        router, replicas = router_and_replicas()
        opening, turn = (
            PendingRequest([], {}, RequestMetadata("id", "id", multiplexed_model_id=mark + "key"))
            for mark in (WEAK, STAY)
        )
        router.on_request_routed(opening, replicas[taker].replica_id, None)
        assert await first_choice(router, replicas, turn) is replicas[taker]


async def test_the_router_keeps_no_request_that_it_has_routed():
    router, replicas = router_and_replicas()
    request = PendingRequest([], {}, RequestMetadata("id", "id", multiplexed_model_id="key"))
    router._add_pending_request_to_indices(request)
    await router.choose_replicas(replicas, request)
    router._remove_pending_request_from_indices(request)
    remains = weakref.ref(request)
    del request
    assert remains() is None
