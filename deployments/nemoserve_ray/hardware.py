"""What a config would run on: a running Ray cluster, or else the one that `serve run` would start on this machine.

An address here is one that `ray.init` takes: "local" starts a new cluster, and "auto" joins one that is running.
"""

import os
import subprocess
from dataclasses import dataclass

import psutil

from nemoserve.config import Device
from nemoserve_ray import ray_internals
from nemoserve_ray.cluster_probe import ask_for_nodes
from nemoserve_ray.model.placement import Resources

_MIB = 2**20
_GIB = 2**30
_NVIDIA_SMI_TIMEOUT_S = 10
_ACCELERATOR_TYPE_PREFIX = "accelerator_type:"  # Ray gives a GPU node a resource such as `accelerator_type:H100`.

# By Ray's names. Where one name covers several sizes it is the largest, so that no sound config is refused.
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
    """The nodes of a cluster. The sizes of memory, in bytes, are measured only if the cluster is this machine."""

    name: str  # How messages speak of it, such as "this machine".
    nodes: list[Resources]
    host_memory: float | None = None
    gpu_memory: float | None = None

    def device_memory(self, device: Device, accelerator_type: str | None) -> float | None:
        """Return the bytes of memory of one device, or None if that is not known."""
        if device == "cpu":
            return self.host_memory
        if device != "cuda":
            return None

        types_in_cluster = self._accelerator_types()
        if self.gpu_memory and (accelerator_type is None or accelerator_type in types_in_cluster):
            return self.gpu_memory
        possible_types = {accelerator_type} if accelerator_type else types_in_cluster
        if not possible_types or not possible_types.issubset(_GPU_MEMORY_GIB):
            return None
        return max(_GPU_MEMORY_GIB[gpu_type] for gpu_type in possible_types) * _GIB

    def _accelerator_types(self) -> set[str]:
        return {
            resource.removeprefix(_ACCELERATOR_TYPE_PREFIX)
            for node in self.nodes
            for resource in node
            if resource.startswith(_ACCELERATOR_TYPE_PREFIX)
        }


def find_hardware(address: str | None) -> Hardware:
    """Describe the cluster that `address` or RAY_ADDRESS names, or else this machine. No other cluster is contacted."""
    address = _resolve_address(address)
    if address != "local":
        return Hardware("the running cluster", ask_for_nodes(address))
    return Hardware(
        "this machine",
        nodes=[ray_internals.local_resources()],
        host_memory=psutil.virtual_memory().total,
        gpu_memory=_local_gpu_memory(),
    )


def require_reachable(address: str) -> None:
    """Raise ConfigError within seconds where `ray.init(address)` would wait for minutes. It takes "auto" too."""
    address = _resolve_address(address)
    if address != "local":
        ask_for_nodes(address)


def cluster_to_join() -> str:
    """Return the address that `serve run` deploys to, or "local" if it starts Ray itself. It contacts nothing."""
    address = os.environ.get("RAY_ADDRESS")
    if address:
        return address
    return "auto" if ray_internals.local_cluster_is_running() else "local"


def _resolve_address(address: str | None) -> str:
    if address and address != "auto":
        return address
    return os.environ.get("RAY_ADDRESS") or address or "local"  # To Ray as well, the variable says what "auto" means.


def _local_gpu_memory() -> float | None:
    """Return the bytes of this machine's largest GPU, or None if `nvidia-smi` shows none."""
    command = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        result = subprocess.run(command, capture_output=True, check=True, timeout=_NVIDIA_SMI_TIMEOUT_S)
        return max(float(size_mib) for size_mib in result.stdout.split()) * _MIB
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
