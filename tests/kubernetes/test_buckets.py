"""With the cache in a bucket, a manifest has no shared volume, and each pod has scratch space."""

import json
import shlex

import pytest

from nemoserve.cli.flags import build_parser
from tests.kubernetes.manifests import config_of, container, groups_of, manifest, pods_of, write_config

IN_A_BUCKET = {"checkpoint": "s3://b/m.nemo", "cache_dir": "s3://b/cache", "adapter_dir": "s3://b/adapters"}


def claims_of(resource):
    volumes = [volume for pod in pods_of(resource) for volume in pod["spec"]["volumes"]]
    return {volume["persistentVolumeClaim"]["claimName"] for volume in volumes if "persistentVolumeClaim" in volume}


def scratch_of(pod):
    return container(pod)["resources"]["requests"]["ephemeral-storage"]


def test_no_volume_is_shared_and_the_addresses_stay(tmp_path):
    service = manifest(write_config(tmp_path, a=IN_A_BUCKET))
    assert claims_of(service) == set()
    assert IN_A_BUCKET.items() <= config_of(service)["applications"][1]["args"].items()


def test_only_the_volumes_that_are_used_stay(tmp_path):
    service = manifest(write_config(tmp_path, a=IN_A_BUCKET | {"checkpoint": "/checkpoints/a.nemo"}))
    assert claims_of(service) == {"nemoserve-checkpoints"}
    assert "nemoserve-cache" in claims_of(manifest(write_config(tmp_path, a=IN_A_BUCKET, b={})))


@pytest.mark.parametrize(
    ("settings", "weights_gib"),
    [({}, 15), ({"tensor_parallel_size": 2}, 132), ({"tensor_parallel_size": 8, "pipeline_parallel_size": 2}, 756)],
    ids=["8B", "70B", "405B"],
)
def test_a_pod_has_room_for_a_model_that_fills_its_replica(settings, weights_gib, tmp_path):
    _, worker = pods_of(manifest(write_config(tmp_path, a=IN_A_BUCKET | settings)))
    assert int(scratch_of(worker).removesuffix("Gi")) > weights_gib


def test_each_pod_keeps_its_copies_on_its_scratch_volume_and_within_its_request(tmp_path):
    head, worker = pods_of(manifest(write_config(tmp_path, a=IN_A_BUCKET), "--resource", "ephemeral-storage=40Gi"))
    assert scratch_of(worker) == "40Gi"
    for pod in (head, worker):
        variables = {variable["name"]: variable for variable in container(pod)["env"]}
        assert variables["NEMOSERVE_NODE_CACHE_DIR"]["value"].startswith("/scratch/")
        assert "requests.ephemeral-storage" in json.dumps(variables["NEMOSERVE_NODE_CACHE_BYTES"])
        assert {"name": "scratch", "mountPath": "/scratch"} in container(pod)["volumeMounts"]
        assert "ephemeral-storage" not in container(pod)["resources"]["limits"]


def test_models_that_need_different_disks_get_different_pods(tmp_path):
    assert len(groups_of(manifest(write_config(tmp_path, a=IN_A_BUCKET, b=IN_A_BUCKET | {"quantization": "fp8"})))) == 2


def test_pods_with_no_identity_get_a_warning(tmp_path, capsys):
    manifest(write_config(tmp_path, a=IN_A_BUCKET))
    assert "Add --service-account or --secret" in capsys.readouterr().err
    manifest(write_config(tmp_path, a=IN_A_BUCKET), "--service-account", "reader")
    assert "--service-account or" not in capsys.readouterr().err


def test_azures_workload_identity_gets_the_label_that_it_needs(tmp_path):
    service = manifest(write_config(tmp_path, a={"cache_dir": "az://c/cache"}), "--service-account", "reader")
    assert {pod["metadata"]["labels"]["azure.workload.identity/use"] for pod in pods_of(service)} == {"true"}


def test_a_job_over_a_table_gets_its_flags_as_they_were_given(tmp_path):
    flags = ["--model", "a", "--column=-it's $HOME", "--set", 'stop=["; \\n"]', "--set", "user='007'"]
    job = manifest(write_config(tmp_path, a=IN_A_BUCKET), "--batch", "s3://b/in", "s3://b/out", *flags)
    assert claims_of(job) == set()
    parsed = build_parser().parse_args(shlex.split(job["spec"]["entrypoint"].partition("| nemoserve ")[2]))
    assert (parsed.input, parsed.output, parsed.model, parsed.column) == ("s3://b/in", "s3://b/out", "a", "-it's $HOME")
    assert dict(parsed.request_fields) == {"stop": ["; \n"], "user": "007"}
