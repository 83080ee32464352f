"""The pool that loads and evicts an engine's adapters, on a fake engine with a fake clock."""

import asyncio

import pytest

from nemoserve.engine.adapter_pool import OVERTAKING_LIMIT_S, UNLOAD_AFTER_IDLE_S, AdapterPool


class FakeEngine:
    """It records what its pool loads. The adapter "broken" fails to load."""

    def __init__(self, slots, capacity):
        self.now = 0
        self.load_history = []
        self.loaded = set()
        self.pool = AdapterPool(self, slots, capacity, lambda: self.now)

    async def load_adapter(self, version, folder):
        await asyncio.sleep(0)
        if version == "broken":
            raise ValueError(version)
        self.load_history.append(version)
        self.loaded.add(version)

    async def unload_adapter(self, version):
        self.loaded.remove(version)

    async def request(self, version):
        """Runs one short request, and returns whether its adapter was loaded already."""
        async with self.pool.hold(version, None) as was_loaded:
            assert version in self.loaded
            return was_loaded


async def let_other_tasks_run(loop_turns=20):
    for _ in range(loop_turns):
        await asyncio.sleep(0)


async def test_requests_at_once_load_their_adapter_once():
    engine = FakeEngine(slots=2, capacity=3)
    await asyncio.gather(*(engine.request("a") for _ in range(5)))
    assert engine.load_history == ["a"]


async def test_a_full_pool_evicts_the_least_recently_used_idle_adapter():
    engine = FakeEngine(slots=2, capacity=3)
    async with engine.pool.hold("busy", None):
        was_loaded = [await engine.request(version) for version in ["a", "b", "a", "c", "a"]]
        assert was_loaded == [False, False, True, False, True]
        assert engine.load_history == ["busy", "a", "b", "c"]
        assert engine.loaded == {"busy", "a", "c"}


async def test_idle_adapters_are_unloaded_and_one_in_use_stays():
    engine = FakeEngine(slots=2, capacity=3)
    async with engine.pool.hold("busy", None):
        await engine.request("a")
        await engine.request("b")
        engine.now = UNLOAD_AFTER_IDLE_S
        await engine.pool.free_idle()
        assert engine.loaded == {"busy"}


async def test_an_adapter_that_fails_to_load_evicts_nothing_and_keeps_no_slot():
    engine = FakeEngine(slots=1, capacity=1)
    await engine.request("good")
    with pytest.raises(ValueError, match="broken"):
        await engine.request("broken")
    assert await engine.request("good"), "the good adapter had to be loaded again"


async def test_a_load_that_fails_after_its_client_left_is_logged(caplog):
    leaving = asyncio.create_task(FakeEngine(slots=1, capacity=1).request("broken"))
    await asyncio.sleep(0)
    leaving.cancel()
    await let_other_tasks_run()
    assert "The adapter broken could not be loaded" in caplog.text


async def test_a_cold_adapter_is_not_starved_by_a_hot_one():
    engine = FakeEngine(slots=1, capacity=2)
    async with engine.pool.hold("hot", None):
        cold = asyncio.create_task(engine.request("cold"))
        await let_other_tasks_run()
        assert await engine.request("hot")  # For a while, batching it in is the better use of the engine.

        engine.now = OVERTAKING_LIMIT_S
        later_hot = asyncio.create_task(engine.request("hot"))
        await let_other_tasks_run()
        assert not cold.done(), "it ran although the only slot was taken"
        assert not later_hot.done(), "it overtook a request that had waited long enough"
    first_done, _ = await asyncio.wait([cold, later_hot], return_when=asyncio.FIRST_COMPLETED)
    assert cold in first_done
    await later_hot


@pytest.mark.parametrize("loop_turns", range(8))
async def test_a_client_that_leaves_at_any_moment_keeps_no_slot(loop_turns):
    engine = FakeEngine(slots=1, capacity=1)
    staying = asyncio.create_task(engine.request("a"))
    leaving = asyncio.create_task(engine.request("b"))
    await let_other_tasks_run(loop_turns)
    leaving.cancel()
    await asyncio.gather(staying, leaving, return_exceptions=True)
    await engine.request("c")
    await let_other_tasks_run()
    assert engine.loaded == {"c"}
