"""Record a RayService's worker groups in an annotation, and read them back for `--deployed`.

The next manifest can then keep the groups in their order, without which KubeRay would start a second cluster.
"""

import json
from collections.abc import Iterable
from pathlib import Path

import yaml
from pydantic import TypeAdapter, ValidationError

from nemoserve.errors import ConfigError
from nemoserve_ray.kubernetes.shapes import PodShape

_ANNOTATION = "nemoserve/worker-groups-v1"


def shapes_annotation(shapes: Iterable[PodShape]) -> dict[str, str]:
    """The annotation to give a RayService whose worker groups have these shapes, in this order."""
    records = [shape._asdict() for shape in shapes]
    for record in records:
        if not record["scratch_gib"]:  # So that an earlier release can still read it.
            del record["scratch_gib"]
    return {_ANNOTATION: json.dumps(records)}


def read_deployed(path: str) -> list[PodShape]:
    """Read the shapes from a file with a RayService, as it was written or as kubectl prints it.

    A RayService without the annotation has no groups that are worth keeping.
    """
    remedy = "Give it what `kubectl get rayservice NAME -o yaml` prints."
    try:
        resource = yaml.safe_load(Path(path).read_bytes())
    except OSError as error:
        raise ConfigError(f"--deployed: cannot read {path}: {error.strerror}. {remedy}") from None
    except yaml.YAMLError:
        raise ConfigError(f"--deployed: {path} is not one YAML document. {remedy}") from None
    if not isinstance(resource, dict) or resource.get("kind") != "RayService":
        raise ConfigError(f"--deployed: {path} holds no RayService. {remedy}")
    metadata = resource.get("metadata") or {}
    annotations = metadata.get("annotations") or {}
    try:
        return TypeAdapter(list[PodShape]).validate_json(annotations.get(_ANNOTATION, "[]"))
    except ValidationError:
        raise ConfigError(f"--deployed: the annotation {_ANNOTATION} in {path} is damaged. {remedy}") from None
