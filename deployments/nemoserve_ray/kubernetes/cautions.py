"""Settings that a manifest takes as they are, but that will not do in a pod what the user may expect."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from nemoserve.config import ModelArgs
from nemoserve_ray.kubernetes.settings import Json, ManifestSettings
from nemoserve_ray.model.deployment_info import REPLICA, builder_name

_PATH = re.compile(r"(~|\.{0,2})/[^{}\n]*|[^{}\n:]+\.(jinja2?|j2|py|json|ya?ml)")
_PLACEMENT_KEYS = ("ray_actor_options", "placement_group_bundles", "placement_group_strategy")
_USED_BY_A_BATCH = ("name", "import_path", "route_prefix", "args")


def about_models(models: Mapping[str, ModelArgs], settings: ManifestSettings) -> Iterator[str]:
    for name, args in models.items():
        for key, text in _texts(args.engine, "engine"):
            if _PATH.fullmatch(text) and not settings.volume_of(text):
                yield f"{name}: {key} names {text}, which is on no volume. Put it in the image, or add --volume."
    types = sorted(
        {args.accelerator_type for args in models.values() if args.accelerator_type and args.device != "cpu"}
    )
    if len(types) > 1:
        yield (
            f"accelerator_type: nothing tells Kubernetes which nodes are {' and which '.join(types)}, since "
            "--node-selector holds for all workers. Patch a `nodeSelector` into each worker group."
        )
    elif types and not settings.node_selector:
        yield f"accelerator_type: nothing tells Kubernetes which nodes are {types[0]}. Add --node-selector."


def about_a_service(config: Json, settings: ManifestSettings) -> Iterator[str]:
    for entry in config["applications"]:
        name, builder = entry.get("name", "default"), builder_name(entry["import_path"])
        if builder is None:
            yield f"{name}: it is not nemoserve's, so it gets no pods. Add a worker group if it needs CPUs or GPUs."
        for deployment in entry.get("deployments") or ():
            overridden = [key for key in _PLACEMENT_KEYS if key in deployment]
            if builder == "build_model" and deployment["name"] == REPLICA and overridden:
                yield f"{name}: its pods are made from `args` alone, and may not suit the Replica's `{overridden[0]}`."
    if settings.in_place:
        yield (
            "--in-place: KubeRay passes no change of the pods to a running cluster. "
            "After applying one, patch the RayCluster as docs/kubernetes.md shows."
        )


def about_a_batch(given: Json) -> Iterator[str]:
    unused = [key for key in given if key != "applications"]
    for entry in given["applications"]:
        if builder_name(entry["import_path"]) == "build_model":
            unused += [f"{entry['name']}.{key}" for key in entry if key not in _USED_BY_A_BATCH]
    if unused:
        yield f"A batch runs without Serve, so these have no effect: {', '.join(unused)}."


def _texts(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _texts(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from _texts(inner, path)
