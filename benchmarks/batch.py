"""`nemoserve batch` beside vLLM's own batch runner on the same file, and its memory at ten times the size.

scripts/isolated python -m benchmarks.batch [--rounds N] [--only TEXT]
"""

import argparse
import contextlib
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import yaml

from benchmarks.load import print_heading, print_row, spread
from benchmarks.peers import application, engine_like_ours, words
from tests.support.ray_cluster import BIN
from tests.support.references import CHECKPOINTS

ARGS = {"dtype": "float32", "max_model_len": 256}
CORES = len(os.sched_getaffinity(0))
THREADS = sorted({max(1, CORES - 1), CORES})  # Left to itself, vLLM keeps a core back for all that is not the model.
GREEDY = {"temperature": 0, "max_tokens": 32, "ignore_eos": True}


def embedding(chance):
    return "/v1/embeddings", {"input": words(chance, 100)}


def chat(chance):
    return "/v1/chat/completions", {"messages": [{"role": "user", "content": words(chance, 20)}], **GREEDY}


CASES = {
    "embeddings, all-MiniLM-L6-v2": ("sentence-transformers/all-MiniLM-L6-v2", embedding, 1500),
    "chat, SmolLM2-135M": ("HuggingFaceTB/SmolLM2-135M-Instruct", chat, 128),
}


def write_files(folder, checkpoint, request, count, threads=CORES):
    chance = random.Random(0)
    with open(folder / "in.jsonl", "w") as file:
        for index in range(count):
            url, body = request(chance)
            line = {"custom_id": str(index), "method": "POST", "url": url, "body": body | {"model": "m"}}
            print(json.dumps(line), file=file)
    args = ARGS | {"checkpoint": checkpoint, "cache_dir": str(folder / "cache"), "cpus_per_worker": threads}
    (folder / "config.yaml").write_text(yaml.safe_dump({"applications": [application("m", args)]}))
    return args


def require_answers(folder, count):
    with open(folder / "out.jsonl") as file:
        if sum(json.loads(line)["response"]["status_code"] == 200 for line in file) != count:
            sys.exit("Not every line was answered.")
    (folder / "out.jsonl").unlink()


def run_ours(folder, watch=None):
    """The seconds in all, and those from the engine's start to the last record."""
    command = [BIN / "nemoserve", "batch", "in.jsonl", "out.jsonl", "--config", "config.yaml"]
    start = time.perf_counter()
    process = psutil.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    while watch and process.poll() is None:
        watch(process)
        time.sleep(1)
    printed = process.communicate()[0]
    return time.perf_counter() - start, float(re.search(r"lines in ([\d.]+) s", printed)[1])


def run_theirs(folder, args):
    flags, environment = engine_like_ours(args, "m")
    # Run as `__main__`, it would log none of the marks.
    main = "from vllm.entrypoints.launchers.run_batch import *; asyncio.run(main(parse_args()))"
    command = [sys.executable, "-c", main, "-i", "in.jsonl", "-o", "out.jsonl", *flags]
    start, marks = time.perf_counter(), {}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=folder, env=environment, **pipes) as process:
        for line in process.stdout:
            marks |= {mark: time.perf_counter() for mark in ("Reading batch", "Writing outputs") if mark in line}
    return time.perf_counter() - start, marks["Writing outputs"] - marks["Reading batch"]


def compare(name, checkpoint, request, count, threads, rounds):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        args = write_files(folder, checkpoint, request, count, threads)
        ours, theirs = [], []
        turns = [lambda: ours.append(run_ours(folder)), lambda: theirs.append(run_theirs(folder, args))]
        for round_ in range(rounds):
            for turn in turns[:: (-1) ** round_]:
                turn()
                require_answers(folder, count)
    ratios = [their / our for (_, our), (_, their) in zip(ours, theirs, strict=True)]
    rates = [f"{statistics.median(count / running for _, running in runs):.1f}" for runs in (theirs, ours)]
    rest = [f"{statistics.median(whole - running for whole, running in runs):.0f}" for runs in (theirs, ours)]
    print_row(name, count, f"{threads} of {CORES}", *rates, spread(ratios), *rest)


def memory(count):
    peaks = {"command": 0, "all": 0}

    def watch(process):
        with contextlib.suppress(psutil.Error):
            sizes = [each.memory_full_info().pss for each in (process, *process.children(recursive=True))]
            peaks.update(command=max(peaks["command"], sizes[0]), all=max(peaks["all"], sum(sizes)))

    def padded(chance):
        return "/v1/embeddings", {"input": words(chance, 4), "user": "x" * 4000}

    with tempfile.TemporaryDirectory() as scratch:
        write_files(folder := Path(scratch), str(CHECKPOINTS / "nemo2-llama-embedding/checkpoint"), padded, count)
        run_ours(folder, watch)
        sizes = [(folder / name).stat().st_size for name in ("in.jsonl", "out.jsonl")]
        require_answers(folder, count)
    print_row(count, *(f"{size / 1e6:.0f}" for size in (*sizes, *peaks.values())))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="`memory`, or a part of a case's name")
    options = parser.parse_args()
    speed = "vLLM, lines/s", "nemoserve", "Ratio (range)"
    print_heading("Batch", "Lines", "Engine's cores", *speed, "vLLM, start and exit, s", "nemoserve")
    for name, case in CASES.items():
        for threads in THREADS if options.only in name else ():
            compare(name, *case, threads, options.rounds)
    if options.only in "memory":
        print_heading("Lines", "Input, MB", "Output, MB", "Peak MB, the command", "Peak MB, all processes")
        for count in (5_000, 50_000):
            memory(count)


if __name__ == "__main__":
    main()
