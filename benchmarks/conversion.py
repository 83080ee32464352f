"""Time and memory of `nemoserve convert`, as whole commands flushed to disk, beside `cp` of the same bytes.

python -m benchmarks.conversion [--folder SCRATCH] [--rounds N] [--cold] [--only TEXT]

A second table times the planning alone, for a model with very many tensors. `--only MoE` and `--only DeepSeek` run
the cases with experts.
"""

import argparse
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.checkpoints import deepseek_v3, llama, qwen3_moe
from benchmarks.commands import NEMOSERVE, Cost, cost_of, files_of, prepare_page_cache
from benchmarks.megatron_writer import write_per_rank, write_torch_dist, write_zarr
from benchmarks.rounds import alternating
from benchmarks.tables import heading, median_and_range, print_heading, print_row, ratios_of

Generate = Callable[[Path], Path]
"""Writes a checkpoint into a scratch folder, and returns its path."""

MOE = "torch_dist, 3 GB Qwen3 MoE"
CONVERSION_CASES: dict[str, Generate] = {
    "zarr, 0.3 GB": partial(llama.generate, write=write_zarr, layers=2, packing="tar"),
    "zarr, 3 GB": partial(llama.generate, write=write_zarr, layers=31, packing="tar"),
    "torch_dist, 0.3 GB": partial(llama.generate, write=write_torch_dist, layers=2),
    "torch_dist, 3 GB": partial(llama.generate, write=write_torch_dist, layers=31),
    "torch_dist, 2 GB embedding": partial(llama.generate, write=write_torch_dist, layers=1, vocabulary=512_000),
    MOE: qwen3_moe.generate,
    "per-rank, 3 GB": partial(llama.generate, write=write_per_rank, layers=31, packing="tar"),
}
PLANNING_CASES: dict[str, Generate] = {
    "DeepSeek V3, no save plans": partial(deepseek_v3.generate, save_plans=False),
    "DeepSeek V3, with save plans": partial(deepseek_v3.generate, save_plans=True),
}
MOE_TARGET_RATIO = 1.3
MOE_TARGET_MB = 256
PLANNING_TARGET_S = 10


class Comparison(NamedTuple):
    """The seconds of a command and of `cp` in each round, and the most memory that the command took."""

    copy_s: list[float]
    command_s: list[float]
    peak_mb: float

    @property
    def ratios(self) -> list[float]:
        return ratios_of(self.command_s, self.copy_s)

    def cells(self) -> list[str]:
        return [
            f"{statistics.median(self.copy_s):.2f}",
            f"{statistics.median(self.command_s):.2f}",
            median_and_range(self.ratios),
            f"{self.peak_mb:.0f}",
        ]


def compare_with_copy(
    command: list[str | Path], source: Path, output: Path, rounds: int, cold: bool, peer: list[str | Path] | None = None
) -> Comparison:
    """Run the command and a `cp` of the source, or else `peer`, in turns. `output` is removed before each."""
    commands: dict[str, list[str | Path]] = {
        "command": command,
        "cp": peer or ["cp", "-r", "--reflink=never", source, output],
    }
    costs: dict[str, list[Cost]] = {name: [] for name in commands}
    for round_index in range(rounds):
        for name in alternating(commands, round_index):
            subprocess.run(["rm", "-rf", output], check=True)
            prepare_page_cache(source, cold)
            costs[name].append(cost_of(*commands[name]))
    return Comparison(
        copy_s=[cost.seconds for cost in costs["cp"]],
        command_s=[cost.seconds for cost in costs["command"]],
        peak_mb=max(cost.peak_mb for cost in costs["command"]),
    )


def median_seconds(*command: str | Path, runs: int) -> float:
    return statistics.median(cost_of(*command).seconds for _ in range(runs))


def print_target(target: str, is_met: bool) -> None:
    print(f"\nTarget for {target}: {'met' if is_met else 'MISSED'}")


def time_conversions(names: list[str], folder: str | None, rounds: int, cold: bool) -> None:
    print(heading("Checkpoint", "GB read", "`cp`, s", "`convert`, s", "Ratio (range)", "Peak MB", "`inspect`, s"))
    results = {}
    for name in names:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            source = CONVERSION_CASES[name](Path(scratch))
            output = Path(scratch, "out")
            results[name] = compare_with_copy([NEMOSERVE, "convert", source, output], source, output, rounds, cold)
            source_gb = sum(path.stat().st_size for path in files_of(source)) / 1e9
            inspect_s = median_seconds(NEMOSERVE, "inspect", source, runs=3)
        print_row(name, f"{source_gb:.2f}", *results[name].cells(), f"{inspect_s:.2f}")
    if moe := results.get(MOE):
        is_met = statistics.median(moe.ratios) <= MOE_TARGET_RATIO and moe.peak_mb < MOE_TARGET_MB
        print_target(f"the Qwen3 MoE, at most {MOE_TARGET_RATIO} times `cp` and under {MOE_TARGET_MB} MB", is_met)


def time_planning(names: list[str], folder: str | None, rounds: int, cold: bool) -> None:
    """`nemoserve inspect` plans a conversion and reads no weights, so its cost follows the number of chunks."""
    print_heading("Checkpoint to plan", "`.metadata`, MB", "`cp`, s", "`inspect`, s", "Ratio (range)", "Peak MB")
    medians_s = []
    for name in names:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            source = PLANNING_CASES[name](Path(scratch))
            result = compare_with_copy([NEMOSERVE, "inspect", source], source, Path(scratch, "out"), rounds, cold)
            metadata_mb = next(source.rglob(".metadata")).stat().st_size / 1e6
        print_row(name, f"{metadata_mb:.1f}", *result.cells())
        medians_s.append(statistics.median(result.command_s))
    print_target(f"planning, under {PLANNING_TARGET_S} s", max(medians_s) < PLANNING_TARGET_S)


def time_gzip(folder: str | None, rounds: int, cold: bool) -> None:
    """`inspect` writes nothing, so the inflater beside it writes nothing either."""
    print_heading("A gzipped archive of 1.2 GB", "Inflater, s", "nemoserve, s", "Ratio (range)", "Peak MB")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        source = llama.generate(Path(scratch), write_zarr, layers=11, packing="gzip")
        output = Path(scratch, "out")
        for inflater in ("igzip", "pigz"):
            for name, command, target in (("convert", [source, output], output), ("inspect", [source], "/dev/null")):
                peer: list[str | Path] = ["sh", "-c", f'{inflater} -dc < "$0" > "$1"', source, target]
                result = compare_with_copy([NEMOSERVE, name, *command], source, output, rounds, cold, peer)
                print_row(f"`{name}`, to `{inflater} -d`", *result.cells())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--folder", help="where to put up to 7 GB; it must be on a disk (default: the temporary folder)"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cold", action="store_true", help="drop the source from the page cache before each command")
    parser.add_argument("--only", default="", help="run the cases whose name holds this text")
    options = parser.parse_args()
    if names := [name for name in CONVERSION_CASES if options.only in name]:
        time_conversions(names, options.folder, options.rounds, options.cold)
    if options.only in "gzip":
        time_gzip(options.folder, options.rounds, options.cold)
    if names := [name for name in PLANNING_CASES if options.only in name]:
        time_planning(names, options.folder, options.rounds, options.cold)
    print(f"\n`--help`: {median_seconds(NEMOSERVE, '--help', runs=5):.2f} s")


if __name__ == "__main__":
    main()
