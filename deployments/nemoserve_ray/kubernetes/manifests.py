"""Make a RayService from a serve config, and the RayJobs that run a batch and the self-test."""

import dataclasses
import math
import re
import shlex
from collections.abc import Sequence

import yaml

from nemoserve.config import ModelArgs, parse
from nemoserve.errors import ConfigError
from nemoserve.json_types import JsonObject
from nemoserve_ray.kubernetes import cautions
from nemoserve_ray.kubernetes.cluster import ray_cluster
from nemoserve_ray.kubernetes.config import batch_config, ingress_args, service_config
from nemoserve_ray.kubernetes.deployed import shapes_annotation
from nemoserve_ray.kubernetes.groups import job_groups, service_groups
from nemoserve_ray.kubernetes.paths import fitted_to_buckets
from nemoserve_ray.kubernetes.pods import ServiceOptions, from_keys_secret, submitter_pod, without_empty
from nemoserve_ray.kubernetes.settings import ManifestSettings, Note
from nemoserve_ray.kubernetes.shapes import PodShape
from nemoserve_ray.serve_config import models_of

# KubeRay adds to the name, and the result must stay within 63 characters.
_VALID_NAME = re.compile(r"[a-z]([a-z0-9-]{0,45}[a-z0-9])?")
_DRAIN_MARGIN_S = 60
# A new grace period needs a new cluster, so it grows in steps. A pod that has drained does not wait it out.
_GRACE_PERIOD_STEP_S = 1200
_KEYS_READ_WHEN_SERVE_STARTS = ("http_options", "grpc_options", "controller_options", "tracing_config")
_BATCH_CONFIG_VARIABLE = "NEMOSERVE_BATCH_CONFIG"
_BATCH_RETRIES = 2  # Each goes on where the last try stopped.


class _ReadableDumper(yaml.SafeDumper):
    """Writes a repeated value out in full, and a text of several lines as a block."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = "|" if "\n" in data else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_ReadableDumper.add_representer(str, _ReadableDumper.represent_str)


def to_yaml(document: JsonObject) -> str:
    return yaml.dump(document, Dumper=_ReadableDumper, sort_keys=False, width=120)


def ray_service(
    user_config: JsonObject, settings: ManifestSettings, note: Note, deployed: Sequence[PodShape] = ()
) -> JsonObject:
    """The RayService that serves a config. `deployed` is the worker groups of the one that it will replace."""
    models_of(user_config)  # Report any mistake before the config is rewritten.
    config = service_config(user_config, settings, note)
    models = models_of(config)
    settings = fitted_to_buckets(settings, models.values())
    groups = service_groups(models.values(), ingress_args(config), deployed)
    for caution in (*cautions.about_models(models, settings), *cautions.about_a_service(config, settings)):
        note(caution)

    longest_drain_timeout_s = max((args.drain_timeout_s for args in models.values()), default=0)
    drain_s = math.ceil(longest_drain_timeout_s) + _DRAIN_MARGIN_S
    service = ServiceOptions(
        serve_switches=config["controller_options"]["runtime_env"]["env_vars"],
        serve_start_options={key: config.get(key) for key in _KEYS_READ_WHEN_SERVE_STARTS},
        grace_period_s=math.ceil(drain_s / _GRACE_PERIOD_STEP_S) * _GRACE_PERIOD_STEP_S,
    )
    cluster = ray_cluster(settings, groups, service)
    if settings.redis:
        cluster["gcsFaultToleranceOptions"] = {
            "redisAddress": settings.redis,
            "redisPassword": from_keys_secret(settings, "REDIS_PASSWORD"),
        }
    spec = {
        "upgradeStrategy": {"type": "None" if settings.in_place else "NewCluster"},
        "rayClusterDeletionDelaySeconds": drain_s,  # For the streams that the old cluster still has.
        "serveConfigV2": to_yaml(config),
        "rayClusterConfig": cluster,
    }
    return _kuberay_resource("RayService", settings, spec, shapes_annotation(group.shape for group in groups))


def ray_job(
    user_config: JsonObject, settings: ManifestSettings, files: Sequence[str], note: Note, flags: Sequence[str] = ()
) -> JsonObject:
    """The RayJob that runs `nemoserve batch`. `files` are its input and its output, and it gets these `flags`."""
    models_of(user_config, served=False)  # Report any mistake before the config is rewritten.
    _check_batch_files(settings, *files)
    config = batch_config(user_config, settings, note)
    models = models_of(config, served=False)
    settings = fitted_to_buckets(settings, models.values(), files)
    groups = job_groups(models.values())
    for caution in (*cautions.about_models(models, settings), *cautions.about_a_batch(user_config)):
        note(caution)
    command = shlex.join(["nemoserve", "batch", *files, *flags, "--config", "/dev/stdin", "--address", "auto"])
    spec = {
        "entrypoint": f"printenv {_BATCH_CONFIG_VARIABLE} | {command}",
        "runtimeEnvYAML": to_yaml({"env_vars": {_BATCH_CONFIG_VARIABLE: to_yaml(config)}}),
        "submissionMode": "HTTPMode",  # So that no shell but the job's own reads the entrypoint.
        "backoffLimit": _BATCH_RETRIES,
        "shutdownAfterJobFinishes": True,
        "rayClusterSpec": ray_cluster(settings, groups),
    }
    return _kuberay_resource("RayJob", settings, spec)


def selftest_job(settings: ManifestSettings, tp: int, pp: int) -> JsonObject:
    """The RayJob that runs `nemoserve selftest` with these tensor-parallel and pipeline-parallel sizes.

    It has the pods of one replica. The self-test makes its model on each of them, so it needs no volume.
    """
    layout = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp}
    model = parse(ModelArgs, {"checkpoint": "selftest", "device": settings.device, **layout}, "--selftest")
    settings = dataclasses.replace(settings, default_volumes=())
    spec = {
        "entrypoint": f"nemoserve selftest --tensor-parallel-size {tp} --pipeline-parallel-size {pp} --address auto",
        "submissionMode": "K8sJobMode",  # That Job's log holds the report, and outlives the cluster.
        "submitterPodTemplate": submitter_pod(settings),
        "shutdownAfterJobFinishes": True,
        "rayClusterSpec": ray_cluster(settings, job_groups([model])),
    }
    return _kuberay_resource("RayJob", settings, spec)


def _check_batch_files(settings: ManifestSettings, input_path: str, output_path: str) -> None:
    for path in (input_path, output_path):
        if "://" in path:
            continue
        volume = settings.volume_of(path)
        if volume is None:
            raise ConfigError(f"{path} is on no volume, so the job could not reach it. Add --volume CLAIM:PATH.")
        if path == output_path and volume.read_only:
            raise ConfigError(f"{path} is on a read-only volume, so the job could not write it. Choose another.")


def _kuberay_resource(
    kind: str, settings: ManifestSettings, spec: JsonObject, annotations: dict[str, str] | None = None
) -> JsonObject:
    if not _VALID_NAME.fullmatch(settings.name):
        raise ConfigError(
            f"--name {settings.name!r} must be up to 47 lower-case letters, digits and `-`, from a letter."
        )
    metadata = without_empty({"name": settings.name, "namespace": settings.namespace, "annotations": annotations})
    return {"apiVersion": "ray.io/v1", "kind": kind, "metadata": metadata, "spec": spec}
