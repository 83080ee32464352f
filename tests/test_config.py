"""A model's `args`: what is refused, and the advice that comes with the refusal."""

import pytest

from nemoserve.config import CHECKED_ENGINE_OPTIONS, Autoscaling, ModelArgs, parse
from nemoserve.config_hints import COMMON_ENGINE_OPTIONS
from nemoserve.errors import ConfigError


def mistakes_in(args):
    with pytest.raises(ConfigError) as raised:
        parse(ModelArgs, {"checkpoint": "model.nemo"} | args)
    return str(raised.value)


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (
            {"autoscaling": {"Min_Replicas": 0}},
            "args.autoscaling.Min_Replicas: unknown key. Did you mean 'min_replicas'?",
        ),
        ({"device": "cude"}, "Did you mean 'cuda'?"),
        ({"device": "gpu"}, "Did you mean 'cuda'?"),
        ({"dtype": "fp16"}, "Did you mean 'float16'?"),
        ({"dtype": "BF16"}, "Did you mean 'bfloat16'?"),
        ({"checkpoint": None, "model": "examples/atlas.nemo"}, "args.model: unknown key. Did you mean 'checkpoint'?"),
        ({"loras": {}}, "Did you mean 'adapters'?"),
    ],
)
def test_a_misspelling_or_a_synonym_is_offered_our_name(args, expected):
    assert expected in mistakes_in(args)


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({"max_num_seqs": 8}, "args.max_num_seqs: unknown key. It is an option of `vllm serve`, so move it under"),
        ({"enable-prefix-caching": True}, "so move it under `engine`"),
        ({"disable_sliding_window": True}, "If it is an option of `vllm serve`, move it under `engine`."),
        ({"max_replicas": 2}, "args.max_replicas: unknown key. Move it under `autoscaling`."),
        ({"allow_anonymous": True}, "Move it to the `args` of the ingress."),
        ({"served_model_name": "x"}, "clients send the application's `name`"),
        ({"engine": {"gpu_fraction": 0.5}}, "write `gpu_fraction` beside `checkpoint`"),
        ({"engine": {"tensor-parallel-size": 2}}, "write `tensor_parallel_size` beside `checkpoint`"),
    ],
)
def test_a_key_in_the_wrong_place_is_told_where_it_belongs(args, expected):
    assert expected in mistakes_in(args)


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (
            {"autoscaling": {"min_replicas": 3, "max_replicas": 2}},
            "args.autoscaling: min_replicas (3) must not be above",
        ),
        ({"checkpoint": None}, "args.checkpoint: this key is required"),
        ({"adapters": {"a/b": "x"}}, "args.adapters: 'a/b' is not a name"),
        ({"node_resource": "GPU"}, "args.node_resource: it must be a custom resource"),
        ({"node_resource": "Memory"}, "args.node_resource: it must be a custom resource"),
        ({"node_resource": "a, b"}, "args.node_resource: it must be the name of one resource"),
        ({"tensor_parallel_size": True}, "args.tensor_parallel_size: it must be a number"),
        ({"gpu_fraction": 0.5, "tensor_parallel_size": 2}, "whole GPUs"),
    ],
)
def test_a_wrong_value_is_refused_with_the_reason(args, expected):
    assert expected in mistakes_in(args)


def test_autoscaling_takes_all_of_rays_keys():
    from ray.serve.config import AutoscalingConfig

    assert Autoscaling.model_fields.keys() == AutoscalingConfig.model_fields.keys()


@pytest.fixture(scope="module")
def vllm_options():
    """The name of every option of `vllm serve`."""
    from nemoserve.engine.vllm_internals.command_line import make_parser

    return set(vars(make_parser().parse_args([])))


def test_the_options_that_nemoserve_names_are_vllms(vllm_options):
    assert {*COMMON_ENGINE_OPTIONS, *CHECKED_ENGINE_OPTIONS} - vllm_options == set()


def test_only_the_documented_keys_are_both_vllms_and_nemoserves(vllm_options):
    """Any other would be refused under `engine`, though vLLM takes it."""
    shared = {"tensor_parallel_size", "pipeline_parallel_size", "dtype", "max_model_len", "quantization", "tokenizer"}
    assert vllm_options & ModelArgs.model_fields.keys() == shared


def test_no_option_of_vllms_outside_engine_is_left_without_advice(vllm_options):
    for option in vllm_options - ModelArgs.model_fields.keys():
        with pytest.raises(ConfigError, match=r"under `engine`|cannot be set|'checkpoint'|'adapters'"):
            parse(ModelArgs, {"checkpoint": "x", option: 1})
