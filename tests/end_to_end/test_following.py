"""A model follows a training run, on real vLLM."""

import os
import signal

import pytest
import torch
from playwright.sync_api import expect, sync_playwright

from nemoserve.config import ADMIN_KEYS
from nemoserve.conversion.caches import open_cache
from nemoserve_ray.model import version_notes
from tests.end_to_end.following import (
    ADMIN_KEY,
    AS_ADMIN,
    PROMPT_IDS,
    ask,
    following,
    streaming_load,
    versions,
    wait_for_state,
)
from tests.support.programs import program
from tests.support.ray_cluster import wait_for, wait_until_ended
from tests.support.references import LORA, run_cli
from tests.support.training_runs import Trainer, overflowing, step_of_version, with_nan

slow = pytest.mark.slow
PHONE = {"width": 360, "height": 740}


@pytest.fixture(scope="module")
def own_environment(own_environment):
    os.environ[ADMIN_KEYS] = ADMIN_KEY


@pytest.fixture(scope="module", autouse=True)
def node(cluster):
    cluster.add_node(num_cpus=4, num_gpus=0)


@pytest.fixture
def trainer(cluster, tmp_path):
    if cluster.applications:
        cluster.remove_models()
    trainer = Trainer(tmp_path)
    trainer.save(0)
    return trainer


def log_of(replica):
    """Its name has the replica's id, by which replicas take their turns."""
    return os.readlink(f"/proc/{replica.pid}/fd/1")


def replica_told_to_take(step):
    order = version_notes.read_bulletin("run").order
    return order.replica if order and step_of_version(order.version) == step else None


def wait_for_answer(answers, step):
    seen = len(answers)
    wait_for(lambda: any(answer.step == step for answer in answers[seen:]), lambda: answers[-1:])


def assert_has_the_log_probabilities_of(cluster, trainer, step):
    response = cluster.complete("run", PROMPT_IDS, max_tokens=16, logprobs=0, return_token_ids=True, ignore_eos=True)
    assert step_of_version(response.headers["X-Model-Version"]) == step
    (choice,) = response.json()["choices"]
    expected = trainer.log_probabilities(step, PROMPT_IDS, choice["token_ids"]).max(-1).values
    torch.testing.assert_close(torch.tensor(choice["logprobs"]["token_logprobs"]), expected, atol=1e-3, rtol=0)


def test_a_run_is_followed_under_load_through_bad_saves_a_kill_and_a_rollback(cluster, trainer, tmp_path, capsys):
    cache = tmp_path / "cache"
    cluster.deploy(run=following(trainer, cache_dir=str(cache), autoscaling={"min_replicas": 2}))
    cluster.wait_for_replicas("run", 2)
    first_replicas = cluster.replicas("run")

    with streaming_load(cluster, "run", clients=6) as answers:
        wait_for_answer(answers, 0)
        trainer.save(10)
        wait_for_state(cluster, "run", 10, "serving")
        wait_for_answer(answers, 10)
        trainer.leave_half_written(20)
        trainer.save(30, with_nan)
        assert "NaN" in wait_for_state(cluster, "run", 30, "refused")["error"]
        trainer.save(35, overflowing)
        assert "probe" in wait_for_state(cluster, "run", 35, "refused")["error"]
        assert cluster.replicas("run") == first_replicas

        # The replica that swaps last is frozen amid its streams, and then killed: only it had their version.
        victim = max(first_replicas, key=log_of)
        trainer.save(40)
        wait_for(lambda: replica_told_to_take(40))
        victim.send_signal(signal.SIGSTOP)
        wait_for(lambda: version_notes.read_bulletin("run").record.start_version.step == 40)
        victim.kill()
        wait_for_state(cluster, "run", 40, "serving")
        wait_for_answer(answers, 40)

        trainer.delete(10)
        status, printed = run_cli(capsys, "rollback", "run", "--url", cluster.url)
        assert status == 0, printed
        assert "serving, pinned" in printed
        assert ask(cluster, "run").step == 10
        trainer.save(50)
        wait_for_state(cluster, "run", 50, "ready")
        wait_until_ended([victim])
        cluster.wait_for_replicas("run", 2)
        wait_for_answer(answers, 10)

    assert {answer.step for answer in answers} == {0, 10, 40}
    for step, token_ids in set(answers):
        assert trainer.is_greedy_answer(step, PROMPT_IDS, list(token_ids)), step
        assert not trainer.is_greedy_answer(50, PROMPT_IDS, list(token_ids))
    assert {ask(cluster, "run").step for _ in range(8)} == {10}
    assert versions(cluster, "run").keys() == {10, 30, 35, 40, 50}  # `keep` has dropped step 0, but not the pinned.

    assert run_cli(capsys, "pin", "run", "--off", "--url", cluster.url)[0] == 0
    assert_has_the_log_probabilities_of(cluster, trainer, 50)
    assert cluster.wait_until("run", lambda model: model["step"] == 50)["checkpoint"] == str(trainer.path(50))
    wait_for(lambda: len(open_cache(str(cache)).entries()) == 2, open_cache(str(cache)).entries)


