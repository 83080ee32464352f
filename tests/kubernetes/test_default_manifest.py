"""`nemoserve manifest` with no arguments, on the repository's own serve_config.yaml."""

import json

import pytest

from nemoserve_ray.serve_config import models_of
from tests.kubernetes.manifests import config_of, container, groups_of, manifest, pods_of
from tests.support.references import ROOT

LOCAL_API_KEY = "a-secret"


@pytest.fixture
def service(monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("NEMOSERVE_API_KEYS", LOCAL_API_KEY)
    return manifest()


def test_it_listens_where_kubernetes_can_reach_it(service):
    assert config_of(service)["http_options"] == {"host": "0.0.0.0", "port": 8000}
    for pod in pods_of(service):
        assert {"name": "serve-grpc", "containerPort": 8001} in container(pod)["ports"]


def test_its_models_keep_their_checkpoints_and_run_on_cuda(service):
    models = models_of(config_of(service)).values()
    assert {args.checkpoint for args in models} == {"examples/atlas.nemo", "HuggingFaceTB/SmolLM2-135M-Instruct"}
    assert {args.device for args in models} == {"cuda"}


def test_it_fits_one_gpu(service):
    (group,) = groups_of(service).values()
    assert group["replicas"] == 1
    head, worker = pods_of(service)
    assert "nvidia.com/gpu" not in container(head)["resources"]["limits"]
    assert container(worker)["resources"]["limits"]["nvidia.com/gpu"] == "1"


def test_a_stopping_pod_has_time_to_drain(service):
    for pod in pods_of(service):
        assert pod["spec"]["terminationGracePeriodSeconds"] > 600
    assert "DRAINING_PERIOD" not in json.dumps(service)


def test_the_keys_come_from_a_secret_and_not_from_this_machine(service):
    head, _ = pods_of(service)
    keys_variable = next(variable for variable in container(head)["env"] if "API_KEYS" in variable["name"])
    assert keys_variable["valueFrom"]["secretKeyRef"]
    assert LOCAL_API_KEY not in json.dumps(service)


def test_no_probe_waits_for_the_models(service):
    assert '"/ready"' not in json.dumps(service)
