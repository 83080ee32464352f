"""Find the models in Serve's status, and gather what an ingress needs to know of each."""

import asyncio
import re
import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from pydantic import TypeAdapter

from nemoserve.conversion.version_records import VersionRecord
from nemoserve.json_types import JsonObject
from nemoserve_ray import ray_internals
from nemoserve_ray.ingress.models.phases import (
    DeploymentState,
    ModelStatus,
    Phase,
    PrefillState,
    ReplicaError,
    model_status,
)
from nemoserve_ray.model.deployment_info import (
    CONVERTER,
    PREFILLER,
    REPLICA,
    DeploymentInfo,
    builder_name,
    fault_key,
    prefillers_build,
    preparation_key,
    start_key,
)
from nemoserve_ray.model.placement import describe_resources
from nemoserve_ray.model.version_notes import read_bulletin

REMOVED = ModelStatus(Phase.FAILED, "it was removed from the serve config")

_DEFAULT_HTTP_PORT = 8000
_RUNNING_REPLICA_STATES = ("RUNNING", "PENDING_MIGRATION", "UPDATING", "RECOVERING")
_SERVE_ERROR_PREAMBLE = re.compile(r"Deploying app '.*?' failed with exception:\s*", re.DOTALL)


@dataclass(frozen=True)
class ClusterReport:
    """One reading of the cluster. One ingress replica makes it, and passes it on to the others."""

    host: str  # The address that Serve listens on.
    url: str  # Where a client on an ingress's node reaches the service.
    ingress_ids: list[str]  # Empty while Serve builds an update of the ingress, since it then lists no replicas.
    models: dict[str, tuple[DeploymentState, ModelStatus]]

    def to_json(self) -> JsonObject:
        return dict(_REPORT_TYPE.dump_python(self, mode="json"))

    @staticmethod
    def from_json(document: JsonObject) -> "ClusterReport":
        return _REPORT_TYPE.validate_python(document)


_REPORT_TYPE = TypeAdapter(ClusterReport)


async def read_report(own_id: str, is_followed: Callable[[str], bool], known_models: Collection[str]) -> ClusterReport:
    """Ask Serve's controller. `own_id` is that of an ingress replica."""
    details = await ray_internals.serve_details()
    applications = {
        name: application
        for name, application in details["applications"].items()
        if is_followed(name) and _is_model(application, is_known=name in known_models)
    }
    states = {name: await _read_state(name, application) for name, application in applications.items()}
    any_unplaced = any(state.unplaced for state in states.values())
    free_by_node = await asyncio.to_thread(ray_internals.free_resources_by_node) if any_unplaced else []
    models = {}
    for name, state in states.items():
        is_being_deleted = applications[name]["status"] == "DELETING"
        models[name] = state, REMOVED if is_being_deleted else model_status(state, free_by_node, time.time())
    ingress_ids = sorted(_replicas_of_same_deployment(own_id, details))
    return ClusterReport(host_of(details), _local_url(details), ingress_ids, models)


def _is_model(application: JsonObject, *, is_known: bool) -> bool:
    """Know a model by its deployments, since a user's builder may call ours. Until it has any, by its builder."""
    deployments = application["deployments"]
    if deployments:
        return CONVERTER in deployments and REPLICA in deployments and application["route_prefix"] is None
    import_path = _config_of(application).get("import_path", "")
    return is_known or builder_name(import_path) == "build_model" or import_path.endswith(":build_model")


def host_of(details: JsonObject) -> str:
    """The address that Serve listens on, according to its status."""
    return str(_http_options(details).get("host") or "0.0.0.0")


def _local_url(details: JsonObject) -> str:
    host = host_of(details)
    if host in ("0.0.0.0", "::"):
        host = "127.0.0.1"
    port = _http_options(details).get("port", _DEFAULT_HTTP_PORT)
    return f"http://{host}:{port}"


def _http_options(details: JsonObject) -> JsonObject:
    return details.get("http_options") or {}


def _config_of(application: JsonObject) -> JsonObject:
    """The application's entry in the serve config. It is empty for one that was deployed from Python."""
    return application.get("deployed_app_config") or {}


