"""Which replica a call goes to and when, with real channels to replicas that hold each call until they are told."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack

import pytest

from nemoserve.errors import ReplicaLostError
from nemoserve.protocol.calls import Tenant
from nemoserve_ray.ingress.routing.affinity import NEW_PREFIX_MARK, NEXT_TURN_MARK
from nemoserve_ray.ingress.routing.replica_pool import SILENT_TICKS, ReplicaPool
from nemoserve_ray.ingress.routing.ring import SHORTLIST_LENGTH, ReplicaRing
from tests.support.channels import HoldingReplica, call_named, listening, until


class Fleet:
    def __init__(self, stack):
        self._stack = stack
        self.pool = ReplicaPool()
        self.replicas = {}
        self.servers = {}

    async def add(self, *names, capacity=100):
        for name in names:
            self.replicas[name] = HoldingReplica(name)
            self.servers[name] = await self._stack.enter_async_context(listening(self.replicas[name].answer, capacity))
        self.list_only(*self.servers)
        await until(lambda: self.pool._ready.keys() >= set(names))

    def list_only(self, *names):
        self.pool.update({name: self.servers[name].address for name in names})

    async def replica_of(self, request_id="id", **fields):
        """Send a call, leave it open, and say where it went."""
        answer = await self.pool.send(call_named(request_id, **fields))
        return (await answer.next_frame()).body.decode()


@pytest.fixture
async def fleet():
    async with AsyncExitStack() as stack:
        fleet = Fleet(stack)
        yield fleet
        fleet.list_only()


async def test_a_burst_is_spread_evenly(fleet):
    await fleet.add(*"abcd")
    chosen = await asyncio.gather(*(fleet.replica_of(str(number)) for number in range(40)))
    assert Counter(chosen) == dict.fromkeys("abcd", 10)


async def test_every_place_of_a_large_fleet_is_used_even_by_one_key(fleet):
    names = [f"replica-{number}" for number in range(3 * SHORTLIST_LENGTH)]
    await fleet.add(*names, capacity=2)
    chosen = [await fleet.replica_of(str(number), affinity="key") for number in range(2 * len(names))]
    assert Counter(chosen) == dict.fromkeys(names, 2)


async def test_calls_beyond_the_capacity_wait_in_order_and_a_new_replica_takes_them(fleet):
    await fleet.add("a", capacity=1)
    await fleet.replica_of("running")
    first, left, second = (asyncio.create_task(fleet.replica_of(name)) for name in ("first", "left", "second"))
    await until(lambda: fleet.pool.load == 4)
    left.cancel()
    fleet.replicas["a"].release("running")
    assert await first == "a"
    assert fleet.pool.load == 2
    await fleet.add("b", capacity=1)
    assert await second == "b"


async def test_a_call_that_is_given_up_just_as_it_is_sent_frees_its_place(fleet):
    await fleet.add("a", capacity=1)
    running = await fleet.pool.send(call_named("running"))
    waiting = asyncio.create_task(fleet.replica_of("waiting"))
    await until(lambda: fleet.pool.load == 2)
    running.close()
    waiting.cancel()
    await until(lambda: fleet.pool.load == 0)
    assert await fleet.replica_of() == "a"


async def test_a_waiting_call_that_cannot_be_encoded_fails_alone(fleet):
    await fleet.add("a", capacity=1)
    await fleet.replica_of("running")
    bad = asyncio.create_task(fleet.replica_of("bad", tenant=Tenant("team", min_priority=10**30)))
    good = asyncio.create_task(fleet.replica_of("good"))
    await until(lambda: fleet.pool.load == 3)
    fleet.replicas["a"].release("running")
    with pytest.raises(OverflowError):
        await bad
    assert await good == "a"


async def test_an_avoided_replica_gets_a_call_only_if_there_is_no_other(fleet):
    await fleet.add("a", "b", capacity=1)
    assert await fleet.replica_of("first", avoid=("a",)) == "b"
    choosy = asyncio.create_task(fleet.replica_of("choosy", avoid=("a",)))
    await until(lambda: fleet.pool.load == 2)
    assert await fleet.replica_of("desperate", avoid=("a", "b")) == "a"
    fleet.replicas["b"].release("first")
    assert await choosy == "b"


async def test_a_next_turn_goes_to_the_replica_that_took_the_last(fleet):
    await fleet.add(*"abcd")
    for name in "abcd":
        others = tuple(set("abcd") - {name})
        assert await fleet.replica_of(f"{name}1", affinity=NEW_PREFIX_MARK + "key", avoid=others) == name
        assert await fleet.replica_of(f"{name}2", affinity=NEXT_TURN_MARK + "key") == name


async def test_a_replica_that_serve_drops_finishes_its_calls_and_gets_no_more(fleet):
    await fleet.add("old")
    answer = await fleet.pool.send(call_named("long"))
    await answer.next_frame()
    await fleet.add("new")
    fleet.list_only("new")
    draining = asyncio.create_task(fleet.servers["old"].drain())
    assert {await fleet.replica_of(str(number)) for number in range(5)} == {"new"}
    fleet.replicas["old"].release("long")
    assert (await answer.next_frame()).last
    await draining
    await until(lambda: fleet.pool._replicas.keys() == {"new"})


async def test_a_silent_replica_is_hung_up_on_only_once_serve_has_dropped_it(fleet):
    await fleet.add("a")
    answer = await fleet.pool.send(call_named("id"))
    await answer.next_frame()
    fleet.servers["a"]._heartbeat.cancel()
    for _ in range(2 * SILENT_TICKS):
        fleet.pool.tick()
    assert await fleet.replica_of("another") == "a"
    fleet.list_only()
    for _ in range(2 * SILENT_TICKS):
        fleet.pool.tick()
    with pytest.raises(ReplicaLostError):
        await answer.next_frame()


async def test_a_cut_connection_is_made_again(fleet):
    await fleet.add("a")
    answer = await fleet.pool.send(call_named("cut"))
    await answer.next_frame()
    for ingress in fleet.servers["a"]._ingresses:
        ingress.connection.close()
    with pytest.raises(ReplicaLostError):
        await answer.next_frame()
    assert await fleet.replica_of() == "a"


async def test_a_replica_that_long_cannot_be_reached_is_named(fleet):
    await fleet.add("a")
    fleet.servers["a"].close()
    await until(lambda: not fleet.pool.has_a_replica)
    assert fleet.pool.why_unreachable is None
    for _ in range(60):
        fleet.pool.tick()
    assert f"127.0.0.1:{fleet.servers['a'].address.port} does not answer" in fleet.pool.why_unreachable


def test_a_large_fleets_keys_spread_and_a_new_replica_displaces_only_one_of_a_shortlist():
    names = [f"replica-{number}" for number in range(100)]
    before, after = ReplicaRing(names), ReplicaRing(["new", *reversed(names)])
    keys = [str(number) for number in range(2000)]
    assert all(after.shortlist(key) - before.shortlist(key) <= {"new"} for key in keys)
    appearances = Counter(name for key in keys for name in before.shortlist(key))
    even = len(keys) * SHORTLIST_LENGTH / len(names)
    assert all(0.6 * even < appearances[name] < 1.4 * even for name in names)
