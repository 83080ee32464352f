"""A real API server accepts what `nemoserve manifest` prints, and the examples in cluster/."""

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from nemoserve_ray.serve_config import models_of
from tests.kubernetes.cluster_folder import EXAMPLES, SELFTEST, kustomize
from tests.kubernetes.manifests import EVERY_FLAG, config_of, manifest, pods_of
from tests.support.references import ROOT


def dry_run(kubectl, *resources):
    return kubectl("create", "--dry-run=server", "--validate=strict", "-f-", stdin=yaml.safe_dump_all(resources))


def as_pod(template):
    return template | {"apiVersion": "v1", "kind": "Pod", "metadata": template["metadata"] | {"name": "pod"}}


def assert_accepted_with_its_pods(kubectl, resource, *other_templates):
    # The CRD checks a pod's template against its schema alone. As a Pod it meets all of Kubernetes' rules.
    pods = [as_pod(template) for template in (*pods_of(resource), *other_templates)]
    result = dry_run(kubectl, resource, *pods)
    assert result.returncode == 0, result.stderr
    assert result.stderr == ""


def assert_its_config_is_valid(resource):
    config = config_of(resource)
    ServeDeploySchema.model_validate(config)
    assert models_of(config, served=resource["kind"] == "RayService")


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_kubernetes_accepts_each_example(kubectl, example):
    resources = kustomize(example)
    result = dry_run(kubectl, *resources)
    assert result.returncode == 0, result.stderr
    (ray_resource,) = (resource for resource in resources if resource["apiVersion"] == "ray.io/v1")
    assert_accepted_with_its_pods(kubectl, ray_resource)
    assert_its_config_is_valid(ray_resource)


def test_kubernetes_accepts_the_selftest(kubectl):
    (job,) = kustomize(SELFTEST)
    assert_accepted_with_its_pods(kubectl, job, job["spec"]["submitterPodTemplate"])


def test_kubernetes_accepts_the_default_config_with_every_flag(kubectl):
    resource = manifest(ROOT / "serve_config.yaml", *EVERY_FLAG)
    assert_accepted_with_its_pods(kubectl, resource)
    assert_its_config_is_valid(resource)


def test_kubernetes_would_notice_a_mistyped_field(kubectl):
    resource = manifest(ROOT / "serve_config.yaml", *EVERY_FLAG)
    resource["spec"]["rayClusterConfig"]["workerGroupSpecs"][0]["maxReplica"] = 1
    assert "maxReplica" in dry_run(kubectl, resource).stderr
