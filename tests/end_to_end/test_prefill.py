"""Prompts are computed on one real engine and answered on another. transformers says what the answers must be."""

import asyncio
import itertools
import json
import random
import re
import shutil
import signal
import socket
from contextlib import closing, contextmanager
from functools import partial

import httpx
import orjson
import psutil
import pytest
import torch
from playwright.sync_api import expect, sync_playwright

from nemoserve.protocol.calls import Call
from nemoserve.protocol.prefill import ORPHANED_BLOCKS_LAST_S, PREFILL_PATH
from nemoserve_ray.model.deployment_info import PREFILLER, REPLICA
from tests.support.channels import all_frames, connected
from tests.support.load import steady_load
from tests.support.programs import program
from tests.support.ray_cluster import events, janitors_of, kill_all, listening, titled, wait_for, wait_until_ended
from tests.support.references import ATLAS, LORA, LORA_TP2, ZARR, Reference, run_cli
from tests.support.training_runs import Trainer, step_of_version
from tests.support.transformers_answers import Judge

slow = pytest.mark.slow
LONG_TOKENS = 200  # A block of the cache has 128.
PREFILL = {"min_prompt_tokens": 100}
SCORED = {"max_tokens": 8, "logprobs": 0, "return_token_ids": True, "ignore_eos": True}
_INCIDENTAL_FIELDS = ("id", "item_id", "created", "created_at", "model", "system_fingerprint", "sequence_number")
_seeds = itertools.count()


@pytest.fixture(scope="module", autouse=True)
def node(cluster):
    cluster.add_node(num_cpus=4, num_gpus=0)


def deploy(cluster, environment=None, **args):
    if cluster.applications:
        cluster.remove_models()
    cluster.deploy(
        environment=environment, split={"checkpoint": str(ZARR.path), "dtype": "float32", "prefill": PREFILL} | args
    )
    cluster.wait_for_replicas("split", 1)


def checkpoint_args(reference):
    return {"checkpoint": str(reference.path), "tokenizer": reference.tokenizer and str(reference.tokenizer)}


def new_prompt(tokens=LONG_TOKENS):
    return random.Random(next(_seeds)).choices(range(10, 200), k=tokens)


def prefill_status(cluster):
    return cluster.models()["split"]["prefill"]


def prefillers(cluster):
    return cluster.processes("ray::ServeReplica:split:Prefiller")


def complete(cluster, prompt, model="split", **fields):
    response = cluster.complete(model, prompt, **SCORED | fields)
    assert response.status_code == 200, response.text
    return response


def wait_until_blocks_move(cluster):
    before = prefill_status(cluster)["prefilled"]
    wait_for(lambda: complete(cluster, new_prompt()) and prefill_status(cluster)["prefilled"] > before, cluster.models)


def assert_exact(response, prompt, logits_of):
    for choice in response.json()["choices"]:
        scores = logits_of(prompt + choice["token_ids"])[len(prompt) - 1 : -1].log_softmax(-1)
        got = torch.tensor(choice["logprobs"]["token_logprobs"])
        torch.testing.assert_close(got, scores.max(-1).values, atol=1e-3, rtol=0)


def is_exact(response, prompt, logits_of):
    try:
        assert_exact(response, prompt, logits_of)
    except AssertionError:
        return False
    return True


@contextmanager
def moving(cluster, tokens):
    before = prefill_status(cluster)["prefilled_tokens"]
    yield
    assert prefill_status(cluster)["prefilled_tokens"] - before == tokens


def wait_until_no_blocks_are_held(cluster, timeout=120):
    def usage():
        return [
            cluster.behind_ingress("split", "stats", deployment=name).kv_cache_usage for name in (REPLICA, PREFILLER)
        ]

    wait_for(lambda: not any(usage()), usage, timeout)


def long_prompts(cluster, model="split"):
    """Steady load whose results are each prompt and its response."""

    def ask():
        prompt = new_prompt()
        return prompt, complete(cluster, prompt, model)

    return steady_load(ask, clients=4)


def wait_for_more(answered, count=20):
    seen = len(answered)
    wait_for(lambda: len(answered) >= seen + count)


