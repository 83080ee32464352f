"""The pods of a model with `prefill`."""

import yaml

from nemoserve_ray.serve_config import models_of
from tests.kubernetes.manifests import BATCH_FLAGS, config_of, groups_of, manifest, write_config

SPLIT = {
    "accelerator_type": "L4",
    "prefill": {"tensor_parallel_size": 2, "accelerator_type": "H100", "autoscaling": {"min_replicas": 3}},
}


def test_each_pool_has_pods_of_its_own_shape_and_is_pinned_to_them(tmp_path):
    service = manifest(write_config(tmp_path, a=SPLIT))
    groups = groups_of(service)
    assert {name: group["replicas"] for name, group in groups.items()} == {"l4-1": 1, "h100-2": 3}
    model = models_of(config_of(service))["a"]
    assert (model.node_resource, model.for_prefillers().node_resource) == ("nemoserve:l4-1", "nemoserve:h100-2")

    (tmp_path / "again.yaml").write_text(yaml.safe_dump(config_of(service)))
    assert groups_of(manifest(tmp_path / "again.yaml")) == groups


def test_a_batch_gets_no_pods_for_prefillers(tmp_path):
    assert list(groups_of(manifest(write_config(tmp_path, a=SPLIT), *BATCH_FLAGS))) == ["l4-1"]
