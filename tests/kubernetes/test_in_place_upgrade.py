"""The manual's commands for an upgrade in place, run against a real API server."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.kubernetes.editing import MANUAL, RUNNING, TP8
from tests.kubernetes.manifests import cluster_of, manifest, write_config
from tests.support.ray_cluster import wait_for


def ray_cluster_definition():
    """A RayCluster's spec has the schema of a RayService's `rayClusterConfig`, so it is cut from that CRD."""
    (source,) = Path(os.environ["KUBERAY_CRDS"]).glob("*rayservices*")
    service = yaml.load(source.read_text(), yaml.CSafeLoader)
    (version,) = (version for version in service["spec"]["versions"] if version["name"] == "v1")
    spec = version["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]["rayClusterConfig"]
    schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}}
    return {
        "apiVersion": service["apiVersion"],
        "kind": service["kind"],
        "metadata": {"name": "rayclusters.ray.io"},
        "spec": {
            "group": "ray.io",
            "scope": "Namespaced",
            "names": {"kind": "RayCluster", "plural": "rayclusters", "singular": "raycluster"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


def succeed(kubectl, *arguments, resource=None):
    """Run kubectl, with `resource` as its input, and return what it prints."""
    result = kubectl(*arguments, stdin=json.dumps(resource) if resource else None)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def running_cluster(kubectl, tmp_path):
    """Creates a RayService with a service account, and its RayCluster. Gives the cluster's name for kubectl."""
    if kubectl("get", "crd", "rayclusters.ray.io").returncode != 0:
        succeed(kubectl, "create", "-f-", resource=ray_cluster_definition())
        wait_for(lambda: kubectl("get", "rayclusters").returncode == 0, timeout=120)
    service = manifest(write_config(tmp_path, **RUNNING), "--in-place", "--service-account", "old")
    succeed(kubectl, "apply", "-f-", resource=service)
    # No operator runs here, so the test does its part: it makes the cluster, and names it in the status.
    cluster = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": {"name": "nemoserve-x"}}
    succeed(kubectl, "create", "-f-", resource=cluster | {"spec": cluster_of(service)})
    status = {"status": {"activeServiceStatus": {"rayClusterName": "nemoserve-x"}}}
    succeed(kubectl, "patch", "rayservice/nemoserve", "--subresource=status", "--type=merge", "-p", json.dumps(status))
    yield "raycluster/nemoserve-x"
    succeed(kubectl, "delete", "rayservice/nemoserve", "raycluster/nemoserve-x")


def manuals_commands(containing):
    """The one block of shell commands in the manual that has this text."""
    blocks = re.findall(r"```sh\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    matching = [block for block in blocks if containing in block]
    assert len(matching) == 1, f"{MANUAL.name} should have one block of commands with {containing!r}."
    return matching[0]


def test_the_manuals_commands_bring_a_new_image_to_a_running_cluster(running_cluster, kubectl, kubectl_path, tmp_path):
    write_config(tmp_path, b=TP8).rename(tmp_path / "serve_config.yaml")
    update = manuals_commands("--deployed")
    update = update.replace("--image REGISTRY/nemoserve:0.1.0", "--image nemoserve:next --in-place")
    script = update + manuals_commands("patch raycluster")
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=os.environ | {"PATH": kubectl_path}, check=True)

    patched = json.loads(succeed(kubectl, "get", running_cluster, "-o", "json"))["spec"]
    pods = [group["template"]["spec"] for group in (patched["headGroupSpec"], *patched["workerGroupSpecs"])]
    assert [pod["containers"][0]["image"] for pod in pods] == ["nemoserve:next"] * 3
    assert [pod.get("serviceAccountName") for pod in pods] == [None] * 3
