"""Every use of Ray's private interfaces. `pyproject.toml` pins the release that they were tested with."""

import asyncio
import json
import logging
import traceback
import uuid
from collections.abc import Callable, Mapping
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import TYPE_CHECKING

import ray
from ray.experimental import internal_kv

from nemoserve.json_types import JsonObject

if TYPE_CHECKING:
    from ray.actor import ActorHandle
    from ray.serve._private.common import DeploymentTargetInfo
    from ray.serve._private.long_poll import LongPollClient
    from ray.serve.handle import DeploymentHandle, DeploymentResponse, DeploymentResponseGenerator
    from ray.util.metrics import Counter

_NOTES_NAMESPACE = "nemoserve"


async def serve_details() -> JsonObject:
    """Serve's full status. The public `serve.status()` blocks, and leaves out configs and the replicas' nodes."""
    return dict(await _controller().get_serve_instance_details.remote())


def running_serve_details() -> JsonObject | None:
    """`serve_details` for a caller with no event loop, who may be building an application before Serve has started."""
    from ray.serve.context import _get_global_client

    client = _get_global_client(raise_if_no_controller_running=False) if ray.is_initialized() else None
    return None if client is None else dict(client.get_serve_details())


async def unlisted_deployment(application: str, deployment: str) -> tuple[JsonObject, int] | None:
    """A deployment's `user_config` and the number of its running replicas, if it exists.

    While an update builds, and after it fails, the old deployments serve on but Serve's details list none.
    """
    from ray.serve._private.common import DeploymentID

    identity = DeploymentID(deployment, application)
    config = await _controller().get_deployment_config.remote(identity)
    running = await _controller()._all_running_replicas.remote()
    if config is None or identity not in running:
        return None
    return config.user_config, len(running[identity])


async def running_replica_ids(application: str, *deployments: str) -> list[str]:
    """The replicas that Serve routes to. Its details would leave them out while an update builds."""
    from ray.serve._private.common import DeploymentID

    running = await _controller()._all_running_replicas.remote()
    replicas = (replica for name in deployments for replica in running.get(DeploymentID(name, application), ()))
    return [replica.replica_id.unique_id for replica in replicas]


def application_being_built() -> str | None:
    """The name that a serve config gives the application whose builder is running. Serve passes it only the `args`."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "build_serve_application":
            return str(frame.f_locals["name"])
    return None


def _controller() -> "ActorHandle":
    from ray.serve.context import _get_global_client

    return _get_global_client()._controller


def new_handle(application: str, deployment: str) -> "DeploymentHandle":
    """Serve caches handles, and one from before a deployment was removed goes on refusing after it is added again."""
    from ray.serve.context import _get_global_client

    client = _get_global_client()
    for key in [key for key in client.handle_cache if key[:2] == (deployment, application)]:
        del client.handle_cache[key]
    return client.get_handle(deployment, application, check_exists=False)


OnReplicas = Callable[[dict[str, JsonObject], bool], None]
"""It gets the metadata of a deployment's running replicas by their ids, and False if Serve no longer starts any."""


class ReplicaWatch:
    """Has the controller push its lists of replicas, as it does to Serve's routers, with one call for all of them."""

    def __init__(self) -> None:
        self._listeners: Mapping[tuple[str, str], OnReplicas] = {}
        self._client: LongPollClient | None = None

    def follow(self, listeners: Mapping[tuple[str, str], OnReplicas]) -> None:
        """`listeners` are by deployment and application. Call this again and again, since a client may stop."""
        from ray.serve._private.common import DeploymentID
        from ray.serve._private.long_poll import LongPollClient, LongPollNamespace

        if self._client and self._client.is_running and listeners == self._listeners:
            return
        if self._client:  # It would ask for a further key only after its present call, which may last a minute.
            self._client.stop()
        self._listeners, self._client = listeners, None
        callbacks = {
            (LongPollNamespace.DEPLOYMENT_TARGETS, DeploymentID(*names)): partial(_pass_on, listener)
            for names, listener in listeners.items()
        }
        if callbacks:
            self._client = LongPollClient(_controller(), callbacks, asyncio.get_running_loop(), "nemoserve-ingress")


def _pass_on(listener: OnReplicas, targets: "DeploymentTargetInfo") -> None:
    metadata = {replica.replica_id.unique_id: replica.replica_metadata for replica in targets.running_replicas}
    listener(metadata, targets.is_available)


