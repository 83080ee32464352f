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
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil
import pyarrow
import pyarrow.parquet
import yaml

from benchmarks.bare_vllm import engine_like_ours
from benchmarks.processes import with_descendants
from benchmarks.rounds import alternating
from benchmarks.service import application
from benchmarks.tables import median_and_range, print_heading, print_row, ratios_of
from benchmarks.workloads import words
from nemoserve.json_types import JsonObject
from tests.support.ray_cluster import BIN
from tests.support.references import CHECKPOINTS

MODEL_ARGS: JsonObject = {"dtype": "float32", "max_model_len": 256}
CORES = len(os.sched_getaffinity(0))
THREADS = sorted({max(1, CORES - 1), CORES})  # Left to itself, vLLM keeps a core back for all that is not the model.
FILES = ("in.jsonl", "out.jsonl")
GREEDY = {"temperature": 0, "max_tokens": 32, "ignore_eos": True}
# What vLLM's runner logs before its first line and after its last.
START_MARK, END_MARK = "Reading batch", "Writing outputs"


class Batch(NamedTuple):
    checkpoint: str
    url: str
    make_body: Callable[[random.Random], JsonObject]
    lines: int


class Timing(NamedTuple):
    whole_s: float
    running_s: float  # From the engine's start to the last record.

    @property
    def start_and_exit_s(self) -> float:
        return self.whole_s - self.running_s


@dataclass
class PeakMemory:
    """Proportional set sizes, in which a page that processes share counts once."""

    command_bytes: int = 0
    all_bytes: int = 0

    def sample(self, command: psutil.Process) -> None:
        with contextlib.suppress(psutil.Error):
            sizes = [process.memory_full_info().pss for process in with_descendants(command)]
            self.command_bytes = max(self.command_bytes, sizes[0])
            self.all_bytes = max(self.all_bytes, sum(sizes))


def embedding(rng: random.Random) -> JsonObject:
    return {"input": words(rng, 100)}


def padded_embedding(rng: random.Random) -> JsonObject:
    """A long line that is quick to answer."""
    return {"input": words(rng, 4), "user": "x" * 4000}


def chat(rng: random.Random) -> JsonObject:
    return {"messages": [{"role": "user", "content": words(rng, 20)}], **GREEDY}


CASES = {
    "embeddings, all-MiniLM-L6-v2": Batch("sentence-transformers/all-MiniLM-L6-v2", "/v1/embeddings", embedding, 1500),
    "chat, SmolLM2-135M": Batch("HuggingFaceTB/SmolLM2-135M-Instruct", "/v1/chat/completions", chat, 128),
}


def write_input(folder: Path, batch: Batch) -> None:
    rng = random.Random(0)
    with open(folder / "in.jsonl", "w") as file:
        for index in range(batch.lines):
            body = batch.make_body(rng) | {"model": "m"}
            line = {"custom_id": str(index), "method": "POST", "url": batch.url, "body": body}
            print(json.dumps(line), file=file)


def write_config(folder: Path, batch: Batch, threads: int) -> JsonObject:
    """Returns the model's `args`."""
    args = MODEL_ARGS | {"checkpoint": batch.checkpoint, "cache_dir": str(folder / "cache"), "cpus_per_worker": threads}
    (folder / "config.yaml").write_text(yaml.safe_dump({"applications": [application("m", args)]}))
    return args


def require_answers(records: Path, lines: int) -> None:
    """End the benchmark unless every line succeeded. The output is then removed, for the next run."""
    with open(records) as file:
        statuses = [json.loads(line)["response"]["status_code"] for line in file]
    if statuses.count(200) != lines:
        sys.exit("Not every line was answered.")
    records.unlink()


def run_nemoserve(folder: Path, peak_memory: PeakMemory | None = None, arguments: Sequence[str] = FILES) -> Timing:
    command: list[str | Path] = [BIN / "nemoserve", "batch", *arguments, "--config", "config.yaml"]
    start = time.perf_counter()
    process = psutil.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    while peak_memory and process.poll() is None:
        peak_memory.sample(process)
        time.sleep(1)
    printed, _ = process.communicate()
    whole_s = time.perf_counter() - start
    summary = re.search(r"lines in ([\d.]+) s", printed)
    if summary is None:
        sys.exit(f"`nemoserve batch` did not finish. It printed: {printed}")
    return Timing(whole_s, running_s=float(summary[1]))


