"""vLLM's own server, a plain Ray Serve relay and nemoserve, in turns on the same weights and engine options.

scripts/isolated python -m benchmarks.serving [--rounds N] [--only TEXT] [--model CHECKPOINT] [--chart FILE]
"""

import argparse
import asyncio
import contextlib
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

from benchmarks.load import KEY, closed_loop, p99, print_heading, print_row, spread
from benchmarks.peers import SMOL, TINY, application, cpu_seconds, serving, spec_like_ours, vllms_own_server, words
from tests.support.ray_cluster import wait_for

PEER, RELAY, OURS = "vLLM", "plain relay", "nemoserve"
PROMPT_WORDS = 12
PARTS = {  # By the first of these that a process's command matches.
    "Engine": "VLLM::",
    "vLLM's app": "api_server|:m:Replica",
    "Ingress": ":Ingress",
    "HAProxy": "bin/haproxy",
    "Client": "benchmarks",
    "The rest of Ray": "",
}


class Load(NamedTuple):
    clients: int
    requests: int  # In each turn.
    tokens: int


MODELS = {
    "tiny": (TINY, [Load(1, 6, 64), Load(64, 128, 64)]),
    "SmolLM2-135M": (SMOL, [Load(1, 2, 32), Load(8, 8, 32)]),
}
LARGER_LOADS = [Load(1, 4, 256), Load(64, 256, 256)]


def answers(url):
    with contextlib.suppress(httpx.TransportError):
        body, headers = {"model": "m", "prompt": "a", "max_tokens": 2}, {"Authorization": f"Bearer {KEY}"}
        return httpx.post(url, json=body, headers=headers, timeout=120, trust_env=False).status_code == 200
    return False


@contextlib.contextmanager
def three_servers(args):
    relay = application("relay", args, "benchmarks.plain_relay:build", route_prefix="/relay")
    with serving(application("m", args), relay) as service, vllms_own_server(args, service.folder / "vllm.log") as url:
        bases = {PEER: url, RELAY: f"{service.url}/relay", OURS: service.url}
        urls = {name: f"{base}/v1/completions" for name, base in bases.items()}
        service.wait_for_replicas("m", 1)
        wait_for(
            lambda: all(map(answers, urls.values())),
            lambda: service.printed + (service.folder / "vllm.log").read_text(),
            150,
        )
        yield urls


def take_turns(urls, load, rounds):
    """For each server, each round's tokens a second and streams. The first round only warms up."""
    chance, results, names = random.Random(0), defaultdict(list), list(urls)
    for round_ in range(rounds + 1):
        bodies = [{"model": "m", "prompt": words(chance, PROMPT_WORDS)} for _ in range(load.requests)]
        for name in names[round_ % 3 :] + names[: round_ % 3]:
            seconds, streams = asyncio.run(closed_loop(urls[name], bodies, load.tokens, load.clients))
            results[name] += [(load.requests * load.tokens / seconds, streams)] if round_ else []
    return results


def report(title, results):
    """Returns each server's ratio to vLLM in each round."""
    ratios = {}
    for name in (PEER, RELAY, OURS):
        rates, streams = [rate for rate, _ in results[name]], [each for _, turn in results[name] for each in turn]
        ratios[name] = [rate / theirs for rate, (theirs, _) in zip(rates, results[PEER], strict=True)]
        cells = [spread(rates, ".0f" if rates[0] > 100 else ".1f"), "" if name == PEER else spread(ratios[name])]
        for values in ([each.first_token_s for each in streams], [each.per_token_s for each in streams]):
            cells.append(f"{statistics.median(values) * 1e3:.1f} / {p99(values) * 1e3:.1f}")
        pauses = [pause for each in streams for pause in each.pauses_s]
        print_row(title if name == PEER else "", name, *cells, f"{p99(pauses) * 1e3:.0f} / {max(pauses) * 1e3:.0f}")
    return ratios


def cpu_seconds_by_part():
    used = Counter()
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            title = " ".join(process.cmdline())
            used[next(part for part, pattern in PARTS.items() if re.search(pattern, title))] += cpu_seconds([process])
    return used


def profile(urls, load, rounds):
    """Lines of a table: the milliseconds of CPU that a request costs in each part."""
    chance, used = random.Random(2), {PEER: Counter(), OURS: Counter()}
    for round_ in range(rounds):
        bodies = [{"model": "m", "prompt": words(chance, PROMPT_WORDS)} for _ in range(load.requests)]
        for name in sorted(used, reverse=bool(round_ % 2)):
            before = cpu_seconds_by_part()
            used[name]["Wall"] += asyncio.run(closed_loop(urls[name], bodies, load.tokens, load.clients))[0]
            used[name] += cpu_seconds_by_part() - before
    yield f"| Server | {' | '.join(PARTS)} | Wall |\n{'|---' * (len(PARTS) + 2)}|"
    for name, seconds in used.items():
        cells = [f"{seconds[part] / (rounds * load.requests) * 1e3:.1f}" for part in (*PARTS, "Wall")]
        yield f"| {name} | {' | '.join(cells)} |"


