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
from typing import NamedTuple

from ray.serve._private.request_router import PowerOfTwoChoicesRequestRouter

from benchmarks.load import print_heading, print_row, session, spread, stream
from benchmarks.peers import SMOL, application, routed_by, serving, spec_like_ours, words
from nemoserve.config import ModelArgs
from nemoserve.engine.sizing.model_shape import ModelShape

CLIENTS, ANSWER_TOKENS = 4, 2
CONVERSATIONS, OPENING_WORDS, TURNS = 12, 480, 3
# A replica holds three quarters of the conversations, at 4 whole blocks each, and a part block of each running one.
CACHED_TOKENS = (9 * 4 + CLIENTS // 2) * 128
CACHED = re.compile(rb'"cached_tokens":(\d+)')


class Turn(NamedTuple):
    first_token_s: float
    whole_s: float
    hit_rate: float


class ServesDefault(PowerOfTwoChoicesRequestRouter):
    """Without our key, which it would take for a multiplexed model's and wait for a replica that has it."""

    def _add_pending_request_to_indices(self, pending_request):
        pending_request.metadata.multiplexed_model_id = ""
        super()._add_pending_request_to_indices(pending_request)


def user(chance, count):
    return {"role": "user", "content": words(chance, count)}


def conversations(chance):
    return [[user(chance, OPENING_WORDS)] for _ in range(CONVERSATIONS)], TURNS


def nothing_shared(chance):
    return [[user(chance, 130)] for _ in range(32)], 0


def one_hot_prefix(chance):
    system = user(random.Random(0), 380) | {"role": "system"}
    return [[system, user(chance, 10)] for _ in range(40)], 0


async def talk(url, model, chats, later_turns, chance):
    """Where there are later turns, only their first tokens and hits count."""
    waiting, counted = deque((list(chat), 0) for chat in chats), []

    async def one_client(client):
        while waiting:
            waiting.rotate(chance.randrange(len(waiting)))  # Users come back in no order.
            messages, turn = waiting.popleft()
            answer = await stream(client, url, {"model": model, "messages": messages}, ANSWER_TOKENS)
            counted.extend([answer] if turn or not later_turns else [])
            if turn < later_turns:
                waiting.append(([*messages, {"role": "assistant", "content": answer.text}, user(chance, 6)], turn + 1))

    async with session() as client:
        start = time.perf_counter()
        await asyncio.gather(*(one_client(client) for _ in range(CLIENTS)))
        seconds = time.perf_counter() - start
    cached = [int(CACHED.search(each.body)[1]) > 0 for each in counted]
    return Turn(statistics.median(each.first_token_s for each in counted), seconds, statistics.mean(cached))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    token_bytes = ModelShape.from_folder(spec_like_ours(SMOL).folder).worker_kv_bytes_per_token(ModelArgs(**SMOL))
    engine = {"kv_cache_memory_bytes": CACHED_TOKENS * token_bytes, "enable_prompt_tokens_details": True}
    args = SMOL | {"autoscaling": {"min_replicas": 2}, "engine": engine}
    models = application("default", args, **routed_by("benchmarks.routing:ServesDefault")), application("ours", args)
    with serving(*models, RAY_OVERRIDE_RESOURCES='{"CPU": 4}') as service:
        url, names = f"{service.url}/v1/chat/completions", ["default", "ours"]
        for name in names:
            service.wait_for_replicas(name, 2)
            asyncio.run(talk(url, name, nothing_shared(random.Random(-1))[0][:4], 0, random.Random(0)))
        ratios = "Ratio (range)", "Ratio of the whole time"
        print_heading("Traffic", "Serve's default: ms, hits", "nemoserve: ms, hits", *ratios)
        for traffic in (conversations, nothing_shared, one_hot_prefix):
            results = {name: [] for name in names}
            for round_ in range(options.rounds):
                for name in names[:: (-1) ** round_]:
                    chance = random.Random(f"{traffic.__name__} {round_}")
                    results[name].append(asyncio.run(talk(url, name, *traffic(chance), chance)))
            medians = [Turn(*map(statistics.median, zip(*results[name], strict=True))) for name in names]
            cells = [f"{each.first_token_s * 1e3:,.0f}, {each.hit_rate:.0%}" for each in medians]
            pairs = list(zip(results["ours"], results["default"], strict=True))
            ratios = [spread([ours[index] / theirs[index] for ours, theirs in pairs]) for index in (0, 1)]
            print_row(traffic.__name__.replace("_", " "), *cells, *ratios)


if __name__ == "__main__":
    main()