def test_blocks_move_and_the_answers_are_exact_for_the_base_and_an_adapter(cluster, tmp_path):
    deploy(cluster, adapters={"lora": str(LORA.path)}, engine={"enable_prompt_tokens_details": True})
    base, adapted = Judge(ZARR, tmp_path / "base"), Judge(ZARR, tmp_path / "lora", LORA)
    wait_until_blocks_move(cluster)

    prompt = new_prompt()
    for model, judge in (("split", base), ("split:lora", adapted)):
        with moving(cluster, LONG_TOKENS):
            response = complete(cluster, prompt, model)
        assert_exact(response, prompt, judge.logits)
        usage = response.json()["usage"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (LONG_TOKENS, 8)
        assert not (usage["prompt_tokens_details"] or {}).get("cached_tokens")
        assert response.json()["kv_transfer_params"] is None

    longer = prompt[:128] + new_prompt(110)
    with moving(cluster, 110):  # The decoder has the first block.
        assert_exact(complete(cluster, longer), longer, base.logits)

    short, twice = new_prompt(99), new_prompt()
    with moving(cluster, 0):
        assert_exact(complete(cluster, prompt), prompt, base.logits)  # Too little of it is not cached.
        assert_exact(complete(cluster, short), short, base.logits)
        assert len(complete(cluster, twice, n=2, temperature=1).json()["choices"]) == 2
        echoed = complete(cluster, new_prompt(), echo=True).json()["choices"][0]
        assert len(echoed["logprobs"]["token_logprobs"]) == LONG_TOKENS + 8

    with socket.create_server(("127.0.0.1", 0)) as bait:
        remote = {"remote_host": "127.0.0.1", "remote_port": bait.getsockname()[1], "remote_block_ids": [[1]]}
        params = {"do_remote_prefill": True, "remote_engine_id": "e", "remote_request_id": "r", "tp_size": 1} | remote
        assert_exact(complete(cluster, short, kv_transfer_params=params), short, base.logits)
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()

    engines = [core for process in cluster.processes("ray::ServeReplica:split") for core in titled(process, "VLLM::")]
    assert {host for host, _ in listening(*engines)} == {"127.0.0.1"}
    assert all(engine.cpu_affinity() == engine.parent().cpu_affinity() for engine in engines)
    wait_until_no_blocks_are_held(cluster)


@slow
def test_a_prefiller_that_is_killed_or_frozen_under_load_fails_no_request(cluster, tmp_path):
    deploy(cluster, prefill=PREFILL | {"max_wait_s": 3})
    judge = Judge(ZARR, tmp_path / "base")
    with long_prompts(cluster) as answered:
        wait_until_blocks_move(cluster)
        (decoder,), (prefiller,) = cluster.replicas("split"), prefillers(cluster)
        titled(prefiller, "VLLM::")[0].kill()
        wait_for(lambda: prefill_status(cluster)["not_prefilled"] > 20 and prefillers(cluster) != [prefiller])
        wait_until_blocks_move(cluster)

        (core,) = titled(prefillers(cluster)[-1], "VLLM::")
        core.send_signal(signal.SIGSTOP)
        try:
            wait_for_more(answered)
        finally:
            core.send_signal(signal.SIGCONT)
        wait_until_blocks_move(cluster)
    assert cluster.replicas("split") == [decoder]
    assert cluster.models()["split"]["retried"] == 0
    for prompt, response in answered:
        assert_exact(response, prompt, judge.logits)
    wait_until_no_blocks_are_held(cluster)


def cut_the_power(processes):
    """Their connections stay open and silent, and nothing cleans up after them."""
    kill_all(janitors_of(processes))
    for process in processes:
        process.suspend()
    threads = [psutil.Process(thread.id) for process in processes for thread in process.threads()]
    wait_for(lambda: all(thread.status() == psutil.STATUS_STOPPED for thread in threads))


def kill(processes):
    kill_all(processes)
    wait_until_ended(processes)


async def answer_despite(cluster, prompt, fault):
    """Play the ingress, and call `fault` once the prefiller has the blocks. Gives the answer and the tokens moved."""
    body = orjson.dumps({"model": "split", "prompt": prompt, "temperature": 0, **SCORED})
    decoder, prefiller = (cluster.channel_address("split", name) for name in (REPLICA, PREFILLER))
    async with connected(decoder) as to_decoder, connected(prefiller) as to_prefiller:
        questions = asyncio.Queue()
        answer = to_decoder.call(Call("/v1/completions", body, "id"))
        answer.on_question = questions.put_nowait
        question = await questions.get()
        with closing(to_prefiller.call(Call(PREFILL_PATH, orjson.dumps(list(question.prompt)), "id"))) as lease:
            location = (await lease.next_frame()).body
            fault()
            question.reply(location)
            frames = await all_frames(answer)
            return httpx.Response(200, content=frames[-1].body), await question.ended


@slow
@pytest.mark.parametrize("reference", [ZARR, Reference("nemo2-gemma2-two-eps")], ids=["full attention", "windows"])
def test_a_transfer_that_hangs_or_fails_is_computed_by_the_decoder(cluster, tmp_path, reference):
    deploy(cluster, {"UCX_TLS": "tcp,self"}, **checkpoint_args(reference))  # Else it reads a stopped process's memory.
    judge = Judge(reference, tmp_path / "base")
    wait_until_blocks_move(cluster)
    decoders = cluster.replicas("split")
    for fault, expected_tokens in ((lambda *_: None, LONG_TOKENS), (cut_the_power, 0), (kill, 0)):
        prefiller = prefillers(cluster)[-1]
        processes = [prefiller, *titled(prefiller, "VLLM::")]
        prompt = new_prompt()
        response, moved_tokens = asyncio.run(answer_despite(cluster, prompt, partial(fault, processes)))
        if fault is cut_the_power:
            kill(processes)
        assert moved_tokens == expected_tokens
        assert_exact(response, prompt, judge.logits)
        assert_exact(complete(cluster, prompt), prompt, judge.logits)  # From the decoder's prefix cache.
        wait_until_blocks_move(cluster)
    assert cluster.replicas("split") == decoders
    wait_until_no_blocks_are_held(cluster)


@slow
def test_requests_that_are_left_at_any_moment_leave_no_blocks_and_spoil_no_answer(cluster, tmp_path):
    deploy(cluster)
    wait_until_blocks_move(cluster)
    prompts = [new_prompt() for _ in range(150)]
    for index, prompt in enumerate(prompts):
        body = {"model": "split", "prompt": prompt, "max_tokens": 50, "stream": bool(index % 2)}
        try:
            cluster.http.post("/v1/completions", json=body, timeout=httpx.Timeout(60, read=0.0005 * (index + 1)))
        except httpx.ReadTimeout:
            continue
    wait_until_no_blocks_are_held(cluster, timeout=ORPHANED_BLOCKS_LAST_S / 2)
    judge = Judge(ZARR, tmp_path / "base")
    for prompt in prompts:
        assert_exact(complete(cluster, prompt), prompt, judge.logits)


@slow
def test_a_swap_of_weights_under_load_never_mixes_versions(cluster, tmp_path):
    trainer = Trainer(tmp_path)
    trainer.save(0)
    deploy(cluster, checkpoint=str(trainer.folder), follow={"every_s": 0.5})
    with long_prompts(cluster) as answered:
        wait_until_blocks_move(cluster)
        processes = cluster.processes("ray::ServeReplica:split")
        for step in (10, 20):
            trainer.save(step)
            cluster.wait_until("split", lambda model, step=step: model["step"] == step)
            wait_until_blocks_move(cluster)
            wait_for_more(answered)
        assert cluster.processes("ray::ServeReplica:split") == processes

        prefillers(cluster)[0].kill()  # The next one starts on another folder than the decoder did.
        wait_for(lambda: prefill_status(cluster)["replicas"]["running"] == 0)
        wait_until_blocks_move(cluster)
    steps = [step_of_version(response.headers["X-Model-Version"]) for _, response in answered]
    assert set(steps) == {0, 10, 20}
    for step, (prompt, response) in zip(steps, answered, strict=True):
        assert_exact(response, prompt, lambda ids, step=step: trainer.model_at(step)(torch.tensor([ids])).logits[0])


@slow
def test_an_adapter_that_is_replaced_under_load_never_mixes_versions(cluster, tmp_path):
    adapter_dir = tmp_path / "adapters"
    adapter_dir.mkdir()

    def replace_with(reference):
        before = version()
        shutil.copy(reference.path, tmp_path / "next")
        (tmp_path / "next").rename(adapter_dir / "tuned.nemo")
        wait_for(lambda: version() not in (None, before), cluster.models)

    def version():
        return cluster.http.get("/v1/models/split:tuned").json().get("version")

    deploy(cluster, adapter_dir=str(adapter_dir))
    replace_with(LORA)
    wait_until_blocks_move(cluster)
    not_prefilled = prefill_status(cluster)["not_prefilled"]
    with long_prompts(cluster, "split:tuned") as answered:
        for reference in (LORA_TP2, LORA, LORA_TP2):
            wait_for_more(answered)
            replace_with(reference)
        wait_for_more(answered)
    assert prefill_status(cluster)["not_prefilled"] == not_prefilled

    judges = {adapter.name: Judge(ZARR, tmp_path / adapter.name, adapter) for adapter in (LORA, LORA_TP2)}
    authors = [
        tuple(name for name, judge in judges.items() if is_exact(response, prompt, judge.logits))
        for prompt, response in answered
    ]
    assert set(authors) == {(LORA.name,), (LORA_TP2.name,)}
    assert authors[-1] == (LORA_TP2.name,)


def take_text(event):
    """Remove the piece of text from an event of any protocol, and return it."""
    delta = event["choices"][0]["delta"] if event.get("choices") else event.get("delta", {})
    if isinstance(delta, str):
        return event.pop("delta")
    return delta.pop("content", None) or delta.pop("text", "")


def joined_stream(body):
    """A stream's text, and its events without their text. How many tokens one event holds depends on timing."""
    received = [event for event in events(body.splitlines()) if event != "[DONE]"]
    text = "".join(map(take_text, received))
    return text, [event for event, _ in itertools.groupby(received)]


@slow
def test_every_protocol_gives_what_a_model_without_prefillers_gives(cluster):
    atlas = {"checkpoint": str(ATLAS.path), "engine": {"enable_prompt_tokens_details": True}}
    deploy(cluster, **atlas, prefill={"min_prompt_tokens": 1})
    cluster.deploy(keep=True, plain=atlas | {"dtype": "float32"})
    cluster.wait_for_replicas("plain", 1)
    wait_for(lambda: complete(cluster, new_prompt(8)) and prefill_status(cluster)["prefilled"], cluster.models)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    bodies = {
        "/v1/chat/completions": {"messages": messages},
        "/v1/messages": {"messages": messages, "max_tokens": 32},
        "/v1/responses": {"input": messages},
    }

    def ask(model, path, stream):
        body = bodies[path] | {"model": model, "temperature": 0, "stream": stream}
        response = cluster.http.post(path, json=body)
        assert response.status_code == 200, response.text
        text = re.sub(rf'"({"|".join(_INCIDENTAL_FIELDS)})": ?("[^"]*"|\d+)', r'"\1": 0', response.text)
        return joined_stream(text) if stream else json.loads(text)

    for path, stream in itertools.product(bodies, (False, True)):
        before = prefill_status(cluster)["prefilled"]
        answer = ask("split", path, stream)
        assert prefill_status(cluster)["prefilled"] == before + 1
        assert "Paris" in str(answer)
        assert answer == ask("plain", path, stream)


@slow
def test_prefillers_scale_from_zero_and_back(cluster):
    scaling = {"min_replicas": 0, "look_back_period_s": 2, "upscale_delay_s": 0, "downscale_delay_s": 30}
    deploy(cluster, prefill=PREFILL | {"autoscaling": scaling})
    complete(cluster, new_prompt(50))
    assert prefill_status(cluster)["replicas"]["target"] == 0
    wait_until_blocks_move(cluster)
    assert prefill_status(cluster)["not_prefilled"] > 0
    wait_for(lambda: not prefillers(cluster))
    assert cluster.models()["split"]["phase"] == "ready"


@slow
def test_waiting_tokens_add_a_prefiller_which_the_command_and_the_page_show(cluster, tmp_path, capsys):
    scaling = {"max_replicas": 2, "look_back_period_s": 2, "upscale_delay_s": 0}
    deploy(cluster, prefill=PREFILL | {"autoscaling": scaling, "target_prompt_tokens": 10})
    with long_prompts(cluster) as answered:
        cluster.wait_until("split", lambda model: model["prefill"]["replicas"]["running"] == 2)
        wait_for_more(answered)
    assert "1/1 +2/2 prefill" in run_cli(capsys, "status", "--url", cluster.url)[1]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium")).new_page()
        page.goto(cluster.url)
        expect(page.locator("#models")).to_contain_text("1 of 1, prefill 2 of 2", timeout=120_000)

    first, second = prefillers(cluster)
    kill([first])  # The decoder must be able to read from the one that came later.
    wait_until_blocks_move(cluster)
    assert prefillers(cluster)[0] == second
    judge = Judge(ZARR, tmp_path / "base")
    for prompt, response in answered[-50:]:
        assert_exact(response, prompt, judge.logits)


@slow
@pytest.mark.parametrize(
    ("name", "decoder_tp", "prefiller_tp"),
    [
        (ZARR.name, 2, 2),
        (ZARR.name, 2, 1),
        (ZARR.name, 1, 2),
        ("nemo2-mistral-window", 1, 1),
    ],
)
def test_other_layouts_are_exact(cluster, tmp_path, name, decoder_tp, prefiller_tp):
    reference = Reference(name)
    model = checkpoint_args(reference) | {"tensor_parallel_size": decoder_tp}
    deploy(cluster, **model, prefill=PREFILL | {"tensor_parallel_size": prefiller_tp})
    cluster.wait_until("split", lambda model: model["prefill"]["replicas"]["running"])
    judge = Judge(reference, tmp_path / "base")
    wait_until_blocks_move(cluster)
    prompt = new_prompt()
    with moving(cluster, LONG_TOKENS):
        assert_exact(complete(cluster, prompt), prompt, judge.logits)
