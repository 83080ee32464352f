"""What lies around an engine in its actor: background tasks, turns on a shared GPU, and a disk that stalls."""

import asyncio
import logging
import os
import threading
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from nemoserve import background, convert, versions
from nemoserve.adapters.base import AdapterBase
from nemoserve.adapters.peft import PROMPT_FILE
from nemoserve.background import keep_running
from nemoserve.config import ModelArgs
from nemoserve.engine.options import EngineSpec
from nemoserve.engine.requests.adapters import Adapters
from nemoserve.engine.vllm_internals.standby import start_engine
from nemoserve.errors import ConfigError, EngineStartError
from nemoserve.protocol.calls import AdapterRef
from nemoserve_ray.model import actor_process, supervised_engine
from nemoserve_ray.model.supervised_engine import HostedEngine
from tests.support.fake_engine import FakeBackend
from tests.support.references import ATLAS

PATIENCE_S = 60


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return EngineSpec(convert(ATLAS.path, tmp_path_factory.mktemp("atlas")), {}, {})


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Makes hosted engines in this process, with no Ray around them."""

    def log_to_file(name):
        (log := tmp_path / f"{name}.log").touch()
        return log

    async def nothing(*_):
        return []

    monkeypatch.setattr(background, "RESTART_DELAY_S", 0)
    monkeypatch.setattr(actor_process, "log_to_file", log_to_file)
    monkeypatch.setattr(actor_process, "prepare_environment", lambda threads: None)
    monkeypatch.setattr(actor_process, "require_folder_on_every_node", nothing)
    monkeypatch.setattr(supervised_engine, "Janitor", lambda: SimpleNamespace(settle=lambda: None))
    return lambda name, **args: HostedEngine(ModelArgs(checkpoint="unused", **args), "cuda", name, print)


async def start_fake(spec, name):
    return FakeBackend()


@pytest.mark.parametrize("failure", [RuntimeError("broken"), asyncio.CancelledError()], ids=["error", "cancellation"])
async def test_a_background_task_that_fails_is_logged_and_started_again(failure, caplog, monkeypatch):
    monkeypatch.setattr(background, "RESTART_DELAY_S", 0)
    failures, running_again = [failure], asyncio.Event()

    async def work():
        if failures:
            raise failures.pop()
        running_again.set()
        await asyncio.Event().wait()

    task = keep_running(work, "counts sheep", logging.getLogger(__name__))
    await asyncio.wait_for(running_again.wait(), PATIENCE_S)
    assert "The task that counts sheep failed" in caplog.text
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@pytest.mark.parametrize(
    ("owner", "method"),
    [(supervised_engine.Watchdog, "wait_for_fault"), (supervised_engine.RunningModel, "free_idle_adapters")],
    ids=["watchdog", "sweeper"],
)
async def test_an_engines_tasks_outlive_their_own_failures(host, spec, monkeypatch, owner, method):
    calls, called_again = [], asyncio.Event()

    async def fail_once(self):
        calls.append(self)
        if len(calls) == 1:
            raise RuntimeError("broken")
        called_again.set()
        await asyncio.Event().wait()

    monkeypatch.setattr(supervised_engine, "_SWEEP_INTERVAL_S", 0.01)
    monkeypatch.setattr(owner, method, fail_once)
    engine = host("only")
    await engine.start(spec, "model", start_fake)
    await asyncio.wait_for(called_again.wait(), PATIENCE_S)
    await engine.close()


async def test_engines_on_one_gpu_start_and_stop_in_turn_and_other_gpus_do_not_wait(host, spec, monkeypatch):
    events, first_is_starting, may_finish = [], asyncio.Event(), asyncio.Event()

    class Noting(FakeBackend):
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
    old, first, second, elsewhere = (host(name, gpu_fraction=0.3) for name in "abcd")
    await old.start(spec, "old", start_fake)
    old.backend = Noting()
    tasks = [asyncio.create_task(first.start(spec, "first", start))]
    await first_is_starting.wait()
    tasks += [asyncio.create_task(second.start(spec, "second", start)), asyncio.create_task(old.close())]
    await asyncio.sleep(0)  # Both have now asked for their turn on GPU 0.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    await asyncio.wait_for(elsewhere.start(spec, "elsewhere", start), PATIENCE_S)
    may_finish.set()
    await asyncio.wait_for(asyncio.gather(*tasks), PATIENCE_S)
    assert events[:3] == ["first starts", "elsewhere starts", "first is up"]
    assert sorted(events[3:]) == ["a neighbour stops", "second starts"]
    for engine in (first, second, elsewhere):
        await engine.close()


async def test_a_start_that_a_killed_neighbour_disturbed_is_made_again(host, spec, tmp_path):
    worker_source = Path(find_spec("vllm").origin).with_name("v1").joinpath("worker/gpu_worker.py").read_text()
    assert '"Error in memory profiling. "' in worker_source
    causes = ["AssertionError: Error in memory profiling. Initial free memory 1 GiB", "ValueError: a real fault"]

    async def start(spec, name):
        with open(tmp_path / "only.log", "a") as log:  # noqa: ASYNC230
            print(causes.pop(0), file=log)
        raise RuntimeError("Engine core initialization failed. See root cause above.")

    with pytest.raises(EngineStartError, match="a real fault"):
        await host("only", gpu_fraction=0.5).start(spec, "model", start)


async def test_a_cold_adapter_on_a_stalled_disk_does_not_block_the_loop(spec, tmp_path):
    os.mkfifo(stalled := tmp_path / PROMPT_FILE)  # Reading it waits for a writer.
    loop_went_on, was_blocked = threading.Event(), []

    def write_once_the_loop_goes_on():
        was_blocked.append(not loop_went_on.wait(PATIENCE_S / 6))
        stalled.write_text('{"format_version": 1, "chat_template": null, "add_bos": null, "stops": []}')

    adapters = Adapters(FakeBackend(), EngineSpec(spec.folder, {"max_loras": 1, "max_cpu_loras": 2}, {}))
    adapter = AdapterRef("model:cold", "version", str(tmp_path), AdapterBase.from_folder(spec.folder).fingerprint)
    threading.Thread(target=write_once_the_loop_goes_on).start()
    asyncio.get_running_loop().call_soon(loop_went_on.set)
    async with adapters.hold(adapter, {}):
        assert was_blocked == [False]


def test_an_engine_names_both_releases_before_it_loads_another_vllm(spec, monkeypatch):
    monkeypatch.setattr(versions, "version_of", {"nemoserve": "1", "ray": "2.61.0", "vllm": "0.33.1"}.get)
    with pytest.raises(ConfigError, match=r"vLLM 0\.32\.0, but 0\.33\.1 is installed"):
        start_engine(spec, "model")
