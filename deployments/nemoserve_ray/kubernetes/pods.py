"""The pods of a Ray cluster for nemoserve."""

from collections.abc import Mapping
from typing import Any

from nemoserve.config import ADMIN_KEYS, API_KEYS
from nemoserve_ray.kubernetes.config import GRPC_PORT, HTTP_PORT
from nemoserve_ray.kubernetes.groups import PodShape
from nemoserve_ray.kubernetes.settings import CACHE, Settings

Json = dict[str, Any]

USER_ID = 1000  # The image's.
_DEVICE_LIMITS = {"cuda": "nvidia.com/gpu", "neuron": "aws.amazon.com/neuroncore"}
_DEVICE_TAINTS = {"cuda": "nvidia.com/gpu", "neuron": "aws.amazon.com/neuron"}
_AGENT_PORT, _METRICS_PORT = 52365, 8080
# Serve moves replicas off a draining node once their successors run, and lets their streams finish.
_DRAIN = (
    "ray drain-node --reason DRAIN_NODE_REASON_PREEMPTION --reason-message 'the pod is stopping' "
    "--deadline-remaining-seconds {seconds}; "
    "while grep -qs 'ray::Serve[R]eplica' /proc/[0-9]*/cmdline; do sleep 2; done"
)


def head_pod(settings: Settings, environment: Mapping[str, str], grace_s: int, *, serving: bool) -> Json:
    ports = {"gcs-server": 6379, "dashboard": 8265}
    return _pod(settings, environment, {"cpu": "4", "memory": "16Gi"}, ports, grace_s, serving, serving)


def worker_pod(
    settings: Settings, environment: Mapping[str, str], shape: PodShape, grace_s: int, *, serving: bool, keys: bool
) -> Json:
    if shape.device == "cpu":  # One core more, for Ray and the replica's own process.
        resources = {"cpu": str(shape.devices + 1), "memory": f"{4 + 12 * shape.workers}Gi"}
    else:
        resources = {"cpu": str(2 + 2 * shape.devices), "memory": f"{8 + 24 * shape.devices}Gi"}
        resources[_DEVICE_LIMITS[shape.device]] = str(shape.devices)
    pod = _pod(settings, environment, resources | dict(settings.resources), {}, grace_s, serving, keys)
    (container,) = pod["spec"]["containers"]
    if serving:
        # As KubeRay's own: a worker gets traffic only while its proxy is up. This asks nothing about any model.
        container["readinessProbe"] = _probe("/-/healthz", HTTP_PORT, 2)
        container["lifecycle"] = {"preStop": {"exec": {"command": ["/bin/sh", "-c", _DRAIN.format(seconds=grace_s)]}}}
    taint = _DEVICE_TAINTS.get(shape.device)
    tolerations = [*settings.tolerations, *([{"key": taint, "operator": "Exists"}] if taint else [])]
    pod["spec"] |= without_empty({"nodeSelector": dict(settings.node_selector), "tolerations": tolerations})
    return pod


def _pod(
    settings: Settings,
    environment: Mapping[str, str],
    resources: dict[str, str],
    ports: dict[str, int],
    grace_s: int,
    serving: bool,
    keys: bool,
) -> Json:
    # KubeRay's Serve Service exposes only the ports named `serve` and `serve-*`.
    ports = ports | {"metrics": _METRICS_PORT} | ({"serve": HTTP_PORT, "serve-grpc": GRPC_PORT} if serving else {})
    variables = {
        "NEMOSERVE_CACHE_DIR": str(CACHE / "nemoserve"),
        "HF_HOME": str(CACHE / "huggingface"),
        "RAY_USAGE_STATS_ENABLED": "0",
        "VLLM_NO_USAGE_STATS": "1",
        **environment,
    }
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
        "terminationGracePeriodSeconds": grace_s,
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
    return {"metadata": {"labels": {"app.kubernetes.io/part-of": "nemoserve"}}, "spec": without_empty(spec)}


def _probe(path: str, port: int, failures: int) -> Json:
    return {
        "httpGet": {"path": path, "port": port},
        "periodSeconds": 5,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }


def without_empty(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value not in (None, [], {})}
