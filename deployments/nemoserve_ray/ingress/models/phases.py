"""Work out what a model is doing, from what Serve reports and from the notes that the model's own processes leave."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from nemoserve.conversion.version_records import VersionRecord
from nemoserve_ray.model.deployment_info import DeploymentInfo
from nemoserve_ray.model.placement import Placement, Resources, total_resources

# After this long, a model that Serve has stopped starting is woken by a request once more.
START_ERROR_LASTS_S = 60


class Phase(StrEnum):
    """The stages of a model's life, as `/status` names them."""

    PREPARING = "preparing"
    CONVERTING = "converting"
    WAITING_FOR_RESOURCES = "waiting_for_resources"
    STARTING = "starting"
    READY = "ready"
    IDLE = "idle"  # It is scaled to zero replicas.
    FAILED = "failed"


class ReplicaError(NamedTuple):
    """Why a replica failed, and when."""

    message: str
    time: float


@dataclass(frozen=True)
class PrefillState:
    """A model's prefillers. It answers without them, so they have no part in its phase."""

    target: int = 0
    running: int = 0
    starting: int = 0
    error: str | None = None  # Why one last failed to start or gave up, or why one cannot be placed.


@dataclass(frozen=True)
class DeploymentState:
    """The facts about one model's Serve application, as they were last read from the cluster."""

    build_error: str | None = None  # Why Serve gave up on the latest config.
    preparation_error: str | None = None  # Why the checkpoint could not be fetched or converted.
    converted_percent: int | None = None  # Set while the checkpoint is being converted.
    info: DeploymentInfo | None = None  # None until some version of the model has been deployed.
    target: int = 0  # How many replicas Serve aims for. The next four count replicas too.
    running: int = 0
    starting: int = 0
    unplaced: int = 0  # Those of the starting replicas whose placement group is not placed yet.
    stopping: int = 0
    start_error: ReplicaError | None = None  # Set if the last replica to start has failed to.
    fault: ReplicaError | None = None  # Why a running replica last gave up.
    record: VersionRecord | None = None
    follow_fault: str | None = None  # Why the Converter's last look at the run failed.
    prefill: PrefillState = PrefillState()


@dataclass(frozen=True)
class ModelStatus:
    """What users are told of a model, in `/status`, in errors and on the terminal."""

    phase: Phase
    detail: str = ""
    last_error: str | None = None
    resources: dict[str, Resources] | None = None  # Needed and available, while a replica cannot be placed.


def model_status(state: DeploymentState, free_by_node: Sequence[Resources], now: float) -> ModelStatus:
    """Sum up a model's state for users. `free_by_node` matters only while one of its replicas is unplaced."""
    last_error = _last_error(state)
    if state.info is None:
        return _status_before_deployment(state, last_error)

    shortage = ""
    resources = None
    placement = state.info.placement
    if state.unplaced and not placement.fits(free_by_node):
        shortage = placement.shortage(free_by_node)
        resources = _needed_and_available(placement, free_by_node)

    if state.running:
        failed_update = "the update failed, so the old version serves on" if state.build_error else ""
        return ModelStatus(Phase.READY, shortage or failed_update, last_error, resources)
    if state.start_error:
        is_recent = now - state.start_error.time < START_ERROR_LASTS_S
        if state.target or is_recent:
            return ModelStatus(Phase.FAILED, state.start_error.message, last_error)
    if state.build_error and state.target and not state.starting:
        return ModelStatus(Phase.FAILED, state.build_error, last_error)
    if resources:
        return ModelStatus(Phase.WAITING_FOR_RESOURCES, shortage, last_error, resources)
    if state.target or state.starting:
        return ModelStatus(Phase.STARTING, "loading the engine", last_error)
    return ModelStatus(Phase.IDLE, "its first request starts it", last_error)


def _status_before_deployment(state: DeploymentState, last_error: str | None) -> ModelStatus:
    if last_error:
        return ModelStatus(Phase.FAILED, last_error, last_error)
    if state.converted_percent is not None:
        return ModelStatus(Phase.CONVERTING, f"{state.converted_percent}%")
    return ModelStatus(Phase.PREPARING, "finding, fetching and reading the checkpoint")


def _last_error(state: DeploymentState) -> str | None:
    build_error = state.build_error
    if build_error and state.start_error:
        build_error = state.start_error.message  # The replica knows the cause better than Serve does.
    replica_errors = [error for error in (state.start_error, state.fault) if error is not None]
    latest_replica_error = max(replica_errors, key=lambda error: error.time).message if replica_errors else None
    return build_error or state.preparation_error or latest_replica_error


def _needed_and_available(placement: Placement, free_by_node: Sequence[Resources]) -> dict[str, Resources]:
    free = total_resources(free_by_node)
    return {"needed": placement.needed, "available": {name: free.get(name, 0) for name in placement.needed}}
