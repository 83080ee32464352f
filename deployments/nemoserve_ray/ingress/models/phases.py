"""What a model is doing, worked out from what Serve and the model's own notes say."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from nemoserve_ray.model.deployment_info import DeploymentInfo
from nemoserve_ray.model.placement import Resources, total

# After this long, a model that Serve has stopped starting is woken by a request once more.
START_ERROR_LASTS_S = 60


class Phase(StrEnum):
    PREPARING = "preparing"
    CONVERTING = "converting"
    WAITING_FOR_RESOURCES = "waiting_for_resources"
    STARTING = "starting"
    READY = "ready"
    IDLE = "idle"
    FAILED = "failed"


@dataclass(frozen=True)
class Observation:
    build_error: str | None = None  # Why Serve gave up on the latest config.
    preparation: dict[str, Any] = field(default_factory=dict)
    card: DeploymentInfo | None = None  # None until some version of the model has been deployed.
    target: int = 0
    running: int = 0
    starting: int = 0
    unplaced: int = 0  # Those of the starting replicas whose placement group is not placed yet.
    stopping: int = 0
    start_error: dict[str, Any] = field(default_factory=dict)
    fault: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Condition:
    phase: Phase
    detail: str = ""
    last_error: str | None = None
    resources: dict[str, Resources] | None = None  # Needed and available, while a replica cannot be placed.


def condition_of(seen: Observation, free: Sequence[Resources], now: float) -> Condition:
    latest = max(seen.start_error, seen.fault, key=lambda note: note.get("time", 0)).get("error")
    build_error = seen.start_error.get("error") if seen.build_error and seen.start_error else seen.build_error
    last_error = build_error or seen.preparation.get("error") or latest
    if seen.card is None:
        if last_error:
            return Condition(Phase.FAILED, last_error, last_error)
        if "percent" in seen.preparation:
            return Condition(Phase.CONVERTING, f"{seen.preparation['percent']}%")
        return Condition(Phase.PREPARING, "finding, fetching and reading the checkpoint")

    detail, resources = "", None
    placement = seen.card.placement
    if seen.unplaced and not placement.fits(free):
        available = total(free)
        detail = placement.shortage(free)
        resources = {
            "needed": placement.needed,
            "available": {name: available.get(name, 0) for name in placement.needed},
        }
    if seen.running:
        update = "the update failed, so the old version serves on" if seen.build_error else ""
        return Condition(Phase.READY, detail or update, last_error, resources)
    if seen.start_error and (seen.target or now - seen.start_error["time"] < START_ERROR_LASTS_S):
        return Condition(Phase.FAILED, seen.start_error["error"], last_error)
    if seen.build_error and seen.target and not seen.starting:
        return Condition(Phase.FAILED, seen.build_error, last_error)
    if resources:
        return Condition(Phase.WAITING_FOR_RESOURCES, detail, last_error, resources)
    if seen.target or seen.starting:
        return Condition(Phase.STARTING, "loading the engine", last_error)
    return Condition(Phase.IDLE, "its first request starts it", last_error)
