"""The files in cluster/ are current, and fit the pods that `nemoserve manifest` makes."""

import json
import subprocess
import sys

import pytest
import yaml

from tests.kubernetes.cluster_folder import CLUSTER, EXAMPLES, SELFTEST, kustomize, of_kind
from tests.kubernetes.manifests import container, manifest, pods_of, write_config
from tests.support.programs import program

for_each_example = pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)


def pods_among(resources):
    (ray_resource,) = of_kind(resources, "RayService", "RayJob")
    return pods_of(ray_resource)


def test_the_generated_files_are_current(tmp_path):
    subprocess.run([sys.executable, CLUSTER / "generate.py", tmp_path], check=True)
    written = {path.relative_to(tmp_path): path.read_text() for path in tmp_path.rglob("*.*")}
    committed = [*CLUSTER.glob("examples/*/*"), CLUSTER / "monitoring/dashboard.json"]
    assert written == {path.relative_to(CLUSTER): path.read_text() for path in committed}


@for_each_example
def test_each_pod_of_an_example_mounts_the_claims_that_it_creates(example):
    resources = kustomize(example)
    claims = {claim["metadata"]["name"] for claim in of_kind(resources, "PersistentVolumeClaim")}
    for pod in pods_among(resources):
        volumes = [volume for volume in pod["spec"]["volumes"] if not volume.keys() & {"emptyDir", "secret"}]
        assert {volume["persistentVolumeClaim"]["claimName"] for volume in volumes} == claims


@for_each_example
def test_the_network_policy_of_an_example_covers_each_pod(example):
    resources = kustomize(example)
    (policy,) = of_kind(resources, "NetworkPolicy")
    for pod in pods_among(resources):
        assert policy["spec"]["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()


def test_the_selftest_needs_no_claim():
    (job,) = kustomize(SELFTEST)
    assert "persistentVolumeClaim" not in json.dumps(job)
    assert "/cache" not in json.dumps(job)


@pytest.fixture
def early_service():
    """The spec of the Service in cluster/base, which does not wait for every model as KubeRay's own does."""
    (service,) = of_kind(kustomize(CLUSTER / "base"), "Service")
    return service["spec"]


def selects(service, pod):
    labels = pod["metadata"]["labels"] | {"ray.io/serve": "true"}  # KubeRay adds it while a pod can answer.
    return service["selector"].items() <= labels.items()


def test_the_early_service_reaches_the_pods_of_its_own_ray_service(early_service, tmp_path):
    service_ports = {port["name"]: port["port"] for port in early_service["ports"]}
    for pod in pods_of(manifest(write_config(tmp_path, a={}))):
        assert selects(early_service, pod)
        pod_ports = {port["name"]: port["containerPort"] for port in container(pod)["ports"]}
        assert service_ports.items() <= pod_ports.items()


def test_the_early_service_does_not_reach_the_pods_of_another(early_service, tmp_path):
    for pod in pods_of(manifest(write_config(tmp_path, a={}), "--name", "other")):
        assert not selects(early_service, pod)


def test_prometheus_accepts_the_alerts_and_the_dashboards_queries(tmp_path):
    panels = json.loads((CLUSTER / "monitoring/dashboard.json").read_text())["panels"]
    queries = [target["expr"].replace("$__rate_interval", "5m") for panel in panels for target in panel["targets"]]
    rules = [{"record": f"panel_{index}", "expr": query} for index, query in enumerate(queries)]
    (tmp_path / "panels.yaml").write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]}))
    files = [CLUSTER / "monitoring/alerts.yaml", "panels.yaml"]
    command = [program("promtool"), "check", "rules", "--lint-fatal", *files]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("SUCCESS") == len(files), result.stdout + result.stderr
