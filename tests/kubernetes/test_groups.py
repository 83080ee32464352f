"""How many worker pods a manifest has, and how many devices each of them gets."""

import pytest

from tests.kubernetes.manifests import BATCH_FLAGS, container, groups_of, manifest, write_config


@pytest.mark.parametrize(
    ("args", "limit", "devices", "service_pods", "batch_pods"),
    [
        ({"autoscaling": {"min_replicas": 0, "max_replicas": 3}}, "nvidia.com/gpu", "1", 0, 3),
        ({"tensor_parallel_size": 4, "pipeline_parallel_size": 2}, "nvidia.com/gpu", "4", 2, 2),
        ({"tensor_parallel_size": 16}, "nvidia.com/gpu", "8", 2, 2),
        ({"tensor_parallel_size": 8, "devices_per_node": 4}, "nvidia.com/gpu", "4", 2, 2),
        ({"gpu_fraction": 0.4, "autoscaling": {"min_replicas": 2, "max_replicas": 5}}, "nvidia.com/gpu", "1", 1, 3),
        ({"device": "neuron", "tensor_parallel_size": 32}, "aws.amazon.com/neuroncore", "32", 1, 1),
        ({"device": "cpu", "tensor_parallel_size": 2, "cpus_per_worker": 4}, "cpu", "9", 1, 1),
    ],
)
def test_worker_groups_are_sized_from_the_model(tmp_path, args, limit, devices, service_pods, batch_pods):
    config = write_config(tmp_path, a=args)
    (service,) = groups_of(manifest(config)).values()
    (batch,) = groups_of(manifest(config, *BATCH_FLAGS)).values()
    assert container(service["template"])["resources"]["limits"][limit] == devices
    assert service["replicas"] == service_pods
    assert batch["replicas"] == batch_pods


def test_a_group_can_grow_to_a_pod_for_each_replica_and_its_successor(tmp_path):
    """Ray may place shares so that no pod has room for the next one."""
    args = {"gpu_fraction": 0.1, "autoscaling": {"max_replicas": 400}}
    (group,) = groups_of(manifest(write_config(tmp_path, a=args, b=args))).values()
    assert group["maxReplicas"] >= 1600


def test_the_models_of_a_batch_take_turns_on_the_same_pods(tmp_path):
    (group,) = groups_of(manifest(write_config(tmp_path, a={}, b={"gpu_fraction": 0.5}), *BATCH_FLAGS)).values()
    assert group["maxReplicas"] == 1


@pytest.mark.parametrize(("tp", "pp", "pods", "gpus_each"), [(1, 1, 1, "1"), (2, 2, 2, "2"), (8, 4, 4, "8")])
def test_the_selftest_gets_the_gpus_of_one_replica(tp, pp, pods, gpus_each):
    job = manifest("--selftest", tp, pp)
    command = f"nemoserve selftest --tensor-parallel-size {tp} --pipeline-parallel-size {pp} --address auto"
    assert job["spec"]["entrypoint"] == command
    (group,) = groups_of(job).values()
    assert group["minReplicas"] == pods
    assert container(group["template"])["resources"]["limits"]["nvidia.com/gpu"] == gpus_each
