"""Ask the nodes of this actor's placement group about what only they can see: their disks and their processes."""

import asyncio
import os
import socket
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nemoserve.engine.interface import EngineProcess
from nemoserve.engine.supervision.watchdog import Vitals, read_vitals
from nemoserve.errors import EngineStartError

_VITALS_TIMEOUT_S = 5

Argument = TypeVar("Argument")
Result = TypeVar("Result")


def node_ids() -> set[str]:
    group = ray.util.get_current_placement_group()
    return set(ray.util.placement_group_table(group)["bundles_to_node_id"].values())


async def require_folder_on_every_node(folder: Path) -> None:
    """Each worker reads the model from its own node's disk."""
    problems = await asyncio.gather(*(_run_on_node(node, _why_unreadable, folder) for node in node_ids()))
    for problem in problems:
        if problem:
            raise EngineStartError(problem)


def _why_unreadable(folder: Path) -> str | None:
    if os.access(folder / "config.json", os.R_OK):
        return None
    short_id = ray.get_runtime_context().get_node_id()[:12]
    node = f"{socket.gethostname()} ({ray.util.get_node_ip_address()}, id {short_id})"
    return (
        f"The node {node} cannot read the model at {folder}. Put that path on storage that every node mounts: "
        "`cache_dir` for converted models, HF_HOME for Hub models. Or put `cache_dir` in a bucket."
    )


async def vitals_of(processes: Iterable[EngineProcess]) -> list[Vitals]:
    """Read the signs of life of an engine's processes, each on its own node."""
    pids_by_node: dict[str | None, list[int]] = defaultdict(list)
    for process in processes:
        pids_by_node[process.node_id].append(process.pid)
    readings = [
        asyncio.wait_for(_run_on_node(node, read_vitals, pids), _VITALS_TIMEOUT_S)
        for node, pids in pids_by_node.items()
    ]
    vitals: list[Vitals] = []
    for result in await asyncio.gather(*readings, return_exceptions=True):
        # A node that does not answer shows no sign of life, which is all that the watchdog needs to know.
        if isinstance(result, list):
            vitals += result
    return vitals


async def _run_on_node(node: str | None, function: Callable[[Argument], Result], argument: Argument) -> Result:
    if node in (None, ray.get_runtime_context().get_node_id()):
        return await asyncio.to_thread(function, argument)
    task = ray.remote(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))(function)
    result: Result = await task.remote(argument)
    return result
