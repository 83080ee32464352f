"""A RayService from a serve config, and the RayJobs that run a batch and the self-test."""

import dataclasses
import math
import re
import shlex
from collections.abc import Sequence
from typing import Any

import yaml

from nemoserve.config import IngressArgs, ModelArgs, parse
from nemoserve.errors import ConfigError
from nemoserve_ray.kubernetes import cautions
from nemoserve_ray.kubernetes.cluster import ray_cluster
from nemoserve_ray.kubernetes.config import batch_config, ingress_entry, service_config
from nemoserve_ray.kubernetes.deployed import record_of
from nemoserve_ray.kubernetes.groups import job_groups, service_groups
from nemoserve_ray.kubernetes.pods import Serving, submitter_pod, without_empty
from nemoserve_ray.kubernetes.settings import Json, ManifestSettings, Note
from nemoserve_ray.kubernetes.shapes import PodShape
from nemoserve_ray.serve_config import models_of

_NAME = re.compile(r"[a-z]([a-z0-9-]{0,45}[a-z0-9])?")  # KubeRay adds to it, and must stay within 63 characters.
_DRAIN_MARGIN_S = 60
# A new grace period needs a new cluster, so it grows in steps. A pod that has drained does not wait it out.
_GRACE_STEP_S = 1200
_READ_AT_SERVES_START = ("http_options", "grpc_options", "controller_options", "tracing_config")
_CONFIG_VARIABLE = "NEMOSERVE_BATCH_CONFIG"


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, "|" if "\n" in data else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def to_yaml(document: Json) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, width=120)


def ray_service(given: Json, settings: ManifestSettings, note: Note, deployed: Sequence[PodShape] = ()) -> Json:
    models_of(given)
    config = service_config(given, settings, note)
    models = models_of(config)
    ingress = parse(IngressArgs, ingress_entry(config).get("args") or {})
    groups = service_groups(models.values(), ingress, deployed)
    for caution in (*cautions.about_models(models, settings), *cautions.about_a_service(config, settings)):
        note(caution)
    drain_s = math.ceil(max((args.drain_timeout_s for args in models.values()), default=0)) + _DRAIN_MARGIN_S
    serving = Serving(
        switches=config["controller_options"]["runtime_env"]["env_vars"],
        start_options={key: config.get(key) for key in _READ_AT_SERVES_START},
        grace_s=math.ceil(drain_s / _GRACE_STEP_S) * _GRACE_STEP_S,
    )
    cluster = ray_cluster(settings, groups, serving)
    if settings.redis:
        password = {"secretKeyRef": {"name": settings.keys_secret, "key": "REDIS_PASSWORD", "optional": True}}
        cluster["gcsFaultToleranceOptions"] = {"redisAddress": settings.redis, "redisPassword": {"valueFrom": password}}
    spec = {
        "upgradeStrategy": {"type": "None" if settings.in_place else "NewCluster"},
        "rayClusterDeletionDelaySeconds": drain_s,  # For the streams that the old cluster still has.
        "serveConfigV2": to_yaml(config),
        "rayClusterConfig": cluster,
    }
    return _resource("RayService", settings, spec, record_of(group.shape for group in groups))


def ray_job(given: Json, settings: ManifestSettings, files: Sequence[str], note: Note) -> Json:
    models_of(given, served=False)
    _check_batch_files(settings, *files)
    config = batch_config(given, settings, note)
    models = models_of(config, served=False)
    groups = job_groups(models.values())
    for caution in (*cautions.about_models(models, settings), *cautions.about_a_batch(given)):
        note(caution)
    command = shlex.join(["nemoserve", "batch", *files, "--config", "/dev/stdin", "--address", "auto"])
    spec = {
        "entrypoint": f"printenv {_CONFIG_VARIABLE} | {command}",
        "runtimeEnvYAML": to_yaml({"env_vars": {_CONFIG_VARIABLE: to_yaml(config)}}),
        "submissionMode": "HTTPMode",  # So that no shell but the job's own reads the entrypoint.
        "backoffLimit": 2,  # Another try goes on where the last one stopped.
        "shutdownAfterJobFinishes": True,
        "rayClusterSpec": ray_cluster(settings, groups),
    }
    return _resource("RayJob", settings, spec)


def selftest_job(settings: ManifestSettings, tp: int, pp: int) -> Json:
    """It has the pods of one replica. The self-test makes its model on each of them, so it needs no volume."""
    layout = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp}
    model = parse(ModelArgs, {"checkpoint": "selftest", "device": settings.device, **layout}, "--selftest")
    settings = dataclasses.replace(settings, default_volumes=False)
    spec = {
        "entrypoint": f"nemoserve selftest --tensor-parallel-size {tp} --pipeline-parallel-size {pp} --address auto",
        "submissionMode": "K8sJobMode",  # That Job's log holds the report, and outlives the cluster.
        "submitterPodTemplate": submitter_pod(settings),
        "shutdownAfterJobFinishes": True,
        "rayClusterSpec": ray_cluster(settings, job_groups([model])),
    }
    return _resource("RayJob", settings, spec)


def _check_batch_files(settings: ManifestSettings, source: str, output: str) -> None:
    for path in (source, output):
        volume = settings.volume_of(path)
        if volume is None:
            raise ConfigError(f"{path} is on no volume, so the job could not reach it. Add --volume CLAIM:PATH.")
        if path == output and volume.read_only:
            raise ConfigError(f"{path} is on a read-only volume, so the job could not write it. Choose another.")


def _resource(kind: str, settings: ManifestSettings, spec: Json, annotations: Json | None = None) -> Json:
    if not _NAME.fullmatch(settings.name):
        raise ConfigError(
            f"--name {settings.name!r} must be up to 47 lower-case letters, digits and `-`, from a letter."
        )
    metadata = without_empty({"name": settings.name, "namespace": settings.namespace, "annotations": annotations})
    return {"apiVersion": "ray.io/v1", "kind": kind, "metadata": metadata, "spec": spec}
