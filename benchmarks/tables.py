"""Summarise measurements, and print them as Markdown tables."""

import statistics
from collections.abc import Sequence


def p99(values: Sequence[float]) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[-1]


def median_and_range(values: Sequence[float], form: str = ".2f") -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def ratios_of(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    """The ratio within each round, which cancels the drift in the machine's speed between rounds."""
    return [numerator / denominator for numerator, denominator in zip(numerators, denominators, strict=True)]


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def heading(*columns: str) -> str:
    rule = "|---" * len(columns) + "|"
    return f"{row(*columns)}\n{rule}"


def print_heading(*columns: str) -> None:
    """Start a table, after an empty line."""
    print(f"\n{heading(*columns)}")


def print_row(*cells: object) -> None:
    print(row(*cells), flush=True)
