"""A RayService, or a RayJob for a batch, from a serve config."""

import json
import math
import re
import shlex
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

import yaml

from nemoserve.config import IngressArgs, parse
from nemoserve.errors import ConfigError
from nemoserve_ray.cards import builder_name
from nemoserve_ray.kubernetes.config import cluster_config
from nemoserve_ray.kubernetes.groups import Group, PodShape, worker_groups
from nemoserve_ray.kubernetes.pods import Json, head_pod, without_empty, worker_pod
from nemoserve_ray.kubernetes.settings import Settings
from nemoserve_ray.serve_config import models_of

_NAME = re.compile(r"[a-z]([a-z0-9-]{0,45}[a-z0-9])?")  # KubeRay adds to it, and must stay within 63 characters.
_GRACE_MARGIN_S = 60
_CONFIG_VARIABLE = "NEMOSERVE_BATCH_CONFIG"
_INGRESS_PODS = 128


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, "|" if "\n" in data else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def to_yaml(document: Json) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, width=120)


def ray_service(given: Json, settings: Settings, note: Callable[[str], None]) -> Json:
    models_of(given)
    config = cluster_config(given, settings, note)
    models = models_of(config).values()
    entries = (entry for entry in config["applications"] if builder_name(entry["import_path"]) == "build_ingress")
    ingress = parse(IngressArgs, next(entries).get("args") or {})
    drain_s = math.ceil(max((args.drain_timeout_s for args in models), default=0))
    groups = worker_groups(models)
    if not ingress.on_head:
        most = ingress.autoscaling.max_replicas
        groups.append(Group(PodShape("cpu", 4, 0, None), 1, -(-most // 4) if most else _INGRESS_PODS))
    # Serve reads `controller_options` only when it first starts, so the pods carry the same switches.
    environment = config["controller_options"]["runtime_env"]["env_vars"]
    cluster = _cluster(settings, environment, groups, drain_s + _GRACE_MARGIN_S, serving=True, keys=not ingress.on_head)
    if settings.redis:
        password = {"secretKeyRef": {"name": settings.keys_secret, "key": "REDIS_PASSWORD", "optional": True}}
        cluster["gcsFaultToleranceOptions"] = {"redisAddress": settings.redis, "redisPassword": {"valueFrom": password}}
    spec = {
        "upgradeStrategy": {"type": "None" if settings.in_place else "NewCluster"},
        "rayClusterDeletionDelaySeconds": drain_s + _GRACE_MARGIN_S,  # For the streams that the old cluster still has.
        "serveConfigV2": to_yaml(config),
        "rayClusterConfig": cluster,
    }
    return _resource("RayService", settings, spec)


def ray_job(given: Json, settings: Settings, files: Sequence[str], note: Callable[[str], None]) -> Json:
    models_of(given, served=False)
    if outside := [path for path in files if not settings.mounts(path)]:
        raise ConfigError(f"{outside[0]} is on no volume, so the job could not reach it. Add --volume CLAIM:PATH.")
    config = {"applications": cluster_config(given, settings, note)["applications"]}
    # The models take turns, and each takes the replicas that are there when it starts.
    alone = [group for args in models_of(config, served=False).values() for group in worker_groups([args])]
    most = {group.shape: group.most for group in sorted(alone, key=lambda group: group.most)}
    groups = [Group(shape, pods, pods) for shape, pods in most.items()]
    command = shlex.join(["nemoserve", "batch", *files, "--config", "/dev/stdin", "--address", "auto"])
    spec = {
        "entrypoint": f"printenv {_CONFIG_VARIABLE} | {command}",
        "runtimeEnvYAML": to_yaml({"env_vars": {_CONFIG_VARIABLE: to_yaml(config)}}),
        "submissionMode": "HTTPMode",  # So that no shell but the job's own reads the entrypoint.
        "backoffLimit": 2,  # Another try goes on where the last one stopped.
        "shutdownAfterJobFinishes": True,
        "rayClusterSpec": _cluster(settings, {}, groups, _GRACE_MARGIN_S, serving=False, keys=False),
    }
    return _resource("RayJob", settings, spec)


def _resource(kind: str, settings: Settings, spec: Json) -> Json:
    if not _NAME.fullmatch(settings.name):
        raise ConfigError(
            f"--name {settings.name!r} must be up to 47 lower-case letters, digits and `-`, from a letter."
        )
    metadata = without_empty({"name": settings.name, "namespace": settings.namespace})
    return {"apiVersion": "ray.io/v1", "kind": kind, "metadata": metadata, "spec": spec}


def _cluster(
    settings: Settings, environment: Json, groups: list[Group], grace_s: int, *, serving: bool, keys: bool
) -> Json:
    return {
        "rayVersion": version("ray"),
        "authOptions": {"mode": "token"},
        "enableInTreeAutoscaling": True,
        "autoscalerOptions": {"version": "v2", "idleTimeoutSeconds": 120},
        "headGroupSpec": {
            "rayStartParams": {"num-cpus": "0", "num-gpus": "0"},
            "template": head_pod(settings, environment, grace_s, serving=serving),
        },
        "workerGroupSpecs": [
            {
                "groupName": _group_name(group.shape),
                "replicas": group.fewest,
                "minReplicas": group.fewest,
                "maxReplicas": group.most,
                "rayStartParams": _start_parameters(group.shape),
                "template": worker_pod(settings, environment, group.shape, grace_s, serving=serving, keys=keys),
            }
            for group in groups
        ],
    }


def _group_name(shape: PodShape) -> str:
    parts = [shape.accelerator_type or shape.device, shape.devices]
    if shape.device == "cpu":
        parts = ["cpu", shape.devices, "for", shape.workers] if shape.workers else ["ingress"]
    return re.sub(r"[^a-z0-9]+", "-", "-".join(map(str, parts)).lower())


def _start_parameters(shape: PodShape) -> dict[str, str]:
    """Ray's autoscaler reads these while the group has no pod. CPU work stays off the accelerators' pods."""
    parameters = {"num-cpus": str(shape.devices if shape.device == "cpu" else 0)}
    resources = {"neuron_cores": shape.devices} if shape.device == "neuron" else {}
    if shape.accelerator_type:
        resources[f"accelerator_type:{shape.accelerator_type}"] = 1
    return parameters | ({"resources": json.dumps(json.dumps(resources))} if resources else {})
