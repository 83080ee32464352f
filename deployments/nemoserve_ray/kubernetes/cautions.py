"""Warnings about settings that a manifest keeps as they are, but that will not do in a pod what the user expects."""

import re
from collections.abc import Iterator, Mapping

from nemoserve.config import ModelArgs
from nemoserve.json_types import JsonObject
from nemoserve_ray.kubernetes.settings import ManifestSettings
from nemoserve_ray.model.deployment_info import PREFILLER, REPLICA, builder_name

# It starts as a path does, or ends as a file's name does. A text with braces is a template, not the path of one.
_LOOKS_LIKE_PATH = re.compile(r"(~|\.{0,2})/[^{}\n]*|[^{}\n:]+\.(jinja2?|j2|py|json|ya?ml)")
_PLACEMENT_KEYS = ("ray_actor_options", "placement_group_bundles", "placement_group_strategy")
_KEYS_USED_BY_A_BATCH = ("name", "import_path", "route_prefix", "args")


def about_models(models: Mapping[str, ModelArgs], settings: ManifestSettings) -> Iterator[str]:
    """The warnings that hold for a service and a batch alike."""
    yield from _about_engine_paths(models, settings)
    yield from _about_accelerator_types(models, settings)
    if settings.bucket_schemes and not settings.service_account and not settings.secrets:
        yield "cache_dir: the pods reach the bucket only as their nodes do. Add --service-account or --secret."


def about_a_service(config: JsonObject, settings: ManifestSettings) -> Iterator[str]:
    """Warn of the parts of a serve config that the pods are not fitted to, and of what `--in-place` cannot do."""
    for application in config["applications"]:
        name = application.get("name", "default")
        builder = builder_name(application["import_path"])
        if builder is None:
            yield f"{name}: it is not nemoserve's, so it gets no pods. Add a worker group if it needs CPUs or GPUs."
        for deployment in application.get("deployments") or ():
            overridden = [key for key in _PLACEMENT_KEYS if key in deployment]
            if builder == "build_model" and deployment["name"] in (REPLICA, PREFILLER) and overridden:
                yield f"{name}: its pods are made from `args` alone, and may not suit the Replica's `{overridden[0]}`."
    if settings.in_place:
        yield (
            "--in-place: KubeRay passes no change of the pods to a running cluster. "
            "After applying one, patch the RayCluster as docs/kubernetes.md shows."
        )


def about_a_batch(user_config: JsonObject) -> Iterator[str]:
    """Warn of the keys of a serve config that only Serve reads."""
    unused = [key for key in user_config if key != "applications"]
    for application in user_config["applications"]:
        if builder_name(application["import_path"]) == "build_model":
            unused += [f"{application['name']}.{key}" for key in application if key not in _KEYS_USED_BY_A_BATCH]
    if unused:
        yield f"A batch runs without Serve, so these have no effect: {', '.join(unused)}."


def _about_engine_paths(models: Mapping[str, ModelArgs], settings: ManifestSettings) -> Iterator[str]:
    for name, args in models.items():
        for key, text in strings_in(args.engine, "engine"):
            if _LOOKS_LIKE_PATH.fullmatch(text) and not settings.volume_of(text):
                yield f"{name}: {key} names {text}, which is on no volume. Put it in the image, or add --volume."


def _about_accelerator_types(models: Mapping[str, ModelArgs], settings: ManifestSettings) -> Iterator[str]:
    accelerated = [pool for args in models.values() for pool in args.pools if pool.device != "cpu"]
    types = sorted({args.accelerator_type for args in accelerated if args.accelerator_type})
    if len(types) > 1:
        yield (
            f"accelerator_type: nothing tells Kubernetes which nodes are {' and which '.join(types)}, since "
            "--node-selector holds for all workers. Patch a `nodeSelector` into each worker group."
        )
    elif types and not settings.node_selector:
        yield f"accelerator_type: nothing tells Kubernetes which nodes are {types[0]}. Add --node-selector."


def strings_in(value: object, dotted_key: str) -> Iterator[tuple[str, str]]:
    """Yield the dotted key and the text of each string in a nested value."""
    if isinstance(value, str):
        yield dotted_key, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from strings_in(item, f"{dotted_key}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from strings_in(item, dotted_key)
