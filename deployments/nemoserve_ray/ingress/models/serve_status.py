"""The ingress's side of Ray: it reads the models from Serve's status."""

import asyncio
import re
import time
from collections import Counter
from dataclasses import replace
from typing import Any

from nemoserve_ray import ray_internals
from nemoserve_ray.ingress.models.peers import Peers
from nemoserve_ray.ingress.models.phases import Condition, Observation, Phase, condition_of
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

_SERVE_PREAMBLE = re.compile(r"Deploying app '.*?' failed with exception:\s*", re.DOTALL)
_REMOVED = Condition(Phase.FAILED, "it was removed from the serve config")
_STRANDED = Condition(Phase.STARTING, "it has no replica, and Serve's controller does not answer")
STALE_AFTER_S = 5


class ServeStatusReader:
    def __init__(self, own_id: str = "", *, only: str | None = None) -> None:
        """`own_id` is this replica's, if the ingress is one of Serve's. `only` is the one model to follow."""
        self._only = only
        self.models: dict[str, ServedModel] = {}
        self._links: dict[str, ModelLink] = {}
        self.url = self.host = ""
        self._own_id = own_id
        self._peers = Peers(own_id)
        self._refreshed_at = time.monotonic()

    def overview(self) -> dict[str, Any]:
        age_s = time.monotonic() - self._refreshed_at
        return {"stale": age_s > STALE_AFTER_S, "age_s": round(age_s, 1), "ingress_replicas": 1 + self._peers.heard}

    def tick(self) -> None:
        """What must go on while Serve's controller does not answer. It asks nothing of any other process."""
        overview = self.overview()
        for name, model in self.models.items():
            model.elsewhere, model.ingresses = self._peers.tally_of(name), overview["ingress_replicas"]
            had_replicas = model.seen.running or model.seen.stopping
            if overview["stale"] and had_replicas and not self._links[name].knows_a_replica():
                model.update(replace(model.seen, running=0, stopping=0), _STRANDED)
            else:
                model.tick()

    async def swap_tallies(self) -> None:
        await self._peers.swap({name: model.tally for name, model in self.models.items()})

    async def refresh(self) -> None:
        details = await ray_internals.serve_details()
        http = details.get("http_options") or {}
        self.host = host_of(details)
        host = "127.0.0.1" if self.host in ("0.0.0.0", "::") else self.host
        self.url = f"http://{host}:{http.get('port', 8000)}"
        # While Serve builds an update it lists no deployments, and the peers are taken to be as they were.
        self._peers.ids = _replicas_beside(self._own_id, details) or self._peers.ids
        applications = {name: each for name, each in details["applications"].items() if self._is_model(name, each)}
        seen = {name: await _observe(name, each) for name, each in applications.items()}
        unplaced = any(each.unplaced for each in seen.values())
        free = await asyncio.to_thread(ray_internals.free_resources_by_node) if unplaced else []
        for name in self.models.keys() - seen.keys():
            self.models.pop(name).update(Observation(), _REMOVED)
            await self._links.pop(name).close()
        for name, observation in seen.items():
            if name not in self.models:
                self._links[name] = link = ModelLink(name)
                self.models[name] = ServedModel(name, link.call_replica, link.call_converter, link.counted_as_queued)
            if observation.card:
                self._links[name].connect()
            deleting = applications[name]["status"] == "DELETING"
            self.models[name].update(
                observation, _REMOVED if deleting else condition_of(observation, free, time.time())
            )
        self._refreshed_at = time.monotonic()

    def _is_model(self, name: str, application: dict[str, Any]) -> bool:
        """By its builder, or by its deployments where a builder of the user's calls ours."""
        is_wanted = name == self._only if self._only else not name.startswith(SELFTEST_PREFIX)
        if not is_wanted:
            return False
        if deployments := application["deployments"]:
            return {CONVERTER, REPLICA} <= deployments.keys() and application["route_prefix"] is None
        import_path = (application.get("deployed_app_config") or {}).get("import_path", "")
        return name in self.models or builder_name(import_path) == "build_model" or import_path.endswith(":build_model")


def host_of(details: dict[str, Any]) -> str:
    """The address that Serve listens on."""
    return str((details.get("http_options") or {}).get("host") or "0.0.0.0")


def _replicas_beside(replica_id: str, details: dict[str, Any]) -> set[str]:
    """All the replicas of the deployment that has this one."""
    for application in details["applications"].values():
        for deployment in application["deployments"].values():
            ids = {replica["replica_id"] for replica in deployment["replicas"]}
            if replica_id in ids:
                return ids
    return set()


async def _observe(name: str, application: dict[str, Any]) -> Observation:
    failed = application["status"] == "DEPLOY_FAILED"
    seen = Observation(build_error=_SERVE_PREAMBLE.sub("", application["message"]).strip() if failed else None)
    if deployment := application["deployments"].get(REPLICA):
        states = Counter(replica["state"] for replica in deployment["replicas"])
        nodeless = [each["replica_id"] for each in deployment["replicas"] if not each.get("node_id")]
        seen = replace(
            seen,
            card=DeploymentInfo.from_json(deployment["deployment_config"]["user_config"]),
            target=deployment["target_num_replicas"],
            running=states["RUNNING"] + states["PENDING_MIGRATION"] + states["UPDATING"] + states["RECOVERING"],
            starting=states["STARTING"],
            unplaced=await asyncio.to_thread(ray_internals.count_unplaced, nodeless) if nodeless else 0,
            stopping=states["STOPPING"],
        )
    else:
        args = (application.get("deployed_app_config") or {}).get("args", {})
        seen = replace(seen, preparation=await asyncio.to_thread(ray_internals.read_note, preparation_key(args)))
        if old := await ray_internals.unlisted_deployment(name, REPLICA):
            card, running = DeploymentInfo.from_json(old[0]), old[1]
            target = max(running, card.min_replicas)
            seen = replace(seen, card=card, target=target, running=running, starting=target - running)
    if seen.card is None:
        return seen
    keys = start_key(seen.card.build), fault_key(seen.card.build)
    start_error, fault = await asyncio.to_thread(lambda: [ray_internals.read_note(key) for key in keys])
    return replace(seen, start_error=start_error, fault=fault)