def report_load(handle: "DeploymentHandle", requests: int, *, at_once: bool) -> None:
    """Serve scales on the requests of its handles. Ours pass through none, so they are given as one handle's queue."""
    router = handle._init_router()._asyncio_router
    metrics = router._metrics_manager
    is_new_demand = requests and not metrics.num_queued_requests
    metrics.num_queued_requests = requests
    if at_once and is_new_demand and metrics.autoscaling_config:
        router._event_loop.call_soon_threadsafe(metrics._add_autoscaling_metrics_point)
        router._event_loop.call_soon_threadsafe(metrics.push_autoscaling_metrics_to_controller)


def has_replicas_named(deployment: str) -> bool:
    """Serve's status lists no deployments of an application that is being built, but their actors' names tell."""
    names = (actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True))
    return any(name.startswith("SERVE_REPLICA::") and f"#{deployment}#" in name for name in names)


def call_with_own_request_id(
    handle: "DeploymentHandle", *arguments: object
) -> "DeploymentResponse | DeploymentResponseGenerator":
    """Call a handle under a request id of its own.

    Calls made for one client's request share an id. If two of them wait at once, Serve's router spins for ever.
    """
    from ray.serve.context import _get_serve_request_context, _serve_request_context

    request_context = replace(_get_serve_request_context(), _internal_request_id=uuid.uuid4().hex, grpc_context=None)
    context = copy_context()
    context.run(_serve_request_context.set, request_context)
    return context.run(handle.remote, *arguments)


def count_unplaced(replica_ids: list[str]) -> int:
    """How many of these replicas still wait for their placement group, which Serve names after the replica."""
    waiting = [group["name"] for group in ray.util.placement_group_table().values() if group["state"] == "PENDING"]
    return sum(any(replica_id in name for name in waiting) for replica_id in replica_ids)


def free_resources_by_node() -> list[dict[str, float]]:
    """The public call gives only the sum, which cannot say whether a bundle fits on any one node."""
    from ray._private.state import available_resources_per_node

    return list(available_resources_per_node().values())


def draining_nodes() -> set[str]:
    """The hex ids of the nodes that Ray is draining. `ray.nodes()` lists them as alive, like any other."""
    from ray._private.state import state

    return set(state.get_draining_nodes())


def local_cluster_is_running() -> bool:
    """`ray.init("auto")` would spend a minute on the address that a dead cluster left behind."""
    from ray._private.services import find_gcs_addresses

    return bool(find_gcs_addresses())


def local_resources() -> dict[str, float]:
    """What Ray would find on this machine, without starting it."""
    from ray._private.resource_and_label_spec import ResourceAndLabelSpec

    return dict(ResourceAndLabelSpec().resolve(is_head=True, node_ip_address="127.0.0.1").to_resource_dict())


def token_headers() -> dict[str, str]:
    """What Ray's own HTTP endpoints want of a client, if the cluster has a token."""
    from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled

    return dict(get_auth_headers_if_auth_enabled({}))


def log_folder() -> Path:
    """This node's Ray logs, which log collectors already know."""
    return Path(ray._private.worker._global_node.get_logs_dir_path())


def keep_warnings_in_serve_log() -> None:
    """Serve holds warnings back until 1,000 records have come, in a handler that vLLM closes as it sets up logging."""
    for handler in logging.getLogger("ray.serve").handlers:
        if isinstance(handler, MemoryHandler):
            handler.flushLevel = logging.WARNING
            handler.close = handler.flush  # type: ignore[method-assign]


def write_note(key: str, note: Mapping[str, object] | None) -> None:
    """Leave a small JSON document for other processes, in Ray's key-value store. None removes it.

    Serve's status has no room for such things, and the writer may be about to exit.
    """
    if note is None:
        internal_kv._internal_kv_del(key, namespace=_NOTES_NAMESPACE)
    else:
        internal_kv._internal_kv_put(key, json.dumps(note), namespace=_NOTES_NAMESPACE)


def read_note(key: str) -> JsonObject:
    """A note that nobody has written reads as empty."""
    return dict(json.loads(internal_kv._internal_kv_get(key, namespace=_NOTES_NAMESPACE) or "{}"))


def read_notes(keys: list[str]) -> dict[str, JsonObject]:
    """Those that exist, in one call."""
    client = internal_kv.internal_kv_get_gcs_client()
    found = client.internal_kv_multi_get([key.encode() for key in keys], namespace=_NOTES_NAMESPACE.encode())
    return {key.decode(): json.loads(text) for key, text in found.items()}


def start_at_zero(counter: "Counter", tags: dict[str, str]) -> None:
    """`Counter.inc` refuses 0, and Ray exports no series until it has a value."""
    counter._record(0, tags)
