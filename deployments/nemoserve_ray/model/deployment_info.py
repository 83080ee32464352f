"""How a model's application and the ingress find each other and what they tell each other."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nemoserve_ray.model.placement import Placement

CONVERTER, INGRESS, REPLICA = "Converter", "Ingress", "Replica"
SELFTEST_PREFIX = "nemoserve-selftest-"  # Of an application that is no model of the service beside which it runs.


@dataclass(frozen=True)
class DeploymentInfo:
    """What the ingress goes by. It is the Replica's `user_config`, so it is always that of the deployed version."""

    build: str  # Unique to one deployment of the model.
    max_model_len: int | None
    min_replicas: int
    max_replicas: int
    capacity: int  # Requests that one replica takes at once.
    max_queued_requests: int
    max_wait_s: float
    max_retries: int
    placement: Placement
    has_adapters: bool = False
    max_upload_bytes: int | None = None  # None if it has no `adapter_dir`.
    lora_uids: Sequence[str] = ()
    triton: dict[str, Any] = field(default_factory=dict)
    adapter_slots: int = 0  # Adapters that can be in one batch.
    kept_for_base: int = 0  # Requests that one replica takes beyond `capacity`, so that the base always finds room.

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "DeploymentInfo":
        return cls(**{**fields, "placement": Placement(**fields["placement"])})


def builder_name(import_path: str) -> str | None:
    """`build_model` or `build_ingress`, if the import path is one of ours."""
    module, _, name = import_path.replace(":", ".").rpartition(".")
    return name if module in ("nemoserve_ray", "nemoserve_ray.applications") else None


def preparation_key(args: Mapping[str, Any]) -> str:
    """Of the builder's note. Serve does not tell a builder its application's name, but both sides know its `args`."""
    return "preparation/" + hashlib.sha256(json.dumps(args, sort_keys=True, default=str).encode()).hexdigest()


def start_key(build: str) -> str:
    """Of the note that says why the last replica failed to start. The next one that starts removes it."""
    return f"start/{build}"


def fault_key(build: str) -> str:
    """Of the note that says why a running replica last gave up."""
    return f"fault/{build}"
