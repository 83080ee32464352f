"""What a model's application tells the ingress.

Its limits are the Replica's `user_config`, which the ingress reads from Serve's status. What Serve has no room for,
such as a conversion's progress or why an engine failed, goes in notes: small JSON documents in Ray's key-value store.
"""

import hashlib
import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nemoserve.json_types import JsonObject
from nemoserve_ray.model.placement import Placement

# The names of the deployments.
CONVERTER = "Converter"
INGRESS = "Ingress"
PREFILLER = "Prefiller"  # Only a model with `prefill` has it. Its `Replica` is then the decoder.
REPLICA = "Replica"

# An application whose name starts like this belongs to a self-test, and the service's ingress leaves it alone.
SELFTEST_PREFIX = "nemoserve-selftest-"


@dataclass(frozen=True)
class PrefillInfo:
    min_replicas: int
    max_replicas: int
    max_wait_s: float


@dataclass(frozen=True)
class DeploymentInfo:
    """What the ingress needs to know of a model. As the `user_config`, it always describes the deployed version."""

    build: str  # An id that is new each time the model's application is built.
    max_model_len: int | None
    min_replicas: int
    max_replicas: int
    capacity: int  # The requests that one replica takes at once.
    max_queued_requests: int
    max_wait_s: float
    max_retries: int
    placement: Placement
    has_adapters: bool = False
    max_upload_bytes: int | None = None  # None if the model has no `adapter_dir`.
    lora_uids: Sequence[str] = ()
    triton: JsonObject = field(default_factory=dict)  # The model's `TritonSettings`, as JSON.
    adapter_slots: int = 0  # The adapters that can be in one batch.
    kept_for_base: int = 0  # Requests that one replica takes beyond `capacity`, so that the base always finds room.
    follows: bool = False
    record: JsonObject | None = None  # The `VersionRecord` that it was built with, as JSON.
    prefill: PrefillInfo | None = None

    @classmethod
    def from_json(cls, fields: JsonObject) -> "DeploymentInfo":
        prefill = PrefillInfo(**fields["prefill"]) if fields.get("prefill") else None
        return cls(**{**fields, "placement": Placement(**fields["placement"]), "prefill": prefill})


def builder_name(import_path: str) -> str | None:
    """`build_model` or `build_ingress`, if an application's import path is one of ours."""
    module, _, name = import_path.replace(":", ".").rpartition(".")
    return name if module in ("nemoserve_ray", "nemoserve_ray.applications") else None


def preparation_key(args: Mapping[str, object]) -> str:
    """The key of the note that says how far a model's conversion is.

    Serve does not tell a builder its application's name, but both the builder and the ingress know its `args`.
    """
    canonical = json.dumps(args, sort_keys=True, default=str)
    return "preparation/" + hashlib.sha256(canonical.encode()).hexdigest()


def prefillers_build(build: str) -> str:
    """What stands for the build in the keys of the prefillers' notes, since their errors are not the model's."""
    return f"{build}/prefill"


def start_key(build: str) -> str:
    """The key of the note that says why the last replica failed to start. The next one that starts removes it."""
    return f"start/{build}"


def fault_key(build: str) -> str:
    """The key of the note that says why a running replica last gave up."""
    return f"fault/{build}"


def error_note(message: str) -> dict[str, object]:
    """The note to write under `start_key` or `fault_key`."""
    return {"error": message, "time": time.time()}