def _replicas_of_same_deployment(replica_id: str, details: JsonObject) -> set[str]:
    """The ids of all the replicas of the deployment that has this one."""
    for application in details["applications"].values():
        for deployment in application["deployments"].values():
            ids = {replica["replica_id"] for replica in deployment["replicas"]}
            if replica_id in ids:
                return ids
    return set()


async def _read_state(name: str, application: JsonObject) -> DeploymentState:
    """Gather the facts about one model, from its part of Serve's status and from the notes that it has left."""
    deployment = application["deployments"].get(REPLICA)
    if deployment:
        state = await _state_of_listed_deployment(deployment)
    else:
        state = await _state_during_build(name, application)
    if application["status"] == "DEPLOY_FAILED":
        state = replace(state, build_error=_SERVE_ERROR_PREAMBLE.sub("", application["message"]).strip())
    if state.info is None:
        return state
    info = state.info
    start_error, fault = await asyncio.to_thread(_read_replica_errors, info.build)
    state = replace(state, start_error=start_error, fault=fault)
    if info.prefill:
        state = replace(state, prefill=await _read_prefill_state(name, application, info.build))
    if info.follows and (bulletin := await asyncio.to_thread(read_bulletin, name)):
        return replace(state, record=bulletin.record, follow_fault=bulletin.fault)
    return replace(state, record=VersionRecord.from_json(info.record) if info.record else None)


async def _read_prefill_state(name: str, application: JsonObject, build: str) -> PrefillState:
    deployment = application["deployments"].get(PREFILLER)
    if deployment is None:  # An update is being built.
        running = len(await ray_internals.running_replica_ids(name, PREFILLER))
        return PrefillState(target=running, running=running)
    state = await _state_of_listed_deployment(deployment)
    start_error, fault = await asyncio.to_thread(_read_replica_errors, prefillers_build(build))
    last_error = start_error or fault
    error = last_error.message if last_error else None
    if state.unplaced and state.info:
        error = f"A prefiller waits for {describe_resources(state.info.placement.needed)}."
    return PrefillState(state.target, state.running, state.starting, error)


async def _state_of_listed_deployment(deployment: JsonObject) -> DeploymentState:
    replicas = deployment["replicas"]
    replicas_by_state = Counter(replica["state"] for replica in replicas)
    ids_without_node = [replica["replica_id"] for replica in replicas if not replica.get("node_id")]
    unplaced = await asyncio.to_thread(ray_internals.count_unplaced, ids_without_node) if ids_without_node else 0
    return DeploymentState(
        info=DeploymentInfo.from_json(deployment["deployment_config"]["user_config"]),
        target=deployment["target_num_replicas"],
        running=sum(replicas_by_state[state] for state in _RUNNING_REPLICA_STATES),
        starting=replicas_by_state["STARTING"],
        unplaced=unplaced,
        stopping=replicas_by_state["STOPPING"],
    )


async def _state_during_build(name: str, application: JsonObject) -> DeploymentState:
    """Serve lists no deployments while a builder runs or after it fails, though an older version may be serving."""
    args = _config_of(application).get("args", {})
    preparation = await asyncio.to_thread(ray_internals.read_note, preparation_key(args))
    state = DeploymentState(preparation_error=preparation.get("error"), converted_percent=preparation.get("percent"))
    older_version = await ray_internals.unlisted_deployment(name, REPLICA)
    if older_version is None:
        return state
    user_config, running = older_version
    info = DeploymentInfo.from_json(user_config)
    target = max(running, info.min_replicas)
    return replace(state, info=info, target=target, running=running, starting=target - running)


def _read_replica_errors(build: str) -> tuple[ReplicaError | None, ReplicaError | None]:
    """Why a replica of this build last failed to start, and why a running one last gave up."""
    return _read_replica_error(start_key(build)), _read_replica_error(fault_key(build))


def _read_replica_error(key: str) -> ReplicaError | None:
    note = ray_internals.read_note(key)
    return ReplicaError(note["error"], note["time"]) if note else None
