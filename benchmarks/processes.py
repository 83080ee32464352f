"""Read how much CPU time and memory running processes have used."""

import contextlib
from collections.abc import Iterable

import psutil


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    """Without their descendants. A process that has ended counts for nothing."""
    seconds = 0.0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            seconds += times.user + times.system
    return seconds


def resident_mb(processes: Iterable[psutil.Process]) -> float:
    """With their descendants, each counted once."""
    family = {member for process in processes for member in with_descendants(process)}
    resident_bytes: int = sum(member.memory_info().rss for member in family)
    return resident_bytes / 1e6


def with_descendants(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]
