"""Steady chats beside long prompts: on one prefiller and one decoder, and on two ordinary replicas.

scripts/isolated python -m benchmarks.prefill [--rounds N] [--step-tokens N]
"""

import argparse
import asyncio
import random
import statistics
import time
from typing import NamedTuple

import aiohttp

from benchmarks.load import Stream, closed_loop, session, stream
from benchmarks.rounds import alternating
from benchmarks.service import application, serving
from benchmarks.tables import median_and_range, p99, print_heading, print_row, ratios_of
from benchmarks.workloads import SMOL, words

CHATS = 8
CHAT_WORDS = 12
CHAT_TOKENS = 32
LONG_PROMPTS = 4  # In each turn, one after the other.
LONG_WORDS = 2000
LONG_ANSWER_TOKENS = 4

ARGS = SMOL | {"max_model_len": 2048}
MODELS = {"split": ARGS | {"prefill": True}, "ordinary": ARGS | {"autoscaling": {"min_replicas": 2}}, "alone": ARGS}


class Turn(NamedTuple):
    pause_p99_ms: float  # Between two tokens of a chat.
    longest_pause_ms: float
    chat_first_token_p99_ms: float
    chat_tokens_a_second: float
    long_first_token_s: float  # The median.


async def mixed_turn(url: str, model: str, rng: random.Random) -> Turn:
    chats: list[Stream] = []

    async def send_long_prompts(http: aiohttp.ClientSession) -> list[Stream]:
        bodies = [{"model": model, "prompt": words(rng, LONG_WORDS)} for _ in range(LONG_PROMPTS)]
        return [await stream(http, url, body, LONG_ANSWER_TOKENS) for body in bodies]

    async def keep_chatting(http: aiohttp.ClientSession) -> None:
        while not long_prompts.done():
            chats.append(await stream(http, url, {"model": model, "prompt": words(rng, CHAT_WORDS)}, CHAT_TOKENS))

    async with session() as http:
        start = time.perf_counter()
        long_prompts = asyncio.create_task(send_long_prompts(http))
        await asyncio.gather(*(keep_chatting(http) for _ in range(CHATS)))
        seconds = time.perf_counter() - start
    pauses_ms = [pause_s * 1e3 for chat in chats for pause_s in chat.pauses_s]
    return Turn(
        p99(pauses_ms),
        max(pauses_ms),
        p99([chat.first_token_s * 1e3 for chat in chats]),
        len(chats) * CHAT_TOKENS / seconds,
        statistics.median(answer.first_token_s for answer in long_prompts.result()),
    )


def compare_mixed(url: str, rounds: int) -> None:
    rng = random.Random(0)
    turns: dict[str, list[Turn]] = {"ordinary": [], "split": []}
    for round_index in range(rounds):
        for model in alternating(turns, round_index):
            turns[model].append(asyncio.run(mixed_turn(url, model, rng)))
    print_heading("Figure", "Two ordinary replicas", "A prefiller and a decoder", "Ratio (range)")
    for figure in Turn._fields:
        ordinary, split = ([getattr(turn, figure) for turn in turns[model]] for model in turns)
        medians = (f"{statistics.median(values):,.1f}" for values in (ordinary, split))
        print_row(figure, *medians, median_and_range(ratios_of(split, ordinary)))


def compare_short(url: str, rounds: int) -> None:
    rng = random.Random(1)
    seconds: dict[str, list[float]] = {"alone": [], "split": []}
    for round_index in range(rounds):
        for model in alternating(seconds, round_index):
            bodies = [{"model": model, "prompt": words(rng, CHAT_WORDS)} for _ in range(2 * CHATS)]
            seconds[model].append(closed_loop(url, bodies, CHAT_TOKENS, CHATS).seconds)
    ratios = ratios_of(seconds["alone"], seconds["split"])
    print(f"\nWith only short prompts, the throughput to that of one ordinary replica: {median_and_range(ratios)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--step-tokens", type=int, help="every engine's `max_num_batched_tokens`")
    options = parser.parse_args()
    engine = {"max_num_seqs": 16, "max_num_batched_tokens": options.step_tokens}
    models = [application(name, args | {"engine": engine}) for name, args in MODELS.items()]
    with serving(*models, RAY_OVERRIDE_RESOURCES='{"CPU": 5}') as service:
        url = f"{service.url}/v1/completions"
        for name, replicas in (("split", 1), ("ordinary", 2), ("alone", 1)):
            service.wait_for_replicas(name, replicas)
        service.wait_until("split", lambda model: model["prefill"]["replicas"]["running"])
        for name in MODELS:  # To warm up.
            closed_loop(url, [{"model": name, "prompt": words(random.Random(2), 600)}] * 2, tokens=4, clients=2)
        compare_mixed(url, options.rounds)
        compare_short(url, 3 * options.rounds)
        print(f"The prefillers' status: {service.models()['split']['prefill']}")


if __name__ == "__main__":
    main()
