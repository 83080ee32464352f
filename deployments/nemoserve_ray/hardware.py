"""What a config would run on: a running Ray cluster, or else the one that `serve run` would start on this machine."""

import os
import subprocess
from dataclasses import dataclass

import psutil

from nemoserve.config import Device
from nemoserve_ray import ray_internals
from nemoserve_ray.cluster_probe import ask_for_nodes
from nemoserve_ray.cluster_probe import live_nodes as live_nodes
from nemoserve_ray.model.placement import Resources

# By Ray's names, in GiB. Where one name covers several sizes it is the largest, so that no sound config is refused.
_GPU_MEMORY_GIB = {
    "T4": 16,
    "L4": 24,
    "A10G": 24,
    "V100": 32,
    "A100-40G": 40,
    "L40S": 48,
    "A100": 80,
    "A100-80G": 80,
    "H100": 94,
    "H200": 141,
    "B200": 192,
}


@dataclass(frozen=True)
class Hardware:
    name: str
    nodes: list[Resources]
    host_memory: float | None = None
    gpu_memory: float | None = None

    def device_memory(self, device: Device, accelerator_type: str | None) -> float | None:
        if device != "cuda":
            return self.host_memory if device == "cpu" else None
        live = {
            key.removeprefix("accelerator_type:")
            for node in self.nodes
            for key in node
            if key.startswith("accelerator_type:")
        }
        if self.gpu_memory and (accelerator_type is None or accelerator_type in live):
            return self.gpu_memory
        sizes = [_GPU_MEMORY_GIB.get(kind) for kind in ([accelerator_type] if accelerator_type else live)]
        return None if not sizes or None in sizes else max(filter(None, sizes)) * 2**30


def survey(address: str | None) -> Hardware:
    """It contacts only a cluster that it is told of, by `address` or RAY_ADDRESS."""
    address = _meant_address(address)
    if address == "local":
        return Hardware(
            "this machine", [ray_internals.local_resources()], psutil.virtual_memory().total, _local_gpu_memory()
        )
    return Hardware("the running cluster", ask_for_nodes(address))


def require_reachable(address: str) -> None:
    """Raises ConfigError within seconds where `ray.init(address)` would wait for minutes. It takes "auto" too."""
    address = _meant_address(address)
    if address != "local":
        ask_for_nodes(address)


def cluster_to_join() -> str:
    """Where `serve run` deploys, or "local" if it starts Ray itself. It contacts nothing."""
    return os.environ.get("RAY_ADDRESS") or ("auto" if ray_internals.local_cluster_is_running() else "local")


def _meant_address(address: str | None) -> str:
    if address and address != "auto":
        return address
    return os.environ.get("RAY_ADDRESS") or address or "local"  # To Ray as well, the variable says what "auto" means.


def _local_gpu_memory() -> float | None:
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        return (
            max(map(float, subprocess.run(query, capture_output=True, check=True, timeout=10).stdout.split())) * 2**20
        )
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
