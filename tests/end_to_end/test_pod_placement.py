"""A real Ray cluster with one logical node for each pod of a manifest. Every model must find its pods."""

import itertools

import pytest
import ray
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

from nemoserve_ray.cluster_probe import live_nodes
from nemoserve_ray.model.placement import plan_placement
from nemoserve_ray.serve_config import models_of
from tests.kubernetes.manifests import cluster_of, config_of, groups_of, manifest, write_config
from tests.support.fake_engine import counted
from tests.support.ray_cluster import RayCluster, wait_for

MODELS = {
    "one_gpu": {},
    "small_share": {"gpu_fraction": 0.3},
    "large_share": {"gpu_fraction": 0.6},
    "tp8": {"tensor_parallel_size": 8},
    "tp2_pp2": {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
    "h100": {"accelerator_type": "H100"},
    "one_cpu": {"device": "cpu"},
    "two_cpus": {"device": "cpu", "tensor_parallel_size": 2},
    "split": {"prefill": {"tensor_parallel_size": 2}},
}
GROUPS = {
    "one_gpu": "cuda-1",
    "small_share": "cuda-1-shared",
    "large_share": "cuda-1-shared",
    "tp8": "cuda-8",
    "tp2_pp2": "cuda-2",
    "h100": "h100-1",
    "one_cpu": "cpu-1-for-1",
    "two_cpus": "cpu-2-for-2",
    "split": "cuda-1",
    "split's prefillers": "cuda-2",
}
PLACING_S = 60


def pod_resources(resource):
    """What a pod of each group offers, as Ray's autoscaler reads it from the start parameters and the limits."""
    cluster = {"metadata": {"name": "test", "namespace": "default"}, "spec": cluster_of(resource)}
    kinds = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]
    return {name: kind["resources"] for name, kind in kinds.items()}


def pools_of(config):
    models = models_of(config)
    return models | {f"{name}'s prefillers": args.for_prefillers() for name, args in models.items() if args.prefill}


class Pods(RayCluster):
    """A cluster with one node for each pod that a RayService starts with."""

    def start(self, resource):
        self.written = config_of(resource)
        self.args = pools_of(self.written)
        self.group_of_node = {}
        offered = pod_resources(resource)
        counts = {"headgroup": 1} | {name: group["replicas"] for name, group in groups_of(resource).items()}
        for name, count in counts.items():
            custom = {key: amount for key, amount in offered[name].items() if key not in ("CPU", "GPU", "memory")}
            for _ in range(count):
                node = self.add_node(
                    num_cpus=offered[name]["CPU"], num_gpus=offered[name].get("GPU", 0), resources=custom
                )
                self.group_of_node[node.node_id] = name

    def groups_holding(self, placement_group):
        nodes = ray.util.placement_group_table(placement_group)["bundles_to_node_id"].values()
        return {self.group_of_node[node] for node in nodes}

    def place_in_turn(self, models):
        """The worker groups that each model's replica lands on. None for one that finds no room."""
        nodes = live_nodes()
        made = []
        landed = {}
        try:
            for name, args in models.items():
                placement = plan_placement(args, args.device, nodes)
                group = ray.util.placement_group(placement.bundles, placement.strategy)
                made.append(group)
                landed[name] = self.groups_holding(group) if group.wait(PLACING_S) else None
        finally:
            for placement_group in made:
                ray.util.remove_placement_group(placement_group)
        return landed


@pytest.fixture(scope="module")
def pods(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pods")
    cluster = Pods(folder)
    try:
        cluster.start(manifest(write_config(folder, ingress={"args": {"on_head": False}}, **MODELS)))
        yield cluster
    finally:
        cluster.shut_down()


@pytest.mark.parametrize(
    "rivals",
    [["one_gpu", "small_share", "tp8", "tp2_pp2"], ["one_gpu", "large_share", "h100"], ["one_cpu", "two_cpus"]],
    ids="-".join,
)
def test_every_model_is_placed_on_its_own_pods_in_any_order(pods, rivals):
    """The models have too many orders, so a few rivals start first, in each of their orders, and the rest follow."""
    others = [name for name in GROUPS if name not in rivals]
    for order in itertools.permutations(rivals):
        landed = pods.place_in_turn({name: pods.args[name] for name in (*order, *others)})
        assert landed == {name: {group} for name, group in GROUPS.items()}, order


def test_without_its_node_resource_a_small_model_takes_the_pod_of_a_large_one(pods):
    wait_for(lambda: ray.available_resources().get("GPU") == ray.cluster_resources()["GPU"])
    untied = pods.args["one_gpu"].model_copy(update={"node_resource": None})
    assert pods.place_in_turn({"one_gpu": untied}) == {"one_gpu": {"cuda-8"}}


@pytest.mark.slow
def test_serve_puts_the_ingress_and_the_replicas_on_their_own_pods(pods):
    ingress, *entries = pods.written["applications"]
    models = {entry["name"]: entry["args"] for entry in entries if entry["name"] in ("one_gpu", "tp2_pp2", "one_cpu")}
    models = {name: {key: value for key, value in args.items() if key != "checkpoint"} for name, args in models.items()}
    pods.deploy(builder="tests.support.fake_engine:build_model", ingress=ingress, **models)
    try:
        for name in models:
            pods.wait_for_replicas(name, 1)
            assert pods.complete(name).json()["choices"][0]["text"] == counted(4)
        nodes = [node for group in pods.placement_groups() for node in group["bundles_to_node_id"].values()]
        landed = sorted(pods.group_of_node[node] for node in nodes)
        assert landed == ["cpu-1-for-1", "cuda-1", "cuda-2", "cuda-2", "ingress"]
    finally:
        pods.deploy(ingress=ingress)
        wait_for(lambda: len(pods.placement_groups()) == 1)  # The ingress stays, on a pod that no model wants.


@pytest.mark.parametrize("flags", [[], ["--batch", "/cache/in.jsonl", "/cache/out.jsonl"]], ids=["service", "batch"])
def test_the_autoscaler_has_one_kind_of_pod_to_add_for_each_model(tmp_path, flags):
    models = MODELS | {"neuron": {"device": "neuron", "tensor_parallel_size": 2}, "own": {"node_resource": "fast"}}
    resource = manifest(write_config(tmp_path, **models), *flags)
    offered = pod_resources(resource)
    pools = models_of(config_of(resource)) if flags else pools_of(config_of(resource))  # A batch has no prefillers.
    for name, args in pools.items():
        placement = plan_placement(args, args.device)
        suitable = [group for group, pod in offered.items() if placement.fits([pod] * args.pipeline_parallel_size)]
        assert len(suitable) == 1, name
