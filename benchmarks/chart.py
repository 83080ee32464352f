"""Draw the serving benchmark's throughput, relative to vLLM's own server."""

import statistics
from pathlib import Path

from benchmarks.servers import NEMOSERVE, ROUTER

# For each server: how far its bar is from the middle of a group, and its colour.
BARS = {ROUTER: (-0.2, "#aaaaaa"), NEMOSERVE: (0.2, "#2f7d32")}
BAR_WIDTH = 0.38

Ratios = dict[str, list[float]]
"""Each server's throughput in each round, over that of vLLM's own server."""


def draw(ratios_by_load: dict[str, Ratios], path: Path) -> None:
    """A group of bars for each load, with a line for the range of the rounds."""
    from matplotlib.figure import Figure

    figure = Figure((8, 3.6), layout="constrained")
    axes = figure.subplots()
    groups = range(len(ratios_by_load))
    for server, (offset, color) in BARS.items():
        rounds_by_load = [ratios[server] for ratios in ratios_by_load.values()]
        positions = [group + offset for group in groups]
        medians = [statistics.median(rounds) for rounds in rounds_by_load]
        lowest = [min(rounds) for rounds in rounds_by_load]
        highest = [max(rounds) for rounds in rounds_by_load]
        bars = axes.bar(positions, medians, BAR_WIDTH, color=color, label=server)
        axes.bar_label(bars, fmt="%.2f", label_type="center", color="white", weight="bold")
        axes.vlines(positions, lowest, highest, "black", linewidth=1)
    axes.axhline(1, color="black", linestyle=":", linewidth=1, label="vLLM's own server")
    axes.set_xticks(groups, [title.replace(", ", "\n") for title in ratios_by_load])
    axes.set_ylabel("Tokens a second, as a ratio\n(median and range of the rounds)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)
