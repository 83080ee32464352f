"""Find the nodes that a replica will run on, and ask them what they are."""

import os
import platform
import re
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nemoserve.versions import installed_versions, version_of
from nemoserve_ray import ray_internals
from nemoserve_ray.cluster_probe import live_nodes
from nemoserve_ray.model.placement import Placement
from nemoserve_ray.selftest.report import NodeFacts
from nemoserve_ray.selftest.steps import ANSWER_LIMIT_S, START_LIMIT_S, CheckFailedError

HEAD = "node:__internal_head__"  # A resource that only the head has.

_PLACED_AT_ONCE_S = 5
_GPU_QUERY = ("nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader")


def on_node(node: str, function: Callable[..., object], *arguments: object) -> ray.ObjectRef:
    """Start a call on one node. Its worker ends with it, so that no idle process stays there."""
    place = NodeAffinitySchedulingStrategy(node, soft=False)
    return ray.remote(num_cpus=0, max_calls=1, scheduling_strategy=place)(function).remote(*arguments)


def result_of(references: "ray.ObjectRef | list[ray.ObjectRef]") -> Any:
    return ray.get(references, timeout=ANSWER_LIMIT_S)


def kill(node: str, pid: int) -> None:
    result_of(on_node(node, lambda: os.kill(pid, signal.SIGKILL)))


def nodes_with(resource: str) -> set[str]:
    return {node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get(resource)}


def wait_for_room(placement: Placement, *, can_grow: bool) -> set[str]:
    """The nodes that have room for a replica. Asking for its devices is what makes an autoscaler add them."""
    if not can_grow and not placement.fits(live_nodes()):
        raise CheckFailedError(f"This machine is too small: {placement.shortage(live_nodes())}.")
    group = ray.util.placement_group(placement.bundles, placement.strategy)
    try:
        if not group.wait(_PLACED_AT_ONCE_S):
            print(f"nemoserve: waiting for resources: {_shortage(placement)}.", file=sys.stderr)
        if not any(group.wait(1) for _ in range(START_LIMIT_S)):  # In short waits, since one is deaf to Ctrl-C.
            raise CheckFailedError(f"No room came free within {START_LIMIT_S} s: {_shortage(placement)}.")
        return set(ray.util.placement_group_table(group)["bundles_to_node_id"].values())
    finally:
        ray.util.remove_placement_group(group)


def _shortage(placement: Placement) -> str:
    return placement.shortage(ray_internals.free_resources_by_node())


def nodes_of_replica(replica_id: str) -> set[str]:
    """Serve names a placement group after its replica."""
    groups = [group for group in ray.util.placement_group_table().values() if replica_id in group["name"]]
    return {node for group in groups for node in group["bundles_to_node_id"].values()}


def describe_nodes(nodes: set[str]) -> dict[str, NodeFacts]:
    facts = result_of([on_node(node, describe_this_node) for node in nodes])
    return dict(zip(nodes, facts, strict=True))


def describe_this_node() -> NodeFacts:
    versions = installed_versions() | {
        "torch": version_of("torch"),
        "Python": platform.python_version(),
        "Linux": platform.release(),
    }
    return {"host": socket.gethostname(), "versions": versions, "devices": [_processor(), *_gpus()]}


def _processor() -> str:
    description = Path("/proc/cpuinfo").read_text()
    name = re.search(r"^model name\s*: (.*)", description, re.MULTILINE)
    cores = len(re.findall(r"^processor", description, re.MULTILINE))
    return f"CPU: {name[1] if name else platform.machine()}, {cores} cores"


def _gpus() -> list[str]:
    with suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.run(_GPU_QUERY, capture_output=True, text=True, check=True, timeout=30).stdout
        return ["GPU: {}, {}, driver {}".format(*line.rsplit(", ", 2)) for line in listing.splitlines()]
    return []
