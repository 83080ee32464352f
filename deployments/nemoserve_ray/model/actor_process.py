"""Set up a Ray actor's process to run an engine: its environment, and the log file that its output goes to."""

import os
import re
import sys
from pathlib import Path

import ray

from nemoserve_ray import ray_internals

_STDOUT, _STDERR = 1, 2
_LOG_TAIL_BYTES = 200_000
_EXCEPTION_LINE = re.compile(r"\b\w*(?:Error|Exception): .+")


def prepare_environment(threads: int | None) -> None:
    """`threads` is how many a CPU worker computes on, and None on other devices."""
    # Without it the engine core, a subprocess, starts a Ray cluster of its own.
    os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
    if threads:
        os.environ["OMP_NUM_THREADS"] = str(threads)
    # Ray names the Neuron cores in a variable that the plugin refuses to find set.
    if cores := os.environ.pop("NEURON_RT_VISIBLE_CORES", None):
        os.environ["NEURON_VISIBLE_DEVICES"] = cores


def log_to_file(name: str) -> Path:
    """Send what this process and its children print to a file, since Ray would copy it all to the terminal."""
    path = ray_internals.log_folder() / "serve" / f"engine_{name}.log"
    path.parent.mkdir(exist_ok=True)
    with open(path, "ab") as log:
        os.dup2(log.fileno(), _STDOUT)
        os.dup2(log.fileno(), _STDERR)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__  # Serve's stand-ins buffer, and a crash would lose the end.
    return path


def root_cause(error: Exception, log: Path, logged_before: int = 0) -> str:
    """Say in one line why an engine did not start. The first `logged_before` bytes of the log are of earlier starts.

    The engine core fails in another process, and then all that vLLM raises here is a pointer to its log.
    """
    if "root cause" in str(error):
        with open(log, "rb") as file:
            file.seek(max(logged_before, log.stat().st_size - _LOG_TAIL_BYTES))
            tail = file.read().decode(errors="replace")
        if match := _EXCEPTION_LINE.search(tail):
            return match[0]
    one_line = " ".join(str(error).split())
    return f"{type(error).__name__}: {one_line}"
