"""The Ray cluster inside a RayService or a RayJob."""

import json
from collections.abc import Iterable
from importlib.metadata import version

from nemoserve_ray.kubernetes.groups import Group
from nemoserve_ray.kubernetes.pods import Serving, head_pod, worker_pod
from nemoserve_ray.kubernetes.settings import Json, ManifestSettings
from nemoserve_ray.kubernetes.shapes import PodShape


def ray_cluster(settings: ManifestSettings, groups: Iterable[Group], serving: Serving | None = None) -> Json:
    return {
        "rayVersion": version("ray"),
        "authOptions": {"mode": "token"},
        "enableInTreeAutoscaling": True,
        "autoscalerOptions": {"version": "v2", "idleTimeoutSeconds": 120},
        "headGroupSpec": {
            "rayStartParams": {"num-cpus": "0", "num-gpus": "0"},
            "template": head_pod(settings, serving),
        },
        "workerGroupSpecs": [
            {
                "groupName": group.shape.name,
                "replicas": group.at_start,
                "minReplicas": group.fewest,
                "maxReplicas": group.most,
                "rayStartParams": _start_parameters(group.shape),
                "template": worker_pod(settings, group.shape, serving),
            }
            for group in groups
        ],
    }


def _start_parameters(shape: PodShape) -> dict[str, str]:
    """Ray's autoscaler reads these while the group has no pod. CPU work stays off the accelerators' pods."""
    resources = {shape.resource: 1}
    if shape.device == "neuron":
        resources["neuron_cores"] = shape.devices
    if shape.accelerator_type:
        resources[f"accelerator_type:{shape.accelerator_type}"] = 1
    return {
        "num-cpus": str(shape.devices if shape.device == "cpu" else 0),
        "resources": json.dumps(json.dumps(resources)),  # The second is the shell's quoting.
    }
