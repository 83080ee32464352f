"""vLLM's Ray executor, for the two kinds of placement group that it refuses.

It knows no Ray resource for CPUs. And it wants one device in each bundle, whereas only a bundle that holds a whole
pipeline stage keeps that stage on one node. Both checks are functions that its module looks up by name.
"""

import os
from typing import Any

import ray
from vllm.platforms import current_platform
from vllm.v1.executor import ray_executor_v2

# vLLM hands its variables to a worker only after that has imported torch, which reads these as it loads.
_READ_BY_TORCH = ("TORCH_COMPILE_DISABLE", "OMP_NUM_THREADS")


class CpuWorker(ray_executor_v2.RayWorkerProc):
    def get_node_and_physical_gpu_ids(self) -> tuple[str, list[int]]:
        return ray.get_runtime_context().get_node_id(), []


class BundleExecutor(ray_executor_v2.RayExecutorV2):
    def _init_executor(self) -> None:
        # For good: this is the engine core's process, which has no other executor.
        ray_executor_v2.initialize_ray_cluster = _connect
        ray_executor_v2.get_bundles_sorted_by_node = self._places
        if current_platform.is_cpu():
            ray_executor_v2.RayWorkerProc = CpuWorker
        super()._init_executor()

    def _build_runtime_env(self) -> dict[str, Any]:
        runtime_env: dict[str, Any] = super()._build_runtime_env()
        if current_platform.is_cpu():
            runtime_env["env_vars"] |= {name: os.environ[name] for name in _READ_BY_TORCH if name in os.environ}
        return runtime_env

    def _get_actor_resource_kwargs(self) -> dict[str, Any]:
        return {} if current_platform.is_cpu() else dict(super()._get_actor_resource_kwargs())

    def _places(self, group: Any) -> list[tuple[int, str, str]]:
        """Each rank's bundle, node and address. vLLM numbers ranks stage by stage."""
        nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
        addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
        # vLLM takes the first ranks for those that share memory with the engine core.
        here = ray.get_runtime_context().get_node_id()
        bundles = sorted(nodes, key=lambda bundle: (nodes[bundle] != here, nodes[bundle], bundle))
        workers_each = self.world_size // len(bundles)
        return [(bundle, nodes[bundle], addresses[nodes[bundle]]) for bundle in bundles for _ in range(workers_each)]


def _connect(parallel_config: Any, **_: Any) -> None:
    if not ray.is_initialized():
        ray.init(runtime_env=parallel_config.ray_runtime_env)
