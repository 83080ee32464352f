"""What the pods of a manifest get from the flags of `nemoserve manifest`."""

import json

import pytest

from nemoserve_ray.kubernetes.pods import ServiceOptions, head_pod
from nemoserve_ray.kubernetes.settings import ManifestSettings
from tests.kubernetes.manifests import EVERY_FLAG, container, groups_of, manifest, pods_of, write_config


@pytest.fixture
def pods_with_every_flag(tmp_path):
    head, worker = pods_of(manifest(write_config(tmp_path, a={}), *EVERY_FLAG))
    return {"head": head, "worker": worker}


@pytest.mark.parametrize("role", ["head", "worker"])
def test_each_pod_gets_the_image_service_account_secrets_and_volumes(pods_with_every_flag, role):
    pod = pods_with_every_flag[role]
    assert container(pod)["image"] == "registry.example/llm:1"
    assert pod["spec"]["serviceAccountName"] == "reader"
    assert container(pod)["envFrom"] == [{"secretRef": {"name": "hub"}}]
    read_only = {mount["mountPath"]: mount.get("readOnly") for mount in container(pod)["volumeMounts"]}
    assert read_only.pop("/etc/nemoserve", None) is (True if role == "head" else None)  # The ingress's keys.
    assert read_only == {"/dev/shm": None, "/checkpoints": True, "/adapters": False, "/cache": False, "/data": False}


def test_only_workers_get_the_node_selector(pods_with_every_flag):
    assert pods_with_every_flag["worker"]["spec"]["nodeSelector"] == {"pool": "llm"}
    assert "nodeSelector" not in pods_with_every_flag["head"]["spec"]


def test_workers_get_the_tolerations(pods_with_every_flag):
    toleration = {"key": "pool", "value": "llm", "effect": "NoSchedule", "operator": "Equal"}
    assert toleration in pods_with_every_flag["worker"]["spec"]["tolerations"]


def test_workers_get_the_resources(pods_with_every_flag):
    limits = container(pods_with_every_flag["worker"])["resources"]["limits"]
    assert limits["memory"] == "200Gi"
    assert limits["vpc.amazonaws.com/efa"] == "4"


def test_of_the_workers_only_the_ingress_has_the_keys(tmp_path):
    groups = groups_of(manifest(write_config(tmp_path, ingress={"args": {"on_head": False}}, a={})))
    assert [name for name, group in groups.items() if "NEMOSERVE_API_KEYS" in json.dumps(group)] == ["ingress"]


def test_the_head_reads_the_keys_file_from_a_folder_that_follows_the_secret():
    head = head_pod(ManifestSettings(keys_secret="team-keys"), ServiceOptions({}, {}, 60))["spec"]
    (container,) = head["containers"]
    path = next(variable["value"] for variable in container["env"] if variable["name"] == "NEMOSERVE_KEYS_FILE")
    (volume,) = (volume for volume in head["volumes"] if volume.get("secret", {}).get("secretName") == "team-keys")
    (mount,) = (mount for mount in container["volumeMounts"] if mount["name"] == volume["name"])
    assert path == f"{mount['mountPath']}/{volume['secret']['items'][0]['path']}"
    assert "subPath" not in mount
