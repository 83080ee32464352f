"""The placement group of a replica, and the options that vLLM gets for that layout."""

from pathlib import Path

import pytest
import yaml

from nemoserve.config import ModelArgs
from nemoserve.engine.options import engine_spec
from nemoserve.engine.sizing.model_shape import ModelShape
from nemoserve.engine.vllm_internals.command_line import parse_options
from nemoserve_ray.model.placement import plan_placement, total_resources
from tests.support.references import ROOT

LLAMA_8B = ModelShape(32, 32, 8, 128, 14336, 131072, None, "bfloat16", 16 * 10**9)


def args(tp=1, pp=1, **more):
    return ModelArgs(checkpoint="x", tensor_parallel_size=tp, pipeline_parallel_size=pp, **more)


@pytest.mark.parametrize(
    ("model", "gpus_per_node", "bundles", "strategy"),
    [
        (args(), 8, [1], "STRICT_PACK"),
        (args(gpu_fraction=0.25), 8, [0.25], "STRICT_PACK"),
        (args(4), 8, [1] * 4, "STRICT_PACK"),
        (args(1, 3), 8, [1] * 3, "PACK"),
        (args(4, 2), 4, [4, 4], "PACK"),
        (args(8), 4, [1] * 8, "PACK"),
        (args(8, 2), 4, [1] * 16, "PACK"),
        (args(8, 2), 0, [8, 8], "PACK"),  # A GPU group that is scaled to zero.
        (args(8, devices_per_node=4), 0, [1] * 8, "PACK"),
    ],
)
def test_a_stage_shares_a_node_wherever_it_fits_on_one(model, gpus_per_node, bundles, strategy):
    placement = plan_placement(model, "cuda", [{"CPU": 8}, {"CPU": 8, "GPU": gpus_per_node}])
    assert placement.bundles == [{"GPU": count} for count in bundles]
    assert placement.strategy == strategy


@pytest.mark.parametrize("device", ["cuda", "cpu", "neuron"])
@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (2, 1), (2, 2), (16, 1)])
def test_a_node_resource_keeps_every_bundle_off_other_nodes(device, tp, pp):
    placement = plan_placement(args(tp, pp, node_resource="fast"), device)
    node = {"GPU": 16, "CPU": 16, "neuron_cores": 16}
    assert all("fast" in bundle for bundle in placement.bundles)
    assert placement.fits([node | {"fast": 1}])
    assert not placement.fits([node])


def test_a_node_without_the_node_resource_does_not_decide_the_layout():
    nodes = [{"GPU": 8}, {"GPU": 4, "fast": 1}, {"GPU": 4, "fast": 1}]
    assert plan_placement(args(8, node_resource="fast"), "cuda", nodes).fits(nodes)


def test_room_is_counted_node_by_node():
    stages = plan_placement(args(2, 2), "cuda")
    assert stages.fits([{"GPU": 3}, {"GPU": 2}])
    assert not stages.fits([{"GPU": 3}, {"GPU": 1}, {"GPU": 1}])


def test_a_node_with_another_accelerator_has_no_room():
    assert not plan_placement(args(accelerator_type="H100"), "cuda").fits([{"GPU": 8, "accelerator_type:T4": 1}])


@pytest.mark.parametrize(("device", "limit"), [("cuda", {"GPU": 1}), ("cpu", {"CPU": 2})])
def test_the_default_config_fits_one_gpu_or_two_cores(device, limit):
    _ingress, *applications = yaml.safe_load((ROOT / "serve_config.yaml").read_text())["applications"]
    models = [ModelArgs(**application["args"]) for application in applications]
    needed = total_resources(
        plan_placement(model, device).needed
        for model in models
        for _ in range(model.autoscaling.effective_max_replicas)
    )
    for name, amount in needed.items():
        assert amount <= limit[name], name


def parsed(model, device):
    """As vLLM's own parser reads the options."""
    stage_bundles = plan_placement(model, device).stage_bundles
    return parse_options(engine_spec(model, device, Path("/models/x"), LLAMA_8B, stage_bundles=stage_bundles).options)


def test_cuda_options_reach_vllm():
    engine = {"enable-prefix-caching": False, "max_num_seqs": 64, "hf_overrides": {"a": 1}, "trust_remote_code": False}
    options = parsed(args(2, quantization="fp8", engine=engine), "cuda")
    assert options.quantization == "fp8"
    assert options.distributed_executor_backend == "ray"
    assert options.tensor_parallel_size == 2
    assert options.enable_prefix_caching is False
    assert options.max_num_seqs == 64
    assert options.hf_overrides == {"a": 1}
    assert options.enforce_eager is False
    assert options.trust_remote_code is False


def test_neuron_options_reach_vllm():
    settings = {"neuron_config": {"num_seqs_buckets": [1, 2]}}
    model = args(8, engine={"additional_config": settings})
    assert plan_placement(model, "neuron").bundles == [{"neuron_cores": 8}]
    options = parsed(model, "neuron")
    assert options.additional_config == settings
    assert options.distributed_executor_backend == "mp"


def test_the_cpu_kv_cache_holds_at_least_one_full_sequence():
    assert 131072 * 128 * 1024 < parsed(args(), "cpu").kv_cache_memory_bytes < 18 * 10**9  # 128 KiB a token
    assert parsed(args(max_model_len=2048), "cpu").kv_cache_memory_bytes == 2 * 2**30
