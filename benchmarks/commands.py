"""Measure the time and peak memory of a whole command that reads and writes files."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

NEMOSERVE = Path(sys.executable).with_name("nemoserve")
# A small parent, because a child's peak memory starts from its parent's.
_PRINT_PEAK_KIB = """
import os, sys
_, status, usage = os.wait4(os.spawnvp(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print(usage.ru_maxrss)
sys.exit(status != 0)
"""


class Cost(NamedTuple):
    seconds: float  # Until the command's output is on disk.
    peak_mb: float  # Resident.


def cost_of(*command: str | Path) -> Cost:
    """Run the command. If it fails, the benchmark ends."""
    start = time.perf_counter()
    result = subprocess.run([sys.executable, "-S", "-c", _PRINT_PEAK_KIB, *command], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    os.sync()
    seconds = time.perf_counter() - start
    peak_kib = int(result.stdout.split()[-1])
    return Cost(seconds, peak_kib * 1024 / 1e6)


def files_of(source: Path) -> list[Path]:
    return [source] if source.is_file() else [path for path in source.rglob("*") if path.is_file()]


def prepare_page_cache(source: Path, cold: bool) -> None:
    """Have the page cache hold all of the source, or if `cold` none of it, so that every command starts alike."""
    os.sync()
    for path in files_of(source):
        with open(path, "rb") as file:
            if cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            else:
                while file.read(2**24):
                    pass