def added_to_first_token(urls, count=60):
    """Single requests in turns, since the machine's speed drifts by more than the difference."""
    chance, added = random.Random(1), defaultdict(list)
    for index in range(count):
        bodies = [{"model": "m", "prompt": words(chance, 2)}] * 2  # The first opens the connection.
        order = sorted(urls, reverse=bool(index % 2))
        times = {name: asyncio.run(closed_loop(urls[name], bodies, 2, 1))[1][1].first_token_s for name in order}
        for name in (RELAY, OURS):
            added[name].append((times[name] - times[PEER]) * 1e3)
    quartiles = {name: statistics.quantiles(values) for name, values in added.items()}
    return "; ".join(f"{name} {q[1]:.1f} ms (quartiles {q[0]:.1f} to {q[2]:.1f})" for name, q in quartiles.items())


def cross_check(urls, args, load):
    """The same load from `vllm bench serve`, whose command is missing from some builds."""
    main = "from vllm.benchmarks.serve import *; from vllm.utils.argparse_utils import FlexibleArgumentParser as P; "
    main += "add_cli_args(parser := P()); main(parser.parse_args())"
    flags = f"--model m --dataset-name random --random-input-len {PROMPT_WORDS} --random-output-len {load.tokens} "
    flags += f"--ignore-eos --temperature 0 --max-concurrency {load.clients} --num-prompts {4 * load.requests}"
    for name in (PEER, OURS):
        where = ["--base-url", urls[name].removesuffix("/v1/completions"), "--tokenizer", spec_like_ours(args).folder]
        command, environment = [sys.executable, "-c", main, *flags.split(), *where], {"OPENAI_API_KEY": KEY}
        printed = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
        wanted = ("Successful", "Failed", "Output token throughput", "Median TTFT")
        lines = [" ".join(line.split()) for line in printed.stdout.splitlines() if line.startswith(wanted)]
        yield f"`vllm bench serve` on {name}: {'; '.join(lines) or printed.stderr[-2000:]}"


def draw(ratios, path):
    from matplotlib.figure import Figure

    figure = Figure((8, 3.6), layout="constrained")
    axes = figure.subplots()
    for offset, name, color in ((-0.2, RELAY, "#aaaaaa"), (0.2, OURS, "#2f7d32")):
        rounds = [each[name] for each in ratios.values()]
        middles, places = list(map(statistics.median, rounds)), [index + offset for index in range(len(rounds))]
        bars = axes.bar(places, middles, 0.38, color=color, label=name)
        axes.bar_label(bars, fmt="%.2f", label_type="center", color="white", weight="bold")
        axes.vlines(places, list(map(min, rounds)), list(map(max, rounds)), "black", linewidth=1)
    axes.axhline(1, color="black", linestyle=":", linewidth=1, label="vLLM's own server")
    axes.set_xticks(range(len(ratios)), [title.replace(", ", "\n") for title in ratios])
    axes.set_ylabel("Tokens a second, as a ratio\n(median and range of the rounds)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--only", default="", help="a part of a model's name")
    parser.add_argument("--model", help="a larger one, of which three copies must fit on the device")
    parser.add_argument("--chart", type=Path, default=Path(tempfile.gettempdir(), "nemoserve-throughput.png"))
    parser.add_argument("--cross-check", action="store_true", help="also run `vllm bench serve`")
    options = parser.parse_args()
    models = {name: each for name, each in MODELS.items() if options.only in name}
    if options.model:
        models = {Path(options.model).name: ({"checkpoint": options.model, "max_model_len": 1024}, LARGER_LOADS)}
    ratios, notes = {}, []
    times = ("First token, ms: median / p99", "Between tokens, ms: median / p99", "Pauses, ms: p99 / longest")
    print_heading("Load", "Server", "Tokens/s (range)", "Ratio (range)", *times)
    for model, (args, loads) in models.items():
        with three_servers(args := args | {"gpu_fraction": 0.3}) as urls:
            for load in loads:
                title = f"{model}, {load.clients} client{'s' * (load.clients > 1)}"
                ratios[title] = report(title, take_turns(urls, load, options.rounds))
            notes.append(f"{model}, added to the first token: {added_to_first_token(urls)}")
            psutil.cpu_percent()
            time.sleep(3)
            notes.append(f"{model}, all three servers at rest: {psutil.cpu_percent():.0f}% of the machine")
            if model == next(iter(models)):
                notes += [f"{title}, ms of CPU a request:", *profile(urls, loads[-1], options.rounds)]
                notes += cross_check(urls, args, loads[-1]) if options.cross_check else []
    draw(ratios, options.chart)
    print("", *notes, f"The chart is {options.chart}", sep="\n")


if __name__ == "__main__":
    main()
