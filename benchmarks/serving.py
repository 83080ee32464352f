"""vLLM's own server, vllm-router before it, and nemoserve, in turns on the same weights and engine options.

scripts/isolated python -m benchmarks.serving [--rounds N] [--only TEXT] [--model CHECKPOINT] [--chart FILE]
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.bare_vllm import spec_like_ours
from benchmarks.chart import Ratios, draw
from benchmarks.load import API_KEY, Stream, closed_loop
from benchmarks.overhead import added_to_first_token, cpu_per_request, cpu_percent_at_rest
from benchmarks.rounds import rotating
from benchmarks.servers import NEMOSERVE, PROMPT_WORDS, VLLM, Load, Urls, all_servers
from benchmarks.tables import median_and_range, p99, print_heading, print_row, ratios_of
from benchmarks.workloads import SMOL, TINY
from nemoserve.json_types import JsonObject

MODELS = {
    "tiny": (TINY, [Load(clients=1, requests=160, tokens=64), Load(clients=64, requests=3840, tokens=64)]),
    "SmolLM2-135M": (SMOL, [Load(clients=1, requests=10, tokens=32), Load(clients=8, requests=48, tokens=32)]),
}
LARGER_LOADS = [Load(clients=1, requests=4, tokens=256), Load(clients=64, requests=256, tokens=256)]
# This is `vllm bench serve`, whose command is missing from some builds.
VLLM_BENCH_SERVE = """
from vllm.benchmarks.serve import add_cli_args, main
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser = FlexibleArgumentParser()
add_cli_args(parser)
main(parser.parse_args())
"""
VLLM_BENCH_RESULTS = ("Successful", "Failed", "Output token throughput", "Median TTFT")


class Measured(NamedTuple):
    """How one server did under one load."""

    rates: list[float]  # Tokens a second, in each round.
    streams: list[Stream]  # Of all rounds.


def take_turns(urls: Urls, load: Load, rounds: int) -> dict[str, Measured]:
    """Put the same load on each server in turn, for these rounds and one before them that only warms up."""
    rng = random.Random(0)
    results = {server: Measured([], []) for server in urls}
    for round_index in range(rounds + 1):
        bodies = load.bodies(rng)
        for server in rotating(urls, round_index):
            seconds, streams = closed_loop(urls[server], bodies, load.tokens, load.clients)
            if round_index > 0:
                results[server].rates.append(load.requests * load.tokens / seconds)
                results[server].streams.extend(streams)
    return results


def latency_cells(streams: list[Stream]) -> list[str]:
    first_token_ms = [stream.first_token_s * 1e3 for stream in streams]
    per_token_ms = [stream.per_token_s * 1e3 for stream in streams]
    pauses_ms = [pause_s * 1e3 for stream in streams for pause_s in stream.pauses_s]
    return [
        f"{statistics.median(first_token_ms):.1f} / {p99(first_token_ms):.1f}",
        f"{statistics.median(per_token_ms):.1f} / {p99(per_token_ms):.1f}",
        f"{p99(pauses_ms):.0f} / {max(pauses_ms):.0f}",
    ]


def report(title: str, results: dict[str, Measured]) -> Ratios:
    """Print a row for each server."""
    ratios = {server: ratios_of(result.rates, results[VLLM].rates) for server, result in results.items()}
    for server, result in results.items():
        is_baseline = server == VLLM
        print_row(
            title if is_baseline else "",
            server,
            median_and_range(result.rates, ".0f" if result.rates[0] > 100 else ".1f"),
            "" if is_baseline else median_and_range(ratios[server]),
            *latency_cells(result.streams),
        )
    return ratios


def cross_check(urls: Urls, args: JsonObject, load: Load) -> Iterator[str]:
    """The same load from vLLM's own client, to show that ours does not flatter either server."""
    flags = f"--model m --dataset-name random --random-input-len {PROMPT_WORDS} --random-output-len {load.tokens} "
    flags += f"--ignore-eos --temperature 0 --max-concurrency {load.clients} --num-prompts {4 * load.requests}"
    tokenizer = str(spec_like_ours(args).folder)
    for server in (VLLM, NEMOSERVE):
        base_url = urls[server].removesuffix("/v1/completions")
        command = [sys.executable, "-c", VLLM_BENCH_SERVE, *flags.split()]
        command += ["--base-url", base_url, "--tokenizer", tokenizer]
        result = subprocess.run(command, env=os.environ | {"OPENAI_API_KEY": API_KEY}, capture_output=True, text=True)
        lines = [line for line in result.stdout.splitlines() if line.startswith(VLLM_BENCH_RESULTS)]
        summary = "; ".join(" ".join(line.split()) for line in lines)
        yield f"`vllm bench serve` on {server}: {summary or result.stderr[-2000:]}"


def title_of(model: str, load: Load) -> str:
    return f"{model}, {load.clients} {'client' if load.clients == 1 else 'clients'}"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--only", default="", help="a part of a model's name")
    parser.add_argument("--model", help="a larger one, of which two copies must fit on the device")
    parser.add_argument("--chart", type=Path, default=Path(tempfile.gettempdir(), "nemoserve-throughput.png"))
    parser.add_argument("--cross-check", action="store_true", help="also run `vllm bench serve`")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    models = {name: model for name, model in MODELS.items() if options.only in name}
    if options.model:
        models = {Path(options.model).name: ({"checkpoint": options.model, "max_model_len": 1024}, LARGER_LOADS)}
    ratios_by_load = {}
    notes = []
    latency_columns = "First token, ms: median / p99", "Between tokens, ms: median / p99", "Pauses, ms: p99 / longest"
    print_heading("Load", "Server", "Tokens/s (range)", "Ratio (range)", *latency_columns)
    for model_index, (model, (model_args, loads)) in enumerate(models.items()):
        args = model_args | {"gpu_fraction": 0.3}
        with all_servers(args) as urls:
            for load in loads:
                title = title_of(model, load)
                ratios_by_load[title] = report(title, take_turns(urls, load, options.rounds))
            notes.append(f"{model}, added to the first token: {added_to_first_token(urls)}")
            notes.append(f"{model}, all servers at rest: {cpu_percent_at_rest():.0f}% of the machine")
            if model_index == 0:
                heaviest_load = loads[-1]
                notes.append(f"{title_of(model, heaviest_load)}, ms of CPU a request:")
                notes += cpu_per_request(urls, heaviest_load, rounds=2)
                if options.cross_check:
                    notes += cross_check(urls, args, heaviest_load)
    draw(ratios_by_load, options.chart)
    print("", *notes, f"The chart is {options.chart}", sep="\n")


if __name__ == "__main__":
    main()
