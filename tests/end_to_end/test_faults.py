"""Requests outlive their replica, on real vLLM."""

import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM

from nemoserve import convert
from nemoserve_ray.ray_internals import log_folder
from tests.support.ray_cluster import alive, text_of, wait_for
from tests.support.references import ZARR

REQUESTS, CLIENTS, TOKENS = 200, 48, 96
MODEL = {"checkpoint": str(ZARR.path), "dtype": "float32", "autoscaling": {"min_replicas": 2}}


@pytest.fixture(scope="module", autouse=True)
def nodes(cluster):
    cluster.add_node(num_cpus=2, num_gpus=0)


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """Each reference prompt, with transformers' greedy continuation."""
    folder = convert(ZARR.path, tmp_path_factory.mktemp("zarr"))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    found = []
    for prompt in ZARR.expected["prompts"]:
        ids = list(prompt["input_ids"])
        for _ in range(TOKENS):
            best = model(torch.tensor([ids])).logits[0, -1].topk(2)
            assert best.values[0] - best.values[1] > 2e-4, "batching could flip so close a choice"
            ids.append(best.indices[0].item())
        found.append((prompt["input_ids"], ids[-TOKENS:]))
    return found


def engine_core(replica):
    return next(child for child in replica.children() if "EngineCore" in child.name())


FAULTS = {
    "replica killed": lambda replica: replica.kill(),
    "engine core killed": lambda replica: engine_core(replica).kill(),
    "engine core suspended": lambda replica: engine_core(replica).send_signal(signal.SIGSTOP),
}


def wrong_answers(cluster, answers, fault):
    """Send the requests, half of them streamed, and bring the fault on one replica in their midst."""
    cluster.wait_for_replicas("llama", 2)
    options = {"max_tokens": TOKENS, "ignore_eos": True}
    texts = []
    for prompt, greedy_ids in answers:
        (choice,) = cluster.complete("llama", prompt, return_token_ids=True, **options).json()["choices"]
        assert choice["token_ids"] == greedy_ids
        texts.append(choice["text"])
    victim = cluster.replicas("llama")[0]
    family = [victim, *victim.children(recursive=True)]
    streams_begun, midway = itertools.count(1), threading.Event()

    def ask(index):
        prompt, text = answers[index % 3][0], texts[index % 3]
        expected = (text, "length", len(prompt), TOKENS)
        if index % 2:
            reply = cluster.complete("llama", prompt, **options).json()
            received = [reply, reply, "[DONE]"]
        else:
            with cluster.stream("llama", prompt, stream_options={"include_usage": True}, **options) as stream:
                received = [next(stream)]
                if next(streams_begun) == CLIENTS // 2 - 2:
                    midway.set()
                received += stream
        if received[-1] != "[DONE]" or "error" in received[0]:
            return received[-1] if "error" in received[-1] else received[0]
        usage = received[-2]["usage"]
        found = (
            text_of(received[:-2]),
            received[-3]["choices"][0]["finish_reason"],
            usage["prompt_tokens"],
            usage["completion_tokens"],
        )
        return None if found == expected else {"found": found, "expected": expected}

    with ThreadPoolExecutor(CLIENTS) as pool:
        results = pool.map(ask, range(REQUESTS))
        wait_for(lambda: midway.wait(1))
        FAULTS[fault](victim)
        wrong = list(filter(None, results))
    wait_for(lambda: not any(map(alive, family)), lambda: list(filter(alive, family)))
    return wrong


def warnings_logged():
    """How often Serve's logs tell of a request that moved, and of why a replica ended."""
    text = "".join(log.read_text() for log in (log_folder() / "serve").glob("replica_*.log"))
    return text.count("lost a replica of"), text.count("A replica was replaced because")


def test_a_reference_gives_its_greedy_tokens_through_the_service(cluster):
    cluster.deploy(llama=MODEL)
    cluster.assert_greedy("llama", ZARR)


@pytest.mark.parametrize(
    "fault", [fault if "replica" in fault else pytest.param(fault, marks=pytest.mark.slow) for fault in FAULTS]
)
def test_no_request_fails_and_no_text_changes(cluster, answers, fault):
    cluster.deploy(llama=MODEL)
    before = cluster.models()["llama"]["resumed"]
    logged = warnings_logged()
    assert wrong_answers(cluster, answers, fault) == []
    ingress, replica = (now - then for now, then in zip(warnings_logged(), logged, strict=True))
    assert ingress >= cluster.models()["llama"]["resumed"] - before
    assert replica == (0 if fault == "replica killed" else 1)
    assert cluster.models()["llama"]["resumed"] > before
    wait_for(lambda: len(cluster.replicas("llama")) == len(cluster.placement_groups()) == 2)


@pytest.mark.slow
def test_with_resumption_off_the_same_run_fails_loudly(cluster, answers):
    cluster.deploy()
    cluster.deploy(llama=MODEL | {"max_retries": 0})
    wrong = wrong_answers(cluster, answers, "replica killed")
    assert wrong
    assert all(each["error"]["code"] == "replica_lost" for each in wrong)
