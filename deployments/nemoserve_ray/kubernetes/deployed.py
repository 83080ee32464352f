"""A RayService records the shapes of its worker groups, so that the next manifest can keep them in their order."""

import json
from collections.abc import Iterable
from pathlib import Path

import yaml
from pydantic import TypeAdapter, ValidationError

from nemoserve.errors import ConfigError
from nemoserve_ray.kubernetes.settings import Json
from nemoserve_ray.kubernetes.shapes import PodShape

_ANNOTATION = "nemoserve/worker-groups-v1"


def record_of(shapes: Iterable[PodShape]) -> Json:
    """The annotations to give a RayService."""
    return {_ANNOTATION: json.dumps([shape._asdict() for shape in shapes])}


def read_deployed(path: str) -> list[PodShape]:
    """From a manifest as it was written, or as kubectl prints it. One with no record has no groups worth keeping."""
    remedy = "Give it what `kubectl get rayservice NAME -o yaml` prints."
    try:
        resource = yaml.safe_load(Path(path).read_bytes())
    except OSError as error:
        raise ConfigError(f"--deployed: cannot read {path}: {error.strerror}. {remedy}") from None
    except yaml.YAMLError:
        raise ConfigError(f"--deployed: {path} is not one YAML document. {remedy}") from None
    if not isinstance(resource, dict) or resource.get("kind") != "RayService":
        raise ConfigError(f"--deployed: {path} holds no RayService. {remedy}")
    annotations = (resource.get("metadata") or {}).get("annotations") or {}
    try:
        return TypeAdapter(list[PodShape]).validate_json(annotations.get(_ANNOTATION, "[]"))
    except ValidationError:
        raise ConfigError(f"--deployed: the annotation {_ANNOTATION} in {path} is damaged. {remedy}") from None
