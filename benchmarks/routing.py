"""Time to first token on two real replicas, routed by prefix and by Serve's default policy.

scripts/isolated python -m benchmarks.routing [--rounds N]
"""

import argparse
import asyncio
import random
import re
import statistics
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import aiohttp

from benchmarks.bare_vllm import spec_like_ours
from benchmarks.baseline_routing import BY_LOAD, INGRESS_WITH_BASELINES
from benchmarks.load import Stream, session, stream
from benchmarks.rounds import alternating
from benchmarks.service import application, serving
from benchmarks.tables import median_and_range, print_heading, print_row
from benchmarks.workloads import SMOL, words
from nemoserve.config import ModelArgs
from nemoserve.engine.sizing.model_shape import ModelShape
from nemoserve.json_types import JsonObject

MODELS = (BY_LOAD, "ours")  # The same model twice, named for its router.
CLIENTS = 4
ANSWER_TOKENS = 2
CONVERSATIONS = 12
OPENING_WORDS = 480
FOLLOW_UPS = 3
BLOCK_TOKENS = 128
# A replica holds three quarters of the conversations, at 4 whole blocks each, and a part block of each running one.
KV_CACHE_BLOCKS = (CONVERSATIONS * 3 // 4) * 4 + CLIENTS // 2
CACHED_TOKENS = re.compile(rb'"cached_tokens":(\d+)')

Message = dict[str, str]


class Traffic(NamedTuple):
    openings: list[list[Message]]  # The first request of each chat.
    follow_ups: int = 0  # How many more requests each chat makes.


class Result(NamedTuple):
    first_token_s: float  # The median.
    whole_s: float
    hit_rate: float  # The share of requests that found a prefix in the KV cache.


def user_message(rng: random.Random, word_count: int) -> Message:
    return {"role": "user", "content": words(rng, word_count)}


def conversations(rng: random.Random) -> Traffic:
    return Traffic([[user_message(rng, OPENING_WORDS)] for _ in range(CONVERSATIONS)], FOLLOW_UPS)


def nothing_shared(rng: random.Random) -> Traffic:
    return Traffic([[user_message(rng, 130)] for _ in range(32)])


def one_hot_prefix(rng: random.Random) -> Traffic:
    system_message = {"role": "system", "content": words(random.Random(0), 380)}
    return Traffic([[system_message, user_message(rng, 10)] for _ in range(40)])


def is_cache_hit(answer: Stream) -> bool:
    cached_tokens = CACHED_TOKENS.findall(answer.body)[0]
    return int(cached_tokens) > 0


async def talk(url: str, model: str, traffic: Traffic, rng: random.Random) -> Result:
    """Hold every chat to its end. Where there are follow-ups, only their first tokens and hits count."""
    waiting = deque((messages, 0) for messages in traffic.openings)
    counted: list[Stream] = []

    async def one_client(http: aiohttp.ClientSession) -> None:
        while waiting:
            waiting.rotate(rng.randrange(len(waiting)))  # Users come back in no order.
            messages, turn = waiting.popleft()
            answer = await stream(http, url, {"model": model, "messages": messages}, ANSWER_TOKENS)
            if turn > 0 or not traffic.follow_ups:
                counted.append(answer)
            if turn < traffic.follow_ups:
                follow_up = [*messages, {"role": "assistant", "content": answer.text}, user_message(rng, 6)]
                waiting.append((follow_up, turn + 1))

    async with session() as http:
        start = time.perf_counter()
        await asyncio.gather(*(one_client(http) for _ in range(CLIENTS)))
        whole_s = time.perf_counter() - start
    first_token_s = statistics.median(answer.first_token_s for answer in counted)
    return Result(first_token_s, whole_s, hit_rate=statistics.mean(map(is_cache_hit, counted)))


def summary(results: list[Result]) -> str:
    first_token_ms = statistics.median(result.first_token_s for result in results) * 1e3
    hit_rate = statistics.median(result.hit_rate for result in results)
    return f"{first_token_ms:,.0f}, {hit_rate:.0%}"


def compare_routers(url: str, make_traffic: Callable[[random.Random], Traffic], rounds: int) -> None:
    results: dict[str, list[Result]] = {model: [] for model in MODELS}
    for round_index in range(rounds):
        for model in alternating(MODELS, round_index):
            rng = random.Random(f"{make_traffic.__name__} {round_index}")  # Both routers get the same chats.
            results[model].append(asyncio.run(talk(url, model, make_traffic(rng), rng)))
    pairs = list(zip(results["ours"], results[BY_LOAD], strict=True))
    print_row(
        make_traffic.__name__.replace("_", " "),
        summary(results[BY_LOAD]),
        summary(results["ours"]),
        median_and_range([ours.first_token_s / default.first_token_s for ours, default in pairs]),
        median_and_range([ours.whole_s / default.whole_s for ours, default in pairs]),
    )


def two_models() -> list[JsonObject]:
    """Their KV caches are so small that it matters which replica a chat comes back to."""
    shape = ModelShape.from_folder(spec_like_ours(SMOL).folder)
    kv_cache_bytes = KV_CACHE_BLOCKS * BLOCK_TOKENS * shape.worker_kv_bytes_per_token(ModelArgs(**SMOL))
    engine = {"kv_cache_memory_bytes": kv_cache_bytes, "enable_prompt_tokens_details": True}
    args = SMOL | {"autoscaling": {"min_replicas": 2}, "engine": engine}
    return [application(BY_LOAD, args), application("ours", args)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with serving(*two_models(), ingress=INGRESS_WITH_BASELINES, RAY_OVERRIDE_RESOURCES='{"CPU": 4}') as service:
        url = f"{service.url}/v1/chat/completions"
        warm_up = Traffic(nothing_shared(random.Random(-1)).openings[:CLIENTS])
        for model in MODELS:
            service.wait_for_replicas(model, 2)
            asyncio.run(talk(url, model, warm_up, random.Random(0)))
        ratio_columns = "Ratio (range)", "Ratio of the whole time"
        print_heading("Traffic", "Serve's default: ms, hits", "nemoserve: ms, hits", *ratio_columns)
        for make_traffic in (conversations, nothing_shared, one_hot_prefix):
            compare_routers(url, make_traffic, options.rounds)


if __name__ == "__main__":
    main()
