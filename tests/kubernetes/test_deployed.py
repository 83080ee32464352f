"""`--deployed` keeps a running service's worker groups in their order."""

import pytest
import yaml

from tests.kubernetes import kuberay
from tests.kubernetes.editing import RUNNING, TP8, before_and_after, save_as_deployed
from tests.kubernetes.manifests import groups_of, manifest, write_config


@pytest.mark.parametrize(
    ("edit", "second_cluster"),
    [({"d": {"device": "cpu"}}, False), ({"d": {"tensor_parallel_size": 2}}, False), ({"a": None}, True)],
    ids=str,
)
def test_without_deployed_the_groups_follow_the_configs_order(tmp_path, edit, second_cluster):
    running, applied = before_and_after(tmp_path, edit, deployed=False)
    assert kuberay.apply(running, applied).second_cluster == second_cluster


def test_a_group_that_lost_its_models_keeps_its_place_and_no_pod(tmp_path):
    _, without_a = before_and_after(tmp_path, {"a": None})
    config = write_config(tmp_path, b=TP8, d={"device": "cpu"})
    groups = groups_of(manifest(config, "--deployed", save_as_deployed(tmp_path, without_a)))
    assert list(groups) == ["cuda-1", "cuda-8", "cpu-1-for-1"]
    assert [group["replicas"] for group in groups.values()] == [0, 1, 1]
    assert [group["minReplicas"] for group in groups.values()] == [0, 0, 0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_deployed_is_read_as_windows_saves_it(tmp_path, encoding):
    running = manifest(write_config(tmp_path, **RUNNING))
    (tmp_path / "deployed.yaml").write_text(yaml.safe_dump(running), encoding=encoding, newline="\r\n")
    later = manifest(write_config(tmp_path, b=TP8), "--deployed", tmp_path / "deployed.yaml")
    assert list(groups_of(later)) == ["cuda-1", "cuda-8"]


def test_deployed_may_be_a_manifest_that_records_no_groups(tmp_path):
    config = write_config(tmp_path, **RUNNING)
    without_annotations = manifest(config) | {"metadata": {"name": "nemoserve"}}
    assert manifest(config, "--deployed", save_as_deployed(tmp_path, without_annotations)) == manifest(config)
