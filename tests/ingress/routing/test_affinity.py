"""Routing by adapter and prefix, against replicas that are nothing but a name and a load."""

import random
from collections import Counter

import pytest

from nemoserve_ray.ingress.routing.affinity import NO_KEY, AffinityKeyChooser, ReplicaRanker
from nemoserve_ray.ingress.routing.prefixes import prefixes_of

REPLICAS = ["a", "b", "c", "d"]
EVEN_LOADS = dict.fromkeys(REPLICAS, 5)


class Ingress:
    """The routing of one ingress replica."""

    def __init__(self):
        self._key_chooser = AffinityKeyChooser()
        self._ranker = ReplicaRanker()

    def key_for(self, body, adapter=None):
        return self._key_chooser.key_for(adapter, prefixes_of(body), len(REPLICAS))

    def route(self, body, loads=EVEN_LOADS, adapter=None):
        """The replica that gets the request."""
        key = self.key_for(body, adapter)
        replica = self._ranker.rank(key, loads)[0]
        self._ranker.record_routing(key, replica)
        return replica


def chat(system_prompt, *turns):
    roles = ("user", "assistant")
    messages = [{"role": roles[index % 2], "content": text} for index, text in enumerate(turns)]
    return {"messages": [{"role": "system", "content": system_prompt}, *messages]}


def conversation(turns):
    """The requests of one conversation that has a long opening, in order."""
    return [chat("", "opening " * 100, *["and?"] * 2 * turn) for turn in range(turns)]


def unique_prompt(index):
    return {"prompt": f"{index} " * 600}


def first_choice_by_key(replicas):
    """Where each of a thousand keys goes when the loads are even."""
    ranker = ReplicaRanker()
    return {key: ranker.rank(key, dict.fromkeys(replicas, 3))[0] for key in map(str, range(1000))}


def test_keys_spread_evenly():
    keys_per_replica = Counter(first_choice_by_key(["a", "b", "c"]).values())
    for count in keys_per_replica.values():
        assert 280 < count < 390


def test_when_a_replica_comes_keys_move_only_to_it():
    before = first_choice_by_key(["a", "b", "c"])
    after = first_choice_by_key(["d", "c", "b", "a"])
    assert {after[key] for key in before if before[key] != after[key]} == {"d"}


def test_a_busy_key_spreads_over_as_many_replicas_as_it_needs():
    ranker = ReplicaRanker()
    loads = dict.fromkeys(REPLICAS, 0)
    replicas_in_use = []
    for _ in range(200):
        loads[ranker.rank("hot", loads)[0]] += 1
        replicas_in_use.append(sum(load > 0 for load in loads.values()))
    assert replicas_in_use[2] == 1
    assert replicas_in_use[-1] == 4
    assert max(loads.values()) <= 1.25 * 50 + 3


def test_with_no_key_replicas_are_ranked_by_load():
    assert ReplicaRanker().rank(NO_KEY, {"a": 4, "b": 1, "c": 2, "d": 3}) == ["b", "c", "d", "a"]


def test_a_request_with_nothing_cached_goes_to_the_least_busy_replica():
    ingress = Ingress()
    loads = {"a": 4, "b": 1, "c": 2, "d": 3}
    bodies = [{"prompt": "short"}, *map(unique_prompt, range(50)), {"messages": 7}, {}]
    assert {ingress.route(body, loads) for body in bodies} == {"b"}


def test_a_conversation_stays_on_one_replica_whichever_ingress_it_meets():
    rng = random.Random(0)
    ingresses = [Ingress() for _ in range(3)]
    system_prompt = "Be brief. " * 100
    for index in range(60):  # Every conversation has this system prompt, so it says nothing about where to go.
        ingresses[index % 3].route(chat(system_prompt, "warm"))
    replicas_by_topic = {topic: set() for topic in range(40)}
    for turn in range(1, 5):
        for topic, replicas in replicas_by_topic.items():
            body = chat(system_prompt, f"topic {topic}", *["and?"] * 2 * turn)
            replicas.add(rng.choice(ingresses).route(body))
    for topic, replicas in replicas_by_topic.items():
        assert len(replicas) == 1, f"the conversation on topic {topic} moved"
    assert set.union(*replicas_by_topic.values()) == set(REPLICAS)


@pytest.mark.parametrize("least_busy", REPLICAS)
def test_a_conversation_stays_where_it_began_until_another_ingress_sees_it(least_busy):
    first, second = Ingress(), Ingress()
    opening, *later_turns = conversation(7)
    replicas = [first.route(opening, EVEN_LOADS | {least_busy: 0})]
    for ingress, turn in zip([first, first, second, first, first, second], later_turns, strict=True):
        replicas.append(ingress.route(turn))
    agreed_replica = Ingress().route(later_turns[0])
    assert replicas == [least_busy] * 3 + [agreed_replica] * 4


def test_a_conversation_leaves_a_replica_that_is_gone_or_overloaded():
    ingress = Ingress()
    turns = conversation(4)
    assert ingress.route(turns[0], {"a": 0, "b": 5}) == "a"
    assert ingress.route(turns[1], {"a": 50, "b": 5}) == "b"
    assert ingress.route(turns[2], {"a": 5, "b": 5}) == "b"
    assert ingress.route(turns[3], {"a": 5}) == "a"


def test_requests_that_share_a_rare_system_prompt_meet():
    ingress = Ingress()
    loads = {"a": 5, "b": 6, "c": 4, "d": 5}

    def replica_of_each_tenant(question):
        return [ingress.route(chat(f"{tenant} " * 400, question), loads) for tenant in range(20)]

    rounds = [replica_of_each_tenant(f"{number}?") for number in range(4)]
    assert rounds[1] == rounds[2] == rounds[3]
    assert set(rounds[1]) == set(REPLICAS)


@pytest.mark.parametrize("others_before", [0, 1000])
def test_one_very_hot_prefix_goes_by_load(others_before):
    ingress = Ingress()
    for index in range(others_before):
        ingress.route(unique_prompt(index))
    hot_body = {"prompt": "x" * 600}
    keys = [ingress.key_for(hot_body) for _ in range(10)]
    assert keys[-1] == NO_KEY
    assert ingress.route(hot_body, {"a": 4, "b": 4, "c": 3, "d": 4}) == "c"


def test_a_rare_adapter_outweighs_the_prefix_and_a_common_one_does_not():
    ingress = Ingress()
    replicas = [ingress.route(chat("", f"topic {index}", "a", "b"), adapter="version") for index in range(60)]
    while_rare, once_common = replicas[:8], replicas[8:]
    assert len(set(while_rare)) == 1
    assert set(once_common) == set(REPLICAS)