@slow
@pytest.mark.parametrize("layout", [{}, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}], ids=str)
def test_a_swap_gives_exactly_the_new_model_and_adapters_stay(cluster, trainer, layout):
    cluster.deploy(run=following(trainer, adapters={"lora": str(LORA.path)}, **layout))
    cluster.assert_greedy("run:lora", LORA)
    assert_has_the_log_probabilities_of(cluster, trainer, 0)
    trainer.save(1)
    wait_for_state(cluster, "run", 1, "serving")
    assert_has_the_log_probabilities_of(cluster, trainer, 1)
    adapted = ask(cluster, "run:lora")
    assert adapted.step == 1
    assert adapted != ask(cluster, "run")
    assert cluster.http.post("/v1/models/run/rollback").status_code == 401
    assert cluster.http.post("/v1/models/run/rollback", headers=AS_ADMIN).status_code == 200
    cluster.assert_greedy("run:lora", LORA)


@slow
def test_a_failed_swap_replaces_the_replica_and_stops_the_rollout(cluster, trainer, tmp_path):
    cluster.deploy(run=following(trainer, cache_dir=str(tmp_path / "cache")))
    first = wait_for_state(cluster, "run", 0, "serving")["version"]
    cluster.wait_for_replicas("run", 1)
    (replica,) = cluster.replicas("run")
    cluster.http.put("/v1/models/run/pin", json={"version": first}, headers=AS_ADMIN)
    trainer.save(1)
    second = wait_for_state(cluster, "run", 1, "ready")["version"]
    (shard,) = version_notes.read_bulletin("run").locations[second].folder.glob("*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-100])
    cluster.http.delete("/v1/models/run/pin", headers=AS_ADMIN)
    assert "failed to load" in wait_for_state(cluster, "run", 1, "refused")["error"]
    wait_until_ended([replica])
    assert_has_the_log_probabilities_of(cluster, trainer, 0)


@slow
def test_a_pin_outlives_the_converter_the_service_and_the_first_folder(cluster, trainer, tmp_path):
    model = following(trainer, cache_dir=str(tmp_path / "cache"), adapters={"lora": str(LORA.path)})
    cluster.deploy(run=model)
    cluster.wait_for_replicas("run", 1)
    first_folder = next(iter(version_notes.read_bulletin("run").locations.values())).folder
    for step in (1, 2, 3):
        trainer.save(step)
        wait_for_state(cluster, "run", step, "serving")
    wait_for(lambda: not first_folder.exists())
    # vLLM reads some things only when they are first needed.
    assert cluster.complete("run", "a", structured_outputs={"regex": "[ab]{3}"}).status_code == 200
    assert ask(cluster, "run:lora").step == 3
    cluster.http.post("/v1/models/run/rollback", headers=AS_ADMIN)

    cluster.processes("ray::ServeReplica:run:Converter")[0].kill()
    trainer.save(4)
    wait_for_state(cluster, "run", 4, "ready")
    assert ask(cluster, "run:lora").step == 2

    cluster.remove_models()
    trainer.delete(2)
    cluster.deploy(run=model)
    assert_has_the_log_probabilities_of(cluster, trainer, 2)
    assert versions(cluster, "run")[2]["pinned"]


@slow
def test_a_model_at_zero_replicas_wakes_on_the_newest_and_aliases_change_under_load(cluster, trainer, tmp_path):
    cluster.deploy(
        run=following(trainer, autoscaling={"min_replicas": 0}), ingress={"args": {"aliases": {"a/b": "run"}}}
    )
    cluster.wait_for_phase("run", "idle")
    trainer.save(1)
    wait_for_state(cluster, "run", 1, "rolling_out")
    assert ask(cluster, "a/b").step == 1
    replicas = cluster.replicas("run")

    with streaming_load(cluster, "a/b", clients=3):
        cluster.deploy(keep=True, ingress={"args": {"aliases": {"a/b": {"run": 1}, "prod": "a/b"}}})
        wait_for(lambda: len(cluster.processes("ray::ServeReplica:nemoserve:")) == 1 and has_alias(cluster, "prod"))
    assert cluster.replicas("run") == replicas

    trainer.save(2, with_nan)
    wait_for_state(cluster, "run", 2, "refused")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium")).new_page(viewport=PHONE)
        expect.set_options(timeout=120_000)
        page.goto(cluster.url)
        expect(page.locator("#versions td:nth-child(2)")).to_have_text(["refused", "serving", "ready"])
        expect(page.locator("#models")).to_contain_text(trainer.path(1).name)
        page.locator("#choice").select_option("prod")
        page.locator("#other").select_option("run")
        page.locator("#kind").select_option("a completion")
        page.get_by_role("button", name="Ask").click()
        expect(page.locator("h3 small")).to_contain_text(["from run, version 1-"] * 2)
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        page.screenshot(path=tmp_path / "phone.png", full_page=True)


def has_alias(cluster, alias):
    return alias in cluster.http.get("/status").json()["aliases"]
