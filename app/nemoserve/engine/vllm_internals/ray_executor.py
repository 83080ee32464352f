"""vLLM's Ray executor, changed to accept two kinds of placement group that it refuses.

It knows no Ray resource for CPUs. And it wants one device in each bundle (a set of resources that Ray reserves on one
node), whereas only a bundle that holds a whole pipeline stage keeps that stage on one node. Both checks are in
functions that its module looks up by name, so they can be replaced.
"""

import os
from typing import NamedTuple

import ray
from ray.util.placement_group import PlacementGroup
from vllm.config import ParallelConfig
from vllm.platforms import current_platform
from vllm.v1.executor import ray_executor_v2

from nemoserve.json_types import JsonObject

# vLLM hands its variables to a worker only after that has imported torch, which reads these as it loads.
_VARIABLES_READ_BY_TORCH = ("TORCH_COMPILE_DISABLE", "OMP_NUM_THREADS")


class _WorkerPlace(NamedTuple):
    """Where one worker runs. vLLM unpacks it in this order."""

    bundle_index: int
    node_id: str
    node_address: str


class CpuWorker(ray_executor_v2.RayWorkerProc):
    """vLLM's Ray worker, for a node that has no GPUs to report."""

    def get_node_and_physical_gpu_ids(self) -> tuple[str, list[int]]:
        return ray.get_runtime_context().get_node_id(), []


class BundleExecutor(ray_executor_v2.RayExecutorV2):
    """Spreads the workers evenly over the bundles of the replica's placement group, whatever those hold."""

    def _init_executor(self) -> None:
        # These are never undone: this is the engine core's process, which has no other executor.
        ray_executor_v2.initialize_ray_cluster = _connect_to_ray
        ray_executor_v2.get_bundles_sorted_by_node = self._worker_places
        if current_platform.is_cpu():
            ray_executor_v2.RayWorkerProc = CpuWorker
        super()._init_executor()

    def _build_runtime_env(self) -> JsonObject:
        runtime_env: JsonObject = super()._build_runtime_env()
        if current_platform.is_cpu():
            for name in _VARIABLES_READ_BY_TORCH:
                if name in os.environ:
                    runtime_env["env_vars"][name] = os.environ[name]
        return runtime_env

    def _get_actor_resource_kwargs(self) -> JsonObject:
        return {} if current_platform.is_cpu() else dict(super()._get_actor_resource_kwargs())

    def _worker_places(self, group: PlacementGroup) -> list[_WorkerPlace]:
        """Returns a place for each rank. vLLM numbers the ranks stage by stage."""
        node_of_bundle = ray.util.placement_group_table(group)["bundles_to_node_id"]
        address_of_node = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
        this_node = ray.get_runtime_context().get_node_id()
        bundles_by_node = sorted(node_of_bundle, key=lambda bundle: (node_of_bundle[bundle], bundle))
        # This node's come first, since vLLM takes the first ranks for those that share memory with the engine core.
        local_bundles = [bundle for bundle in bundles_by_node if node_of_bundle[bundle] == this_node]
        remote_bundles = [bundle for bundle in bundles_by_node if node_of_bundle[bundle] != this_node]
        workers_per_bundle = self.world_size // len(node_of_bundle)
        places = []
        for bundle in local_bundles + remote_bundles:
            node = node_of_bundle[bundle]
            places += [_WorkerPlace(bundle, node, address_of_node[node])] * workers_per_bundle
        return places


def _connect_to_ray(parallel_config: ParallelConfig, **_: object) -> None:
    """Stands in for vLLM's `initialize_ray_cluster`, without its checks of the placement group."""
    if not ray.is_initialized():
        ray.init(runtime_env=parallel_config.ray_runtime_env)
