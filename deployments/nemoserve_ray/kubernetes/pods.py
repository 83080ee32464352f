"""The pod templates of a Ray cluster for nemoserve: its head, its workers, and the pod that submits a job."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import NamedTuple

from nemoserve.config import ADMIN_KEYS, API_KEYS, KEYS_FILE, NODE_CACHE_BYTES, NODE_CACHE_DIR
from nemoserve.errors import ConfigError
from nemoserve.json_types import JsonObject
from nemoserve_ray.kubernetes.config import GRPC_PORT, HTTP_PORT
from nemoserve_ray.kubernetes.settings import CACHE_MOUNT, SCRATCH_MOUNT, ManifestSettings
from nemoserve_ray.kubernetes.shapes import BASE_SCRATCH_GIB, INGRESS_POD, PodShape

_KEYS_FILE = PurePosixPath("/etc/nemoserve/keys.yaml")
_IMAGE_USER_ID = 1000
_JOB_GRACE_PERIOD_S = 60
_DIGEST_LENGTH = 16
_AZURE_SCHEMES = frozenset(("az", "abfs", "abfss"))

# What Kubernetes' device plugins call each kind of accelerator, and the taint that its nodes usually have.
_DEVICE_RESOURCES = {"cuda": "nvidia.com/gpu", "neuron": "aws.amazon.com/neuroncore"}
_DEVICE_TAINTS = {"cuda": "nvidia.com/gpu", "neuron": "aws.amazon.com/neuron"}
_HEAD_RESOURCES = {"cpu": "4", "memory": "16Gi"}
_SUBMITTER_RESOURCES = {"cpu": "1", "memory": "1Gi"}
_SCRATCH_RESOURCE = "ephemeral-storage"
_POD_BASE_CPUS = 2
_CPUS_PER_ACCELERATOR = 2
_POD_BASE_MEMORY_GIB = 8
_MEMORY_PER_ACCELERATOR_GIB = 24
_CPU_POD_BASE_MEMORY_GIB = 4
_MEMORY_PER_CPU_WORKER_GIB = 12

_HEAD_PORTS = {"gcs-server": 6379, "dashboard": 8265}
_RAY_AGENT_PORT = 52365
_METRICS_PORT = 8080
_PROBE_PERIOD_S = 5

# The titles of the processes that a stopping pod waits for. A pod may hold only the later workers of a replica.
# Ray titles such a worker `ray::RayWorkerProc`, and vLLM `VLLM::Worker_PP1`.
_BUSY_PROCESS_TITLES = "^(ray::ServeReplica|[[:alnum:]_-]+::[[:alnum:]]*Worker)"


class ServiceOptions(NamedTuple):
    """What the pods of a RayService need, and those of a RayJob do not."""

    serve_switches: Mapping[str, str]  # The environment variables that configure Serve.
    serve_start_options: JsonObject  # The parts of the config that Serve reads only when it first starts.
    grace_period_s: int  # How long a stopping pod may take to finish its requests.


def head_pod(settings: ManifestSettings, service: ServiceOptions | None) -> JsonObject:
    container = _ray_container(settings, service, _HEAD_RESOURCES, _HEAD_PORTS, with_api_keys=service is not None)
    pod = _ray_pod(settings, service, container)
    if service:
        _mount_keys_file(pod, settings)
    if settings.bucket_schemes:
        _add_scratch(pod, f"{BASE_SCRATCH_GIB}Gi")
    if service:
        _start_new_cluster_on_change(pod, "serve-options", service.serve_start_options)
    return pod


def worker_pod(settings: ManifestSettings, shape: PodShape, service: ServiceOptions | None) -> JsonObject:
    resources = _worker_resources(settings, shape)
    container = _ray_container(settings, service, resources, extra_ports={}, with_api_keys=shape == INGRESS_POD)
    if service:
        # As with KubeRay's own probe, a worker gets traffic only while its proxy is up. This asks about no model.
        container["readinessProbe"] = _probe("/-/healthz", HTTP_PORT, patience_s=10)
        container["lifecycle"] = {"preStop": {"exec": {"command": ["/bin/sh", "-c", _drain_script(service)]}}}

    tolerations = list(settings.tolerations)
    if shape.device in _DEVICE_TAINTS:
        tolerations.append({"key": _DEVICE_TAINTS[shape.device], "operator": "Exists"})
    pod = _ray_pod(settings, service, container)
    if shape == INGRESS_POD:
        _mount_keys_file(pod, settings)
    if shape.scratch_gib:
        _add_scratch(pod, settings.resources.get(_SCRATCH_RESOURCE, f"{shape.scratch_gib}Gi"))
    pod["spec"] |= without_empty({"nodeSelector": dict(settings.node_selector), "tolerations": tolerations})
    if service:
        _start_new_cluster_on_change(pod, "tolerations", tolerations)
    return pod


def submitter_pod(settings: ManifestSettings) -> JsonObject:
    """The pod that KubeRay uses to start a job and print its output. Its labels let it through the NetworkPolicy."""
    container = {
        "name": "submitter",
        "image": settings.image,
        "resources": _requests_and_limits(_SUBMITTER_RESOURCES),
        "securityContext": {"allowPrivilegeEscalation": False},
    }
    spec = {
        "serviceAccountName": settings.service_account,
        "restartPolicy": "Never",
        "securityContext": {"runAsNonRoot": True, "runAsUser": _IMAGE_USER_ID},
        "containers": [container],
    }
    return {"metadata": {"labels": _labels(settings)}, "spec": without_empty(spec)}


def from_keys_secret(settings: ManifestSettings, key: str) -> JsonObject:
    """Refer to a value in the Secret that `--keys-secret` names. A pod starts even if the value is not there."""
    return {"valueFrom": {"secretKeyRef": {"name": settings.keys_secret, "key": key, "optional": True}}}


def without_empty(fields: JsonObject) -> JsonObject:
    """Leave out the fields that have no value, so that the manifest does not spell them out."""
    return {key: value for key, value in fields.items() if value not in (None, [], {})}


def _ray_pod(settings: ManifestSettings, service: ServiceOptions | None, container: JsonObject) -> JsonObject:
    shared_memory = {"name": "shared-memory", "emptyDir": {"medium": "Memory"}}  # As large as the pod's memory.
    claimed_volumes = [
        {"name": name, "persistentVolumeClaim": {"claimName": claim}} for claim, name in _volume_names(settings).items()
    ]
    spec = {
        "serviceAccountName": settings.service_account,
        "terminationGracePeriodSeconds": service.grace_period_s if service else _JOB_GRACE_PERIOD_S,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _IMAGE_USER_ID,
            "fsGroup": _IMAGE_USER_ID,
            "fsGroupChangePolicy": "OnRootMismatch",
        },
        "containers": [container],
        "volumes": [shared_memory, *claimed_volumes],
    }
    return {"metadata": {"labels": _labels(settings)}, "spec": without_empty(spec)}


def _mount_keys_file(pod: JsonObject, settings: ManifestSettings) -> None:
    """A whole folder is mounted, since Kubernetes passes an edit of a Secret on to no single file."""
    (container,) = pod["spec"]["containers"]
    secret = {
        "secretName": settings.keys_secret,
        "optional": True,
        "items": [{"key": _KEYS_FILE.name, "path": _KEYS_FILE.name}],
    }
    pod["spec"]["volumes"].append({"name": "keys", "secret": secret})
    container["volumeMounts"].append({"name": "keys", "mountPath": str(_KEYS_FILE.parent), "readOnly": True})
    container["env"].append({"name": KEYS_FILE, "value": str(_KEYS_FILE)})


def _add_scratch(pod: JsonObject, size: str) -> None:
    """Give a pod room of its own for what it fetches from a bucket.

    There is no limit, for passing which Kubernetes would evict the pod. nemoserve keeps within the request by itself.
    """
    (container,) = pod["spec"]["containers"]
    pod["spec"]["volumes"].append({"name": "scratch", "emptyDir": {}})
    container["volumeMounts"].append({"name": "scratch", "mountPath": str(SCRATCH_MOUNT)})
    container["resources"]["requests"][_SCRATCH_RESOURCE] = size
    container["resources"]["limits"].pop(_SCRATCH_RESOURCE, None)
    container["env"] += [
        {"name": NODE_CACHE_DIR, "value": str(SCRATCH_MOUNT / "nemoserve")},
        {"name": NODE_CACHE_BYTES, "valueFrom": {"resourceFieldRef": {"resource": f"requests.{_SCRATCH_RESOURCE}"}}},
    ]


def _ray_container(
    settings: ManifestSettings,
    service: ServiceOptions | None,
    resources: dict[str, str],
    extra_ports: dict[str, int],
    *,
    with_api_keys: bool,
) -> JsonObject:
    ports = extra_ports | {"metrics": _METRICS_PORT}
    if service:  # KubeRay's Serve Service exposes only the ports named `serve` and `serve-*`.
        ports |= {"serve": HTTP_PORT, "serve-grpc": GRPC_PORT}
    volume_names = _volume_names(settings)
    mounts = [
        {"name": volume_names[volume.claim], "mountPath": str(volume.path), "readOnly": volume.read_only}
        for volume in settings.volumes
    ]
    container = {
        "name": "ray",
        "image": settings.image,
        "env": _environment(settings, service, with_api_keys=with_api_keys),
        "envFrom": [{"secretRef": {"name": name}} for name in settings.secrets],
        "ports": [{"name": name, "containerPort": port} for name, port in ports.items()],
        "resources": _requests_and_limits(resources),
        "volumeMounts": [{"name": "shared-memory", "mountPath": "/dev/shm"}, *mounts],
        # These ask Ray alone, so that no conversion or engine start can fail them.
        "startupProbe": _raylet_probe(patience_s=600),
        "livenessProbe": _raylet_probe(patience_s=120),
        "readinessProbe": _raylet_probe(patience_s=50),
        "securityContext": {"allowPrivilegeEscalation": False},
    }
    return without_empty(container)


def _environment(
    settings: ManifestSettings, service: ServiceOptions | None, *, with_api_keys: bool
) -> list[JsonObject]:
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "VLLM_NO_USAGE_STATS": "1"}
    if settings.volume_of(str(CACHE_MOUNT)):
        variables["NEMOSERVE_CACHE_DIR"] = str(CACHE_MOUNT / "nemoserve")
        variables["HF_HOME"] = str(CACHE_MOUNT / "huggingface")
    if service:  # Serve reads `controller_options` only when it first starts, so the pods carry the same switches.
        variables |= service.serve_switches
    environment = [{"name": name, "value": str(value)} for name, value in sorted(variables.items())]
    if with_api_keys:
        # They are optional, because it is the ingress that knows whether it may start without keys, and says why not.
        environment += [{"name": name, **from_keys_secret(settings, name)} for name in (API_KEYS, ADMIN_KEYS)]
    return environment


def _volume_names(settings: ManifestSettings) -> dict[str, str]:
    """The name of each claim within a pod. A claim that is mounted at two paths is still one volume."""
    return {volume.claim: f"claim-{index}" for index, volume in enumerate(settings.volumes)}


def _worker_resources(settings: ManifestSettings, shape: PodShape) -> dict[str, str]:
    """What a worker pod asks Kubernetes for. The user's `--resource` flags win over the defaults."""
    if shape.device == "cpu":
        cpus = shape.devices + 1  # One core more, for Ray and the replica's own process.
        memory_gib = _CPU_POD_BASE_MEMORY_GIB + _MEMORY_PER_CPU_WORKER_GIB * shape.workers
        return {"cpu": str(cpus), "memory": f"{memory_gib}Gi", **settings.resources}

    accelerator = _DEVICE_RESOURCES[shape.device]
    cpus = _POD_BASE_CPUS + _CPUS_PER_ACCELERATOR * shape.devices
    memory_gib = _POD_BASE_MEMORY_GIB + _MEMORY_PER_ACCELERATOR_GIB * shape.devices
    resources = {"cpu": str(cpus), "memory": f"{memory_gib}Gi", accelerator: str(shape.devices), **settings.resources}
    requested = resources[accelerator]
    if not requested.isdecimal() or int(requested) < shape.devices:
        raise ConfigError(
            f"--resource {accelerator}={requested}: a pod of the group {shape.group_name} needs {shape.devices}. "
            "For smaller pods, set the model's `devices_per_node`."
        )
    return resources


