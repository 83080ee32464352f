"""What the Converter and the replicas of a model that follows a run tell each other, in Ray's key-value store.

Notes outlive the Converter, so replicas start and the ingress answers while it is away.
"""

from pathlib import Path
from typing import NamedTuple

from nemoserve.conversion.version_records import VersionRecord
from nemoserve.following.rollout import ReplicaReport, SwapOrder
from nemoserve_ray.ray_internals import read_note, write_note


class Location(NamedTuple):
    folder: Path
    url: str | None


class Bulletin(NamedTuple):
    """All that the Converter knows of a model's versions."""

    lineage: str  # Replicas with another one belong to an earlier config, whose weights these may not fit.
    build: str
    record: VersionRecord
    locations: dict[str, Location]  # By version.
    order: SwapOrder | None
    fault: str | None  # Why the last look at the run failed.


class SwapFailure(NamedTuple):
    version_id: str
    error: str
    may_be_tried_again: bool


def write_bulletin(model: str, bulletin: Bulletin) -> None:
    locations = {version: (str(folder), url) for version, (folder, url) in bulletin.locations.items()}
    write_note(f"versions/{model}", bulletin._asdict() | {"record": bulletin.record.to_json(), "locations": locations})


def read_bulletin(model: str) -> Bulletin | None:
    note = read_note(f"versions/{model}")
    if not note:
        return None
    return Bulletin(**note)._replace(
        record=VersionRecord.from_json(note["record"]),
        locations={version: Location(Path(folder), url) for version, (folder, url) in note["locations"].items()},
        order=SwapOrder(*note["order"]) if note["order"] else None,
    )


def write_report(lineage: str, replica: str, report: ReplicaReport | None) -> None:
    write_note(f"replica-version/{lineage}/{replica}", report._asdict() if report else None)


def read_report(lineage: str, replica: str) -> ReplicaReport | None:
    note = read_note(f"replica-version/{lineage}/{replica}")
    return ReplicaReport(**note) if note else None


def write_failure(lineage: str, failure: SwapFailure | None) -> None:
    """It is apart from the replica's report, since the replica may exit, or never have been listed as running."""
    write_note(f"swap-failure/{lineage}", failure._asdict() if failure else None)


def read_failure(lineage: str) -> SwapFailure | None:
    note = read_note(f"swap-failure/{lineage}")
    return SwapFailure(**note) if note else None


def write_keeper(model: str, keeper: str) -> None:
    """During an update two Converters run. The one that wrote this last looks after the versions."""
    write_note(f"version-keeper/{model}", {"id": keeper})


def is_keeper(model: str, keeper: str) -> bool:
    return bool(read_note(f"version-keeper/{model}").get("id", keeper) == keeper)
