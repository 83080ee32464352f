"""A replica's pool of adapters, and the feed that keeps every ingress in step."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from nemoserve.adapters.views import AdapterView, State
from nemoserve.engine.adapter_pool import IDLE_S, PATIENCE_S, AdapterPool
from nemoserve_ray.model import adapter_feed
from nemoserve_ray.model.adapter_feed import AdapterFeed


class Engine:
    def __init__(self, slots, capacity):
        self.now = 0
        self.loads = []
        self.loaded = set()
        self.pool = AdapterPool(self, slots, capacity, lambda: self.now)

    async def load_adapter(self, version, folder):
        await asyncio.sleep(0)
        if version == "broken":
            raise ValueError(version)
        self.loads.append(version)
        self.loaded.add(version)

    async def unload_adapter(self, version):
        self.loaded.remove(version)

    async def use(self, version):
        async with self.pool.hold(version, None) as hit:
            assert version in self.loaded
            return hit


async def until_quiet():
    for _ in range(20):
        await asyncio.sleep(0)


async def test_an_adapter_is_loaded_once_and_the_least_recent_idle_one_goes():
    engine = Engine(slots=2, capacity=3)
    async with engine.pool.hold("busy", None):
        await asyncio.gather(*(engine.use("a") for _ in range(5)))
        assert [await engine.use(version) for version in "baca"] == [False, True, False, True]
        assert (engine.loads, engine.loaded) == (["busy", "a", "b", "c"], {"busy", "a", "c"})
        engine.now = IDLE_S
        await engine.pool.free_idle()
        assert engine.loaded == {"busy"}


async def test_one_that_fails_to_load_evicts_nothing_and_keeps_no_slot():
    engine = Engine(slots=1, capacity=1)
    await engine.use("good")
    with pytest.raises(ValueError, match="broken"):
        await engine.use("broken")
    assert await engine.use("good")


async def test_a_load_that_fails_after_its_client_left_is_logged(caplog):
    leaving = asyncio.create_task(Engine(slots=1, capacity=1).use("broken"))
    await asyncio.sleep(0)
    leaving.cancel()
    await until_quiet()
    assert "The adapter broken could not be loaded" in caplog.text


async def test_a_cold_adapter_is_not_starved_by_a_hot_one():
    engine = Engine(slots=1, capacity=2)
    async with AsyncExitStack() as running:
        await running.enter_async_context(engine.pool.hold("hot", None))
        cold = asyncio.create_task(engine.use("cold"))
        await until_quiet()
        assert await engine.use("hot")  # For a while, batching it in is the better use of the engine.
        engine.now = PATIENCE_S
        later = asyncio.create_task(engine.use("hot"))
        await until_quiet()
        assert (cold.done(), later.done()) == (False, False)
    done, _ = await asyncio.wait([cold, later], return_when=asyncio.FIRST_COMPLETED)
    assert cold in done
    await later


@pytest.mark.parametrize("turns", range(8))
async def test_a_client_that_leaves_at_any_moment_keeps_no_slot(turns):
    engine = Engine(slots=1, capacity=1)
    first, leaving = asyncio.create_task(engine.use("a")), asyncio.create_task(engine.use("b"))
    for _ in range(turns):
        await asyncio.sleep(0)
    leaving.cancel()
    await asyncio.gather(first, leaving, return_exceptions=True)
    await engine.use("c")
    await until_quiet()
    assert engine.loaded == {"c"}


async def test_a_change_counts_as_served_only_once_every_ingress_has_it(monkeypatch):
    monkeypatch.setattr(adapter_feed, "POLL_S", 0)  # No earlier Converter is waited for, and no poll waits.
    monkeypatch.setattr(adapter_feed, "GONE_AFTER_S", 10**6)
    feed = AdapterFeed("base", "/versions")
    old = [(await feed.next_snapshot(ingress, None, [])).revision for ingress in "ab"]
    feed.publish({"x": AdapterView(State.READY, "v2")})
    heard = asyncio.create_task(feed.until_heard())
    new = [await feed.next_snapshot(ingress, revision, ["v1"]) for ingress, revision in zip("ab", old, strict=True)]
    await feed.next_snapshot("a", new[0].revision, [])
    await until_quiet()
    assert (heard.done(), feed.versions_in_use()) == (False, {"v1"})
    await feed.next_snapshot("b", new[1].revision, [])
    await heard