def _requests_and_limits(resources: dict[str, str]) -> JsonObject:
    return {"requests": dict(resources), "limits": dict(resources)}


def _drain_script(service: ServiceOptions) -> str:
    """The shell script that a worker pod runs before it stops.

    Replicas leave a draining node once their successors run and their streams have finished.
    """
    drain_node = (
        "ray drain-node --reason DRAIN_NODE_REASON_PREEMPTION --reason-message 'the pod is stopping' "
        f"--deadline-remaining-seconds {service.grace_period_s}"
    )
    list_partners = "timeout 60 python3 -m nemoserve_ray.kubernetes.draining"
    drain_partners = f'for node in $({list_partners}); do {drain_node} --node-id "$node"; done'
    wait_until_idle = f"while grep -qsE '{_BUSY_PROCESS_TITLES}' /proc/[0-9]*/cmdline; do sleep 2; done"
    return f"{drain_partners}; {drain_node}; {wait_until_idle}"


def _start_new_cluster_on_change(pod: JsonObject, name: str, value: object) -> None:
    """Annotate a pod with a digest of a value whose change KubeRay would overlook.

    KubeRay does see a changed annotation, and starts a new cluster for it.
    """
    digest = hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
    pod["metadata"]["annotations"] = {f"nemoserve/{name}": f"sha256:{digest[:_DIGEST_LENGTH]}"}


def _labels(settings: ManifestSettings) -> dict[str, str]:
    labels = {"app.kubernetes.io/part-of": "nemoserve", "app.kubernetes.io/instance": settings.name}
    if settings.service_account and not _AZURE_SCHEMES.isdisjoint(settings.bucket_schemes):
        labels["azure.workload.identity/use"] = "true"  # The other clouds go by the service account alone.
    return labels


def _raylet_probe(*, patience_s: int) -> JsonObject:
    return _probe("/api/local_raylet_healthz", _RAY_AGENT_PORT, patience_s=patience_s)


def _probe(path: str, port: int, *, patience_s: int) -> JsonObject:
    """An HTTP probe that fails once the pod has not answered for `patience_s`."""
    return {
        "httpGet": {"path": path, "port": port},
        "periodSeconds": _PROBE_PERIOD_S,
        "timeoutSeconds": _PROBE_PERIOD_S,
        "failureThreshold": patience_s // _PROBE_PERIOD_S,
    }
