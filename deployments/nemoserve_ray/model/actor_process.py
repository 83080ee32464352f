"""Make a Ray actor's process, and the nodes of its placement group, fit to run an engine."""

import asyncio
import os
import re
import socket
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nemoserve.engine.supervision.watchdog import Vitals, read_vitals
from nemoserve.errors import EngineStartError
from nemoserve_ray import ray_internals

_LOG_TAIL_BYTES = 200_000
_VITALS_TIMEOUT_S = 5
_EXCEPTION_LINE = re.compile(r"\b\w*(?:Error|Exception): .+")

T = TypeVar("T")


def prepare_environment(threads: int | None) -> None:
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
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__  # Serve's stand-ins buffer, and a crash would lose the end.
    return path


def root_cause(error: Exception, log: Path, logged_before: int = 0) -> str:
    """The engine core fails in another process, and all that vLLM raises here is a pointer to its log."""
    if "root cause" in str(error):
        with open(log, "rb") as file:
            file.seek(max(logged_before, log.stat().st_size - _LOG_TAIL_BYTES))
            if match := _EXCEPTION_LINE.search(file.read().decode(errors="replace")):
                return match[0]
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def nodes_of_the_group() -> set[str]:
    group = ray.util.get_current_placement_group()
    return set(ray.util.placement_group_table(group)["bundles_to_node_id"].values())


async def require_folder_on_every_node(folder: Path) -> None:
    for problem in await asyncio.gather(*(_on_node(node, _folder_problem, folder) for node in nodes_of_the_group())):
        if problem:
            raise EngineStartError(problem)


def _folder_problem(folder: Path) -> str | None:
    if os.access(folder / "config.json", os.R_OK):
        return None
    node = (
        f"{socket.gethostname()} ({ray.util.get_node_ip_address()}, id {ray.get_runtime_context().get_node_id()[:12]})"
    )
    return (
        f"The node {node} cannot read the model at {folder}. Put that path on storage that every node mounts: "
        "`cache_dir` for converted models, HF_HOME for Hub models."
    )


async def vitals_of(processes: Iterable[tuple[str | None, int]]) -> list[Vitals]:
    pids: dict[str | None, list[int]] = defaultdict(list)
    for node, pid in processes:
        pids[node].append(pid)
    readings = (asyncio.wait_for(_on_node(node, read_vitals, pids[node]), _VITALS_TIMEOUT_S) for node in pids)
    # A node that does not answer shows no sign of life, which is all that the watchdog needs to know.
    results = await asyncio.gather(*readings, return_exceptions=True)
    return [vitals for result in results if isinstance(result, list) for vitals in result]


async def _on_node(node: str | None, function: Callable[[Any], T], argument: Any) -> T:
    if node in (None, ray.get_runtime_context().get_node_id()):
        return await asyncio.to_thread(function, argument)
    task = ray.remote(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))(function)
    result: T = await task.remote(argument)
    return result
