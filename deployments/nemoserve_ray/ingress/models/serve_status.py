"""Find the models in Serve's status, and keep the ingress's picture of each one up to date."""

import asyncio
import re
import time
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from nemoserve.conversion.version_records import VersionRecord
from nemoserve.json_types import JsonObject
from nemoserve_ray import ray_internals
from nemoserve_ray.ingress.models.peers import Peers
from nemoserve_ray.ingress.models.phases import DeploymentState, ModelStatus, Phase, ReplicaError, model_status
from nemoserve_ray.ingress.models.served_model import ServedModel
from nemoserve_ray.ingress.routing.model_link import ModelLink
from nemoserve_ray.model.deployment_info import (
    CONVERTER,
    REPLICA,
    SELFTEST_PREFIX,
    DeploymentInfo,
    builder_name,
    fault_key,
    preparation_key,
    start_key,
)
from nemoserve_ray.model.version_notes import read_bulletin

REFRESH_INTERVAL_S = 1
STALE_AFTER_S = 5

_DEFAULT_HTTP_PORT = 8000
_RUNNING_REPLICA_STATES = ("RUNNING", "PENDING_MIGRATION", "UPDATING", "RECOVERING")
_SERVE_ERROR_PREAMBLE = re.compile(r"Deploying app '.*?' failed with exception:\s*", re.DOTALL)
_REMOVED = ModelStatus(Phase.FAILED, "it was removed from the serve config")
_NO_REPLICA_AND_NO_CONTROLLER = ModelStatus(Phase.STARTING, "it has no replica, and Serve's controller does not answer")


class IngressOverview(NamedTuple):
    """What `/status` says beside the models. The names of the fields are its keys."""

    stale: bool  # Whether Serve's controller has stopped answering.
    age_s: float  # How long ago it last answered.
    ingress_replicas: int


class ServeStatusReader:
    """Owns `models`. Its owner calls `refresh`, `tick` and `exchange_counts` every `REFRESH_INTERVAL_S`."""

    def __init__(self, own_id: str = "", *, only: str | None = None) -> None:
        """`own_id` is this replica's, if the ingress is one of Serve's. `only` is the one model to follow."""
        self.models: dict[str, ServedModel] = {}
        self.host = ""  # The address that Serve listens on.
        self.url = ""  # Where a client on this node reaches the service.
        self._own_id = own_id
        self._only = only
        self._links: dict[str, ModelLink] = {}
        self._peers = Peers(own_id)
        self.quotas = self._peers.quotas
        self._refreshed_at = time.monotonic()

    def overview(self) -> IngressOverview:
        age_s = time.monotonic() - self._refreshed_at
        return IngressOverview(
            stale=age_s > STALE_AFTER_S, age_s=round(age_s, 1), ingress_replicas=1 + self._peers.live_count
        )

    def tick(self) -> None:
        """Do what must go on while Serve's controller does not answer. This asks nothing of any other process."""
        overview = self.overview()
        for name, model in self.models.items():
            model.peer_counts = self._peers.counts_of(name)
            model.ingress_replicas = overview.ingress_replicas
            had_replicas = model.state.running or model.state.stopping
            if overview.stale and had_replicas and not self._links[name].knows_a_replica():
                model.update(replace(model.state, running=0, stopping=0), _NO_REPLICA_AND_NO_CONTROLLER)
            else:
                model.tick()

    async def exchange_counts(self) -> None:
        """Tell the other ingress replicas how many requests this one holds, and learn how many they do."""
        await self._peers.exchange({name: model.own_counts for name, model in self.models.items()})

    async def refresh(self) -> None:
        """Ask Serve's controller for its status, and add, update and remove models to match."""
        details = await ray_internals.serve_details()
        self.host = host_of(details)
        self.url = _local_url(details)
        # While Serve builds an update it lists no deployments, and the peers are taken to be as they were.
        self._peers.ids = _replicas_of_same_deployment(self._own_id, details) or self._peers.ids

        applications = {
            name: application
            for name, application in details["applications"].items()
            if self._is_followed(name) and self._is_model(name, application)
        }
        states = {name: await _read_state(name, application) for name, application in applications.items()}
        any_unplaced = any(state.unplaced for state in states.values())
        free_by_node = await asyncio.to_thread(ray_internals.free_resources_by_node) if any_unplaced else []

        for name in self.models.keys() - states.keys():
            await self._remove_model(name)
        for name, state in states.items():
            if name not in self.models:
                self._add_model(name)
            if state.info:
                self._links[name].connect()
            is_being_deleted = applications[name]["status"] == "DELETING"
            status = _REMOVED if is_being_deleted else model_status(state, free_by_node, time.time())
            self.models[name].update(state, status)
        self._refreshed_at = time.monotonic()

    def _add_model(self, name: str) -> None:
        link = ModelLink(name)
        self._links[name] = link
        self.models[name] = ServedModel(name, link.call_replica, link.call_converter, link.counted_as_queued)

    async def _remove_model(self, name: str) -> None:
        model = self.models.pop(name)
        model.update(DeploymentState(), _REMOVED)  # This ends the requests that still wait for it.
        await self._links.pop(name).close()

    def _is_followed(self, name: str) -> bool:
        if self._only:
            return name == self._only
        return not name.startswith(SELFTEST_PREFIX)

    def _is_model(self, name: str, application: JsonObject) -> bool:
        """Know a model by its deployments, since a user's builder may call ours. Until it has any, by its builder."""
        deployments = application["deployments"]
        if deployments:
            return CONVERTER in deployments and REPLICA in deployments and application["route_prefix"] is None
        import_path = _config_of(application).get("import_path", "")
        return name in self.models or builder_name(import_path) == "build_model" or import_path.endswith(":build_model")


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
    if info.follows and (bulletin := await asyncio.to_thread(read_bulletin, name)):
        return replace(state, record=bulletin.record, follow_fault=bulletin.fault)
    return replace(state, record=VersionRecord.from_json(info.record) if info.record else None)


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
