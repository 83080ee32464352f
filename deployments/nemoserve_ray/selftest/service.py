"""The model as a Serve application behind the ingress, added beside whatever the cluster serves and removed again."""

import logging
import os
import secrets
import socket
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import ray
from ray import serve

from nemoserve.config import API_KEYS
from nemoserve.json_types import JsonObject
from nemoserve.protocol.calls import EngineStats
from nemoserve_ray import ray_internals
from nemoserve_ray.applications import build_ingress, build_model_on
from nemoserve_ray.model.deployment_info import REPLICA, SELFTEST_PREFIX, fault_key, prefillers_build, start_key
from nemoserve_ray.model.version_notes import Location
from nemoserve_ray.selftest.client import Client
from nemoserve_ray.selftest.engine import start_engine_in
from nemoserve_ray.selftest.nodes import HEAD, nodes_with
from nemoserve_ray.selftest.own_ingress import own_ingress
from nemoserve_ray.selftest.scratch import haproxy_environment
from nemoserve_ray.selftest.steps import ANSWER_LIMIT_S, START_LIMIT_S, CheckFailedError, attempts
from nemoserve_ray.serve_switches import LOCAL_SERVE_SWITCHES

_PROXY_PORTS = ("HAPROXY_METRICS", "HAPROXY_STATS", "FALLBACK_PROXY_HTTP", "FALLBACK_PROXY_GRPC")


class Service:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._undo = ExitStack()

    def deploy(self, args: JsonObject) -> None:
        """One application at a time, because deploying a config would remove those that it does not name."""
        logging.getLogger("ray.serve").setLevel(logging.CRITICAL)
        key = secrets.token_hex()
        os.environ[API_KEYS] = key
        model = build_model_on(partial(start_engine_in, self._folder), args)
        owns_serve = ray_internals.running_serve_details() is None
        self.has_proxy = owns_serve and ray.get_runtime_context().get_node_id() in nodes_with(HEAD)
        if owns_serve:
            self._undo.callback(_shut_down_unused_serve)
        if self.has_proxy:
            self.name = "selftest"
            port = self._start_serve_with_proxy(key)
            self._add(model, self.name, route=None)
            self._add(build_ingress({"autoscaling": {"max_replicas": 1}}), "selftest-ingress", route="/")
        else:
            self.name = SELFTEST_PREFIX + secrets.token_hex(4)
            if owns_serve:
                serve.start(proxy_location="Disabled")
            self._add(model, self.name, route=None)
            port = self._undo.enter_context(own_ingress(self.name))
        self.client = Client(port, key)

    def close(self) -> None:
        self._undo.close()

    def status(self) -> JsonObject:
        return dict(self.client.ask("/status")["models"].get(self.name, {}))

    def wait_until_ready(self, adapters: list[str]) -> None:
        state = "the ingress does not list it"
        for _ in attempts(START_LIMIT_S):
            try:
                status = self.status()
                listed = {model["id"] for model in self.client.ask("/v1/models")["data"]}
            except (OSError, CheckFailedError) as error:
                state = f"the ingress does not answer: {error}"
                continue
            if status.get("phase") == "failed":
                raise CheckFailedError(status["detail"])
            if status.get("phase") == "ready" and all(f"{self.name}:{adapter}" in listed for adapter in adapters):
                return
            state = f"its status is {status}"
        raise CheckFailedError(f"The model was not ready within {START_LIMIT_S} s: {state}")

    def running_replica(self) -> JsonObject:
        """As Serve describes it, with its `replica_id`, `node_id` and `pid`."""
        for _ in attempts(START_LIMIT_S):
            replicas = _applications()[self.name]["deployments"][REPLICA]["replicas"]
            if running := [replica for replica in replicas if replica["state"] == "RUNNING"]:
                return dict(running[0])
            status = self.status()
            if status["phase"] == "failed":
                raise CheckFailedError(status["detail"])
        raise CheckFailedError(f"The model had no replica for {START_LIMIT_S} s: its status is {self.status()}")

    def requests_in_engine(self) -> int:
        """As vLLM's scheduler counts them."""
        replica = serve.get_deployment_handle(REPLICA, self.name)
        stats: EngineStats = replica.stats.remote().result(timeout_s=ANSWER_LIMIT_S)
        return stats.running + stats.waiting

    def swap_weights(self, folder: Path) -> None:
        replica = serve.get_deployment_handle(REPLICA, self.name)
        replica.swap_weights.remote(Location(folder, None)).result(timeout_s=START_LIMIT_S)

    def _start_serve_with_proxy(self, key: str) -> int:
        port, *other_ports = _free_ports(1 + len(_PROXY_PORTS))
        ports = {f"RAY_SERVE_{name}_PORT": str(number) for name, number in zip(_PROXY_PORTS, other_ports, strict=True)}
        variables = LOCAL_SERVE_SWITCHES | haproxy_environment(self._folder) | ports | {API_KEYS: key}
        serve.start(
            proxy_location="HeadOnly",
            http_options={"host": "127.0.0.1", "port": port},
            controller_options={"runtime_env": {"env_vars": variables}},
        )
        return port

    def _add(self, application: serve.Application, name: str, route: str | None) -> None:
        self._undo.callback(_remove, name)
        serve.run_many([serve.RunTarget(application, name, route)], wait_for_applications_running=False)


def _remove(name: str) -> None:
    replica = _applications().get(name, {}).get("deployments", {}).get(REPLICA)
    serve.delete(name)
    if replica:
        build = replica["deployment_config"]["user_config"]["build"]
        for pool in (build, prefillers_build(build)):
            for key in (start_key(pool), fault_key(pool)):
                ray_internals.write_note(key, None)


def _applications() -> JsonObject:
    details = ray_internals.running_serve_details()
    return dict(details["applications"]) if details else {}


def _shut_down_unused_serve() -> None:
    """Somebody may have deployed to it meanwhile."""
    if not _applications():
        serve.shutdown()


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:  # All are open at once, so that they differ.
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]
