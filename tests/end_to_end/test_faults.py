"""Requests outlive their replica, on real vLLM."""

import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch
from transformers import AutoModelForCausalLM

from nemoserve import convert
from nemoserve_ray.ray_internals import log_folder
from tests.support.ray_cluster import text_of, wait_for, wait_until_ended
from tests.support.references import ZARR

REQUESTS = 200
CLIENTS = 48
TOKENS = 96
OPTIONS = {"max_tokens": TOKENS, "ignore_eos": True}
MODEL = {"checkpoint": str(ZARR.path), "dtype": "float32", "autoscaling": {"min_replicas": 2}}
REQUEST_MOVED = "lost a replica of"  # The ingress logs this.
REPLICA_GAVE_UP = "A replica was replaced because"  # A replica logs this, unless it was killed outright.


class Continuation(NamedTuple):
    prompt_ids: list
    greedy_ids: list


@pytest.fixture(scope="module", autouse=True)
def node(cluster):
    cluster.add_node(num_cpus=2, num_gpus=0)


@pytest.fixture(scope="module")
def continuations(tmp_path_factory):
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
        found.append(Continuation(prompt["input_ids"], ids[-TOKENS:]))
    return found


def serve_llama(cluster, args):
    """Replicas that an earlier test started are kept, unless they have another `max_retries` and must not answer."""
    deployed = cluster.applications.get("llama")
    if deployed and deployed["args"].get("max_retries") != args.get("max_retries"):
        cluster.remove_models()
    cluster.deploy(llama=args)


def engine_core(replica):
    return next(child for child in replica.children() if "EngineCore" in child.name())


FAULTS = {
    "replica killed": lambda replica: replica.kill(),
    "engine core killed": lambda replica: engine_core(replica).kill(),
    "engine core suspended": lambda replica: engine_core(replica).send_signal(signal.SIGSTOP),
}


def undisturbed_text(cluster, continuation):
    (choice,) = cluster.complete("llama", continuation.prompt_ids, return_token_ids=True, **OPTIONS).json()["choices"]
    assert choice["token_ids"] == continuation.greedy_ids
    return choice["text"]


def mistake_in(received, prompt_ids, expected_text):
    """The error or the wrong values in a stream's events, or None if the answer is right.

    A whole stream ends with the event that has the finish reason, the one that has the usage, and the end mark.
    """
    if received[-1] != "[DONE]" or "error" in received[0]:
        return received[-1] if "error" in received[-1] else received[0]
    usage = received[-2]["usage"]
    found = {
        "text": text_of(received[:-2]),
        "finish_reason": received[-3]["choices"][0]["finish_reason"],
        "prompt_tokens": usage["prompt_tokens"],
        "completion_tokens": usage["completion_tokens"],
    }
    expected = {
        "text": expected_text,
        "finish_reason": "length",
        "prompt_tokens": len(prompt_ids),
        "completion_tokens": TOKENS,
    }
    return None if found == expected else {"found": found, "expected": expected}


def wrong_answers(cluster, continuations, fault):
    """Send the requests, half of them streamed, and bring the fault on one replica in their midst."""
    cluster.wait_for_replicas("llama", 2)
    texts = [undisturbed_text(cluster, continuation) for continuation in continuations]
    victim = cluster.replicas("llama")[0]
    family = [victim, *victim.children(recursive=True)]
    streams_begun = itertools.count(1)
    midway = threading.Event()

    def ask(index):
        which = index % len(continuations)
        prompt_ids = continuations[which].prompt_ids
        if index % 2:
            reply = cluster.complete("llama", prompt_ids, **OPTIONS).json()
            received = [reply, reply, "[DONE]"]  # The one reply has both the finish reason and the usage.
        else:
            with cluster.stream("llama", prompt_ids, stream_options={"include_usage": True}, **OPTIONS) as stream:
                received = [next(stream)]
                if next(streams_begun) == CLIENTS // 2 - 2:
                    midway.set()
                received += stream
        return mistake_in(received, prompt_ids, texts[which])

    with ThreadPoolExecutor(CLIENTS) as pool:
        mistakes = pool.map(ask, range(REQUESTS))
        wait_for(lambda: midway.wait(1))
        FAULTS[fault](victim)
        wrong = list(filter(None, mistakes))
    wait_until_ended(family)
    return wrong


def times_logged(words):
    """How often the logs of Serve's replicas, the ingress among them, have these words."""
    return sum(log.read_text().count(words) for log in (log_folder() / "serve").glob("replica_*.log"))


def test_a_reference_gives_its_greedy_tokens_through_the_service(cluster):
    serve_llama(cluster, MODEL)
    cluster.assert_greedy("llama", ZARR)


@pytest.mark.parametrize(
    "fault",
    [
        "replica killed",
        pytest.param("engine core killed", marks=pytest.mark.slow),
        pytest.param("engine core suspended", marks=pytest.mark.slow),
    ],
)
def test_no_request_fails_and_no_text_changes(cluster, continuations, fault):
    serve_llama(cluster, MODEL)
    resumed_before = cluster.models()["llama"]["resumed"]
    moves_logged_before = times_logged(REQUEST_MOVED)
    give_ups_logged_before = times_logged(REPLICA_GAVE_UP)

    assert wrong_answers(cluster, continuations, fault) == []
    resumed = cluster.models()["llama"]["resumed"] - resumed_before
    assert resumed > 0
    assert times_logged(REQUEST_MOVED) - moves_logged_before >= resumed
    assert times_logged(REPLICA_GAVE_UP) - give_ups_logged_before == (0 if fault == "replica killed" else 1)
    wait_for(lambda: len(cluster.replicas("llama")) == len(cluster.placement_groups()) == 2)


@pytest.mark.slow
def test_with_resumption_off_the_same_run_fails_loudly(cluster, continuations):
    serve_llama(cluster, MODEL | {"max_retries": 0})
    wrong = wrong_answers(cluster, continuations, "replica killed")
    assert wrong
    assert {mistake["error"]["code"] for mistake in wrong} == {"replica_lost"}
