"""An engine's actor, with no Ray around it: its background tasks, and its turns on a shared GPU."""

import asyncio
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from nemoserve import background, convert
from nemoserve.config import ModelArgs
from nemoserve.engine.options import EngineSpec
from nemoserve.errors import EngineStartError
from nemoserve_ray.model import actor_process, engine_actor, group_nodes
from nemoserve_ray.model.engine_actor import EngineActor
from tests.support.fake_engine import FakeEngine
from tests.support.references import ATLAS

PATIENCE_S = 60


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return EngineSpec(convert(ATLAS.path, tmp_path_factory.mktemp("atlas")), {}, {})


@pytest.fixture
def make_actor(tmp_path, monkeypatch):
    """Makes actors in this process, with no Ray around them."""

    def log_to_file(name):
        log = tmp_path / f"{name}.log"
        log.touch()
        return log

    async def nothing(*_):
        return []

    monkeypatch.setattr(background, "RESTART_DELAY_S", 0)
    monkeypatch.setattr(actor_process, "log_to_file", log_to_file)
    monkeypatch.setattr(actor_process, "prepare_environment", lambda threads: None)
    monkeypatch.setattr(group_nodes, "require_folder_on_every_node", nothing)
    monkeypatch.setattr(engine_actor, "Janitor", lambda: SimpleNamespace(finish_startup=lambda: None))
    return lambda name, **args: EngineActor(ModelArgs(checkpoint="unused", **args), "cuda", name)


async def start_fake(spec, name):
    return FakeEngine()


@pytest.mark.parametrize(
    ("owner", "method"),
    [(engine_actor.Watchdog, "wait_for_fault"), (engine_actor.RequestHandler, "free_idle_adapters")],
    ids=["watchdog", "sweeper"],
)
async def test_an_engines_tasks_outlive_their_own_failures(make_actor, spec, monkeypatch, owner, method):
    calls, called_again = [], asyncio.Event()

    async def fail_once(self):
        calls.append(self)
        if len(calls) == 1:
            raise RuntimeError("broken")
        called_again.set()
        await asyncio.Event().wait()

    monkeypatch.setattr(engine_actor, "_IDLE_ADAPTER_INTERVAL_S", 0.01)
    monkeypatch.setattr(owner, method, fail_once)
    actor = make_actor("only")
    await actor.start_engine(spec, "model", start_fake)
    await asyncio.wait_for(called_again.wait(), PATIENCE_S)
    await actor.stop_engine()


async def test_engines_on_one_gpu_start_and_stop_in_turn_and_other_gpus_do_not_wait(make_actor, spec, monkeypatch):
    events, first_is_starting, may_finish = [], asyncio.Event(), asyncio.Event()

    class Noting(FakeEngine):
        async def close(self):
            events.append("a neighbour stops")

    async def start(spec, name):
        events.append(f"{name} starts")
        if name == "first":
            first_is_starting.set()
            await may_finish.wait()
            events.append("first is up")
        return Noting()

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    old, first, second, elsewhere = (make_actor(name, gpu_fraction=0.3) for name in "abcd")
    await old.start_engine(spec, "old", start_fake)
    old.engine = Noting()
    tasks = [asyncio.create_task(first.start_engine(spec, "first", start))]
    await first_is_starting.wait()
    tasks += [asyncio.create_task(second.start_engine(spec, "second", start)), asyncio.create_task(old.stop_engine())]
    await asyncio.sleep(0)  # Both have now asked for their turn on GPU 0.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    await asyncio.wait_for(elsewhere.start_engine(spec, "elsewhere", start), PATIENCE_S)
    may_finish.set()
    await asyncio.wait_for(asyncio.gather(*tasks), PATIENCE_S)
    assert events[:3] == ["first starts", "elsewhere starts", "first is up"]
    assert sorted(events[3:]) == ["a neighbour stops", "second starts"]
    for actor in (first, second, elsewhere):
        await actor.stop_engine()


async def test_a_start_that_a_killed_neighbour_disturbed_is_made_again(make_actor, spec, tmp_path):
    worker_source = Path(find_spec("vllm").origin).with_name("v1").joinpath("worker/gpu_worker.py").read_text()
    assert '"Error in memory profiling. "' in worker_source
    causes = ["AssertionError: Error in memory profiling. Initial free memory 1 GiB", "ValueError: a real fault"]

    async def start(spec, name):
        with open(tmp_path / "only.log", "a") as log:  # noqa: ASYNC230
            print(causes.pop(0), file=log)
        raise RuntimeError("Engine core initialization failed. See root cause above.")

    with pytest.raises(EngineStartError, match="a real fault"):
        await make_actor("only", gpu_fraction=0.5).start_engine(spec, "model", start)
