"""A thousand adapters under Zipf traffic on two replicas, beside one adapter and beside random routing.

scripts/isolated python -m benchmarks.adapters [--adapters N] [--rounds N] [--loaded N]
"""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import aiohttp

from benchmarks.baseline_routing import AT_RANDOM, INGRESS_WITH_BASELINES
from benchmarks.load import session
from benchmarks.processes import resident_mb
from benchmarks.random_adapters import RandomAdapters
from benchmarks.rounds import alternating
from benchmarks.service import Service, application, serving
from benchmarks.tables import median_and_range, print_heading, print_row
from benchmarks.workloads import TINY
from nemoserve.json_types import JsonObject
from tests.support.ray_cluster import titled
from tests.support.references import ZARR

CLIENTS = 32
TOKENS = 64
PROMPT = ZARR.expected["prompts"][0]["input_ids"]

Answers = dict[int, set[tuple[int, ...]]]
"""The different answers that each adapter gave, as token ids."""


class Turn(NamedTuple):
    tokens_a_second: float
    hit_rate: float  # The share of requests whose adapter was already loaded.
    median_request_s: float


class Traffic:
    """Sends requests to adapters, and keeps their answers to be checked afterwards."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.answers: Answers = defaultdict(set)

    def turn(self, model: str, adapters: Sequence[int], clients: int = CLIENTS, tokens: int = TOKENS) -> Turn:
        """Send one request for each item of `adapters`."""
        hits_before = self._hits(model)
        seconds, requests_s = asyncio.run(self._closed_loop(model, adapters, clients, tokens))
        hits = self._hits(model) - hits_before
        return Turn(len(adapters) * tokens / seconds, hits / len(adapters), statistics.median(requests_s))

    def _hits(self, model: str) -> int:
        return int(self.service.models()[model]["adapters"]["hits"])

    async def _closed_loop(
        self, model: str, adapters: Sequence[int], clients: int, tokens: int
    ) -> tuple[float, list[float]]:
        """The seconds that all the requests took together, and those of each."""
        waiting = iter(adapters)
        requests_s = []

        async def one_client(http: aiohttp.ClientSession) -> None:
            for adapter in waiting:
                start = time.perf_counter()
                self.answers[adapter].add(await complete(http, f"{model}:{adapter}", tokens))
                requests_s.append(time.perf_counter() - start)

        async with session(self.service.url) as http:
            start = time.perf_counter()
            await asyncio.gather(*(one_client(http) for _ in range(clients)))
            return time.perf_counter() - start, requests_s


async def complete(http: aiohttp.ClientSession, model: str, tokens: int) -> tuple[int, ...]:
    body = {"model": model, "prompt": PROMPT, "max_tokens": tokens, "temperature": 0}
    async with http.post("/v1/completions", json=body | {"ignore_eos": True, "return_token_ids": True}) as reply:
        if reply.status != 200:
            raise SystemExit(f"A request failed: {await reply.text()}")
        completion = await reply.json()
    return tuple(completion["choices"][0]["token_ids"])


def two_models(adapter_dir: Path, loaded: int) -> list[JsonObject]:
    """The same model twice: `affinity` has nemoserve's router, and `random` the baseline."""
    args = TINY | {
        "adapter_dir": str(adapter_dir),
        "autoscaling": {"min_replicas": 2},
        "engine": {"max_cpu_loras": loaded},
    }
    return [application("affinity", args), application(AT_RANDOM, args)]


def time_first_tokens(traffic: Traffic) -> None:
    """Ask forty adapters that no replica has loaded, and then the same again."""
    cold = traffic.turn("affinity", range(1, 41), clients=1, tokens=1)
    warm = traffic.turn("affinity", range(1, 41), clients=1, tokens=1)
    cold_ms, warm_ms = cold.median_request_s * 1e3, warm.median_request_s * 1e3
    print(f"To the first token: {cold_ms:.0f} ms cold, {warm_ms:.0f} ms warm")


def compare_throughput(traffic: Traffic, adapter_count: int, requests: int, rounds: int) -> None:
    replicas = titled(traffic.service.process, "ray::ServeReplica:affinity")
    ingress = titled(traffic.service.process, "ray::ServeReplica:nemoserve")
    rng = random.Random(0)
    popularity = [1 / rank for rank in range(1, adapter_count + 1)]
    print_heading(
        "Round", "One adapter, tokens/s", "Zipf, ratio", "Hit rate", "Random routing: ratio", "Hit rate", "Resident MB"
    )
    ratios = []
    for round_index in range(rounds):
        zipf = rng.choices(range(adapter_count), popularity, k=requests)
        loads = {"affinity": ("affinity", zipf), "one": ("affinity", [0] * requests), "random": (AT_RANDOM, zipf)}
        turns = {name: traffic.turn(*loads[name]) for name in alternating(loads, round_index)}
        baseline = turns["one"].tokens_a_second
        ratios.append(turns["affinity"].tokens_a_second / baseline)
        cells = []
        for turn in (turns["affinity"], turns["random"]):
            cells += [f"{turn.tokens_a_second / baseline:.2f}", f"{turn.hit_rate:.0%}"]
        print_row(round_index + 1, f"{baseline:.0f}", *cells, f"{resident_mb(replicas + ingress):.0f}")
    print(f"\nMedian ratio to one adapter: {median_and_range(ratios)}")


def check_answers(adapters: RandomAdapters, answers: Answers) -> bool:
    """Whether every answer is that of the adapter that was asked, and not also that of the next one."""
    wrong = mistaken = 0
    for adapter, its_answers in answers.items():
        wrong += sum(not adapters.is_answer_of(adapter, PROMPT, answer) for answer in its_answers)
        longest = max(its_answers, key=len)
        if len(longest) > 1:  # Two adapters may well agree on a single token.
            mistaken += adapters.is_answer_of(adapter + 1, PROMPT, longest)
    print(f"{len(answers)} adapters were asked. Wrong answers: {wrong}. Not told from another adapter: {mistaken}.")
    return not wrong and not mistaken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--adapters", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--requests", type=int, default=800, help="in each turn of a round")
    parser.add_argument("--loaded", type=int, default=64, help="`max_cpu_loras`; below the default, to force evictions")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        adapters = RandomAdapters(Path(scratch))
        adapter_dir = Path(scratch, "adapters")
        adapter_dir.mkdir()
        for adapter in range(options.adapters):
            adapters.write(adapter, adapter_dir)
        models = two_models(adapter_dir, options.loaded)
        with serving(*models, ingress=INGRESS_WITH_BASELINES, RAY_OVERRIDE_RESOURCES='{"CPU": 4}') as service:
            for model in ("affinity", AT_RANDOM):
                service.wait_for_replicas(model, 2)
                service.wait_until(model, lambda status: status["adapters"]["ready"] == options.adapters)
            traffic = Traffic(service)
            traffic.turn("affinity", [0] * 64)  # To warm up.
            time_first_tokens(traffic)
            compare_throughput(traffic, options.adapters, options.requests, options.rounds)
        all_are_right = check_answers(adapters, traffic.answers)
    raise SystemExit(0 if all_are_right else 1)


if __name__ == "__main__":
    main()
