"""The pods of a Ray cluster for nemoserve."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from nemoserve.config import ADMIN_KEYS, API_KEYS
from nemoserve.errors import ConfigError
from nemoserve_ray.kubernetes.config import GRPC_PORT, HTTP_PORT
from nemoserve_ray.kubernetes.settings import CACHE, Json, ManifestSettings
from nemoserve_ray.kubernetes.shapes import INGRESS_POD, PodShape

USER_ID = 1000  # The image's.
_DEVICE_LIMITS = {"cuda": "nvidia.com/gpu", "neuron": "aws.amazon.com/neuroncore"}
_DEVICE_TAINTS = {"cuda": "nvidia.com/gpu", "neuron": "aws.amazon.com/neuron"}
_AGENT_PORT, _METRICS_PORT = 52365, 8080
_JOB_GRACE_S = 60
# A pod may hold only the later workers of a replica. Ray titles one `ray::RayWorkerProc`, and vLLM `VLLM::Worker_PP1`.
_BUSY_TITLES = "^(ray::ServeReplica|[[:alnum:]_-]+::[[:alnum:]]*Worker)"
# Replicas leave a draining node once their successors run and their streams have finished.
_DRAIN_NODE = (
    "ray drain-node --reason DRAIN_NODE_REASON_PREEMPTION --reason-message 'the pod is stopping' "
    "--deadline-remaining-seconds {seconds}"
)
_DRAIN = (
    "for node in $(timeout 60 python3 -m nemoserve_ray.kubernetes.draining); "
    f'do {_DRAIN_NODE} --node-id "$node"; done; {_DRAIN_NODE}; '
    f"while grep -qsE '{_BUSY_TITLES}' /proc/[0-9]*/cmdline; do sleep 2; done"
)


class Serving(NamedTuple):
    """What the pods of a service have, and those of a job do not."""

    switches: Mapping[str, str]
    start_options: Json  # The parts of the config that Serve reads only when it first starts.
    grace_s: int


def head_pod(settings: ManifestSettings, serving: Serving | None) -> Json:
    ports = {"gcs-server": 6379, "dashboard": 8265}
    pod = _pod(settings, serving, {"cpu": "4", "memory": "16Gi"}, ports, keys=serving is not None)
    if serving:
        _renew_on_change(pod, "serve-options", serving.start_options)
    return pod


def worker_pod(settings: ManifestSettings, shape: PodShape, serving: Serving | None) -> Json:
    pod = _pod(settings, serving, _worker_resources(settings, shape), {}, keys=shape == INGRESS_POD)
    taint = _DEVICE_TAINTS.get(shape.device)
    tolerations = [*settings.tolerations, *([{"key": taint, "operator": "Exists"}] if taint else [])]
    pod["spec"] |= without_empty({"nodeSelector": dict(settings.node_selector), "tolerations": tolerations})
    if serving:
        (container,) = pod["spec"]["containers"]
        # As KubeRay's own: a worker gets traffic only while its proxy is up. This asks nothing about any model.
        container["readinessProbe"] = _probe("/-/healthz", HTTP_PORT, 2)
        drain = _DRAIN.format(seconds=serving.grace_s)
        container["lifecycle"] = {"preStop": {"exec": {"command": ["/bin/sh", "-c", drain]}}}
        _renew_on_change(pod, "tolerations", tolerations)
    return pod


def submitter_pod(settings: ManifestSettings) -> Json:
    """KubeRay has it start a job and print its output. Its label lets it through the NetworkPolicy."""
    resources = {"cpu": "1", "memory": "1Gi"}
    container = {
        "name": "submitter",
        "image": settings.image,
        "resources": {"requests": resources, "limits": resources},
        "securityContext": {"allowPrivilegeEscalation": False},
    }
    spec = {
        "serviceAccountName": settings.service_account,
        "restartPolicy": "Never",
        "securityContext": {"runAsNonRoot": True, "runAsUser": USER_ID},
        "containers": [container],
    }
    return {"metadata": {"labels": _labels(settings)}, "spec": without_empty(spec)}


def _renew_on_change(pod: Json, name: str, value: Any) -> None:
    """KubeRay would overlook a change of this value. It does see a changed annotation, and starts a new cluster."""
    digest = hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
    pod["metadata"]["annotations"] = {f"nemoserve/{name}": f"sha256:{digest[:16]}"}


def _worker_resources(settings: ManifestSettings, shape: PodShape) -> dict[str, str]:
    if shape.device == "cpu":  # One core more, for Ray and the replica's own process.
        return {"cpu": str(shape.devices + 1), "memory": f"{4 + 12 * shape.workers}Gi", **settings.resources}
    limit = _DEVICE_LIMITS[shape.device]
    defaults = {"cpu": str(2 + 2 * shape.devices), "memory": f"{8 + 24 * shape.devices}Gi", limit: str(shape.devices)}
    resources = defaults | dict(settings.resources)
    if not resources[limit].isdecimal() or int(resources[limit]) < shape.devices:
        raise ConfigError(
            f"--resource {limit}={resources[limit]}: a pod of the group {shape.name} needs {shape.devices}. "
            "For smaller pods, set the model's `devices_per_node`."
        )
    return resources


def _labels(settings: ManifestSettings) -> dict[str, str]:
    return {"app.kubernetes.io/part-of": "nemoserve", "app.kubernetes.io/instance": settings.name}


def _pod(
    settings: ManifestSettings, serving: Serving | None, resources: dict[str, str], ports: dict[str, int], *, keys: bool
) -> Json:
    # KubeRay's Serve Service exposes only the ports named `serve` and `serve-*`.
    ports = ports | {"metrics": _METRICS_PORT} | ({"serve": HTTP_PORT, "serve-grpc": GRPC_PORT} if serving else {})
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "VLLM_NO_USAGE_STATS": "1"}
    if settings.volume_of(str(CACHE)):
        variables |= {"NEMOSERVE_CACHE_DIR": str(CACHE / "nemoserve"), "HF_HOME": str(CACHE / "huggingface")}
    if serving:  # Serve reads `controller_options` only when it first starts, so the pods carry the same switches.
        variables |= serving.switches
    # Optional, because it is the ingress that knows whether it may start without keys, and says why not.
    from_secret = [
        {"name": name, "valueFrom": {"secretKeyRef": {"name": settings.keys_secret, "key": name, "optional": True}}}
        for name in (API_KEYS, ADMIN_KEYS) * keys
    ]
    claims = {volume.claim: f"claim-{index}" for index, volume in enumerate(settings.volumes)}
    mounts = [
        {"name": claims[each.claim], "mountPath": str(each.path), "readOnly": each.read_only}
        for each in settings.volumes
    ]
    raylet = "/api/local_raylet_healthz", _AGENT_PORT
    container = {
        "name": "ray",
        "image": settings.image,
        "env": [{"name": name, "value": str(value)} for name, value in sorted(variables.items())] + from_secret,
        "envFrom": [{"secretRef": {"name": name}} for name in settings.secrets],
        "ports": [{"name": name, "containerPort": port} for name, port in ports.items()],
        "resources": {"requests": dict(resources), "limits": dict(resources)},
        "volumeMounts": [{"name": "shared-memory", "mountPath": "/dev/shm"}, *mounts],
        # They ask Ray alone, so that no conversion or engine start can fail them. Two minutes of silence do.
        "startupProbe": _probe(*raylet, 120),
        "livenessProbe": _probe(*raylet, 24),
        "readinessProbe": _probe(*raylet, 10),
        "securityContext": {"allowPrivilegeEscalation": False},
    }
    spec = {
        "serviceAccountName": settings.service_account,
        "terminationGracePeriodSeconds": serving.grace_s if serving else _JOB_GRACE_S,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": USER_ID,
            "fsGroup": USER_ID,
            "fsGroupChangePolicy": "OnRootMismatch",
        },
        "containers": [without_empty(container)],
        "volumes": [
            {"name": "shared-memory", "emptyDir": {"medium": "Memory"}},  # As large as the pod's memory.
            *({"name": name, "persistentVolumeClaim": {"claimName": claim}} for claim, name in claims.items()),
        ],
    }
    return {"metadata": {"labels": _labels(settings)}, "spec": without_empty(spec)}


def _probe(path: str, port: int, failures: int) -> Json:
    return {
        "httpGet": {"path": path, "port": port},
        "periodSeconds": 5,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }


def without_empty(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value not in (None, [], {})}