def run_vllm(folder: Path, args: JsonObject) -> Timing:
    flags, environment = engine_like_ours(args, "m")
    # Run as `__main__`, it would log none of the marks.
    program = "from vllm.entrypoints.launchers.run_batch import *; asyncio.run(main(parse_args()))"
    command = [sys.executable, "-c", program, "-i", "in.jsonl", "-o", "out.jsonl", *flags]
    logged_at = {}
    start = time.perf_counter()
    with subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout or ():
            for mark in (START_MARK, END_MARK):
                if mark in line:
                    logged_at[mark] = time.perf_counter()
    return Timing(time.perf_counter() - start, running_s=logged_at[END_MARK] - logged_at[START_MARK])


def compare_speed(name: str, batch: Batch, threads: int, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_input(folder, batch)
        args = write_config(folder, batch, threads)
        timings: dict[str, list[Timing]] = {"nemoserve": [], "vLLM": []}
        for round_index in range(rounds):
            for runner in alternating(timings, round_index):
                timings[runner].append(run_nemoserve(folder) if runner == "nemoserve" else run_vllm(folder, args))
                require_answers(folder / "out.jsonl", batch.lines)
    rates = {runner: [batch.lines / run.running_s for run in runs] for runner, runs in timings.items()}
    overheads_s = {runner: [run.start_and_exit_s for run in runs] for runner, runs in timings.items()}
    print_row(
        name,
        batch.lines,
        f"{threads} of {CORES}",
        f"{statistics.median(rates['vLLM']):.1f}",
        f"{statistics.median(rates['nemoserve']):.1f}",
        median_and_range(ratios_of(rates["nemoserve"], rates["vLLM"])),
        f"{statistics.median(overheads_s['vLLM']):.0f}",
        f"{statistics.median(overheads_s['nemoserve']):.0f}",
    )


def write_table(folder: Path, rows: int) -> None:
    """Each row has a short prompt, and a long column that is only passed on."""
    rng = random.Random(0)
    columns = {"prompt": [words(rng, 4) for _ in range(rows)], "more": [rng.randbytes(4000) for _ in range(rows)]}
    pyarrow.parquet.write_table(pyarrow.table(columns), folder / "in.parquet")


def measure_memory(lines: int, as_table: bool) -> None:
    batch = Batch(str(CHECKPOINTS / "nemo2-llama-embedding/checkpoint"), "/v1/embeddings", padded_embedding, lines)
    peak_memory = PeakMemory()
    files = ("in.parquet", "out.parquet") if as_table else FILES
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_config(folder, batch, CORES)
        if as_table:
            write_table(folder, lines)
        else:
            write_input(folder, batch)
        run_nemoserve(folder, peak_memory, [*files, "--model", "m"] if as_table else files)
        file_sizes = [(folder / name).stat().st_size for name in files]
        require_answers(folder / ("out.parquet.records" if as_table else "out.jsonl"), lines)
    sizes = [*file_sizes, peak_memory.command_bytes, peak_memory.all_bytes]
    print_row(files[0], lines, *(f"{size / 1e6:.0f}" for size in sizes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="`memory`, `table`, or a part of a case's name")
    options = parser.parse_args()
    speed_columns = "vLLM, lines/s", "nemoserve", "Ratio (range)"
    print_heading("Batch", "Lines", "Engine's cores", *speed_columns, "vLLM, start and exit, s", "nemoserve")
    for name, batch in CASES.items():
        if options.only in name:
            for threads in THREADS:
                compare_speed(name, batch, threads, options.rounds)
    print_heading("Input", "Lines", "Input, MB", "Output, MB", "Peak MB, the command", "Peak MB, all processes")
    for name, as_table in (("memory, requests", False), ("memory, table", True)):
        if options.only in name:
            for lines in (5_000, 50_000):
                measure_memory(lines, as_table)


if __name__ == "__main__":
    main()
