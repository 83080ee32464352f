"""The spec of the Ray cluster inside a RayService or a RayJob."""

import json
from collections.abc import Iterable
from importlib.metadata import version

from nemoserve.json_types import JsonObject
from nemoserve_ray.kubernetes.groups import WorkerGroup
from nemoserve_ray.kubernetes.pods import ServiceOptions, head_pod, worker_pod
from nemoserve_ray.kubernetes.settings import ManifestSettings
from nemoserve_ray.kubernetes.shapes import PodShape

_IDLE_POD_TIMEOUT_S = 120


def ray_cluster(
    settings: ManifestSettings, groups: Iterable[WorkerGroup], service: ServiceOptions | None = None
) -> JsonObject:
    """A head that offers no CPUs or GPUs to Ray, and the worker groups. `service` is None for a job's cluster."""
    return {
        "rayVersion": version("ray"),
        "authOptions": {"mode": "token"},
        "enableInTreeAutoscaling": True,
        "autoscalerOptions": {"version": "v2", "idleTimeoutSeconds": _IDLE_POD_TIMEOUT_S},
        "headGroupSpec": {
            "rayStartParams": {"num-cpus": "0", "num-gpus": "0"},
            "template": head_pod(settings, service),
        },
        "workerGroupSpecs": [
            {
                "groupName": group.shape.group_name,
                "replicas": group.initial_pods,
                "minReplicas": group.min_pods,
                "maxReplicas": group.max_pods,
                "rayStartParams": _start_parameters(group.shape),
                "template": worker_pod(settings, group.shape, service),
            }
            for group in groups
        ],
    }


def _start_parameters(shape: PodShape) -> dict[str, str]:
    """The flags of `ray start` in a worker pod. Ray's autoscaler also reads them, while the group has no pod."""
    resources = {shape.ray_resource: 1}
    if shape.device == "neuron":
        resources["neuron_cores"] = shape.devices
    if shape.accelerator_type:
        resources[f"accelerator_type:{shape.accelerator_type}"] = 1
    cpus = shape.devices if shape.device == "cpu" else 0  # This keeps CPU work off the accelerators' pods.
    quoted_for_the_shell = json.dumps(json.dumps(resources))
    return {"num-cpus": str(cpus), "resources": quoted_for_the_shell}
