"""The KV cache of published models, against their own figures and against what vLLM asks for."""

from math import ceil, prod
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig
from vllm.distributed.utils import get_pp_indices
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateShapeCalculator
from vllm.v1.core import kv_cache_utils
from vllm.v1.kv_cache_interface import FullAttentionSpec, MambaSpec, MLAAttentionSpec, SlidingWindowSpec

from nemoserve.config import ModelArgs
from nemoserve.engine.options import cpu_kv_cache_bytes
from nemoserve.engine.sizing.layer_memory import CacheKind
from nemoserve.engine.sizing.model_shape import ModelShape

BLOCK_TOKENS = 128  # vLLM's block on a CPU.
STEP_TOKENS = 2048  # vLLM's smallest default for `max_num_batched_tokens`.


def transformer(family, layers, hidden, heads, groups, **more):
    """A `config.json` with these sizes."""
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
    return {"model_type": family, **sizes, "num_key_value_heads": groups, **more}


DEEPSEEK_V3 = transformer(
    "deepseek_v3",
    layers=61,
    hidden=7168,
    heads=128,
    groups=128,
    kv_lora_rank=512,
    qk_rope_head_dim=64,
    qk_nope_head_dim=128,
)
LLAMA_8B = transformer("llama", layers=32, hidden=4096, heads=32, groups=8)
MISTRAL_7B = transformer("mistral", layers=32, hidden=4096, heads=32, groups=8, sliding_window=4096)
GEMMA2_9B = transformer("gemma2", layers=42, hidden=3584, heads=16, groups=8, head_dim=256, sliding_window=4096)
GEMMA3_1B = transformer(
    "gemma3_text", layers=26, hidden=1152, heads=4, groups=1, head_dim=256, sliding_window=512, sliding_window_pattern=6
)
QWEN2_7B = transformer(
    "qwen2",
    layers=28,
    hidden=3584,
    heads=28,
    groups=4,
    sliding_window=4096,
    use_sliding_window=False,
    max_window_layers=20,
)
LLAMA4_SCOUT = transformer(
    "llama4_text", layers=48, hidden=5120, heads=40, groups=8, head_dim=128, attention_chunk_size=8192
)
NEMOTRON_H_8B = transformer(
    "nemotron_h",
    layers=52,
    hidden=4096,
    heads=32,
    groups=8,
    hybrid_override_pattern="M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-",
    mamba_num_heads=128,
    mamba_head_dim=64,
    ssm_state_size=128,
    n_groups=8,
    conv_kernel=4,
)
JAMBA = transformer(
    "jamba",
    layers=32,
    hidden=4096,
    heads=32,
    groups=8,
    attn_layer_period=8,
    attn_layer_offset=4,
    mamba_expand=2,
    mamba_d_state=16,
    mamba_d_conv=4,
)
QWEN3_NEXT = transformer(
    "qwen3_next",
    layers=48,
    hidden=2048,
    heads=16,
    groups=2,
    head_dim=256,
    full_attention_interval=4,
    linear_conv_kernel_dim=4,
    linear_num_key_heads=16,
    linear_key_head_dim=128,
    linear_num_value_heads=32,
    linear_value_head_dim=128,
)
MAMBA2 = {
    "model_type": "mamba2",
    "num_hidden_layers": 64,
    "hidden_size": 4096,
    "expand": 2,
    "state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
}

# The shapes of one layer's state in these models, as vLLM works them out.
MAMBA2_STATE = MambaStateShapeCalculator.mamba2_state_shape(1, 8192, 8, 128, 64, 128, 4)
JAMBA_STATE = MambaStateShapeCalculator.mamba1_state_shape(1, 8192, 16, 4)
DELTA_STATE = MambaStateShapeCalculator.gated_delta_net_state_shape(1, 16, 32, 128, 128, 4)


def state_bytes(shapes):
    """With the convolution in 16 bits and the recurrent state in 32."""
    convolution, recurrent = shapes
    return 2 * prod(convolution) + 4 * prod(recurrent)


def shape_of(config):
    return ModelShape.from_config(config, weight_bytes=0)


def stage_layers(layer_count, stages):
    """The layers of each pipeline stage, as vLLM splits them."""
    return [set(range(*get_pp_indices(layer_count, stage, stages))) for stage in range(stages)]


def family_as_id(value):
    return value["model_type"] if isinstance(value, dict) else ""


def served(length, **args):
    return ModelArgs(checkpoint="x", max_model_len=length, **args)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (LLAMA_8B, 32768 * 128 * 1024),
        (DEEPSEEK_V3, 32768 * 70_272),  # DeepSeek's own figure is 70.272 kB a token.
        (QWEN2_7B, 32768 * 56 * 1024),
        (MISTRAL_7B, 32 * (4096 + STEP_TOKENS) * 4096),
        (GEMMA2_9B, 21 * (32768 + 4096 + STEP_TOKENS) * 8192),
        (NEMOTRON_H_8B, 4 * 32768 * 4096 + 24 * state_bytes(MAMBA2_STATE)),
        (JAMBA, 4 * 32768 * 4096 + 28 * state_bytes(JAMBA_STATE)),
        (QWEN3_NEXT, 12 * 32768 * 2048 + 36 * state_bytes(DELTA_STATE)),
        (MAMBA2, 64 * state_bytes(MAMBA2_STATE)),
    ],
    ids=family_as_id,
)
def test_one_sequence_takes_the_bytes_that_the_architecture_implies(config, expected):
    assert shape_of(config).worker_kv_bytes(served(32768)) == expected


def test_tensor_parallelism_does_not_split_a_latent():
    assert shape_of(DEEPSEEK_V3).worker_kv_bytes(served(1000, tensor_parallel_size=8)) == 1000 * 70_272


def test_the_fullest_pipeline_stage_counts():
    length = 10**5
    layer_bytes = [length * 4096 if index % 8 == 4 else state_bytes(JAMBA_STATE) for index in range(32)]
    stage_bytes = [sum(layer_bytes[index] for index in layers) for layers in stage_layers(32, stages=3)]
    assert shape_of(JAMBA).worker_kv_bytes(served(length, pipeline_parallel_size=3)) == max(stage_bytes)


def test_layers_whose_state_cannot_be_read_count_as_attention():
    unknown = LLAMA_8B | {"layer_types": ["linear_attention", "full_attention"] * 16}
    assert shape_of(unknown).worker_kv_bytes(served(1000)) == 1000 * 128 * 1024


@pytest.mark.parametrize(
    "config",
    [GEMMA2_9B, GEMMA3_1B, QWEN2_7B, QWEN2_7B | {"use_sliding_window": True}, LLAMA4_SCOUT, NEMOTRON_H_8B, QWEN3_NEXT],
    ids=family_as_id,
)
def test_the_kinds_of_layer_are_those_of_transformers(config):
    kinds = {
        "full_attention": CacheKind.FULL_ATTENTION,
        "sliding_attention": CacheKind.SLIDING_WINDOW,
        "chunked_attention": CacheKind.SLIDING_WINDOW,
        "linear_attention": CacheKind.RECURRENT,
        "mlp": CacheKind.NONE,
    }
    loaded = AutoConfig.for_model(**config)
    expected = [kinds[layer_type] for layer_type in loaded.layer_types]
    assert list(shape_of(config).memory.layers) == expected
    assert list(shape_of(loaded.to_dict()).memory.layers) == expected  # As transformers saves it today.


def attention(groups, head_size, window=None, block=BLOCK_TOKENS):
    """vLLM's description of an attention layer's cache."""
    sizes = {"block_size": block, "num_kv_heads": groups, "head_size": head_size, "dtype": torch.bfloat16}
    return SlidingWindowSpec(**sizes, sliding_window=window) if window else FullAttentionSpec(**sizes)


def recurrent(shapes, page=None):
    """vLLM's description of a recurrent layer's cache."""
    dtypes = (torch.bfloat16, torch.float32)
    return MambaSpec(
        block_size=BLOCK_TOKENS,
        shapes=shapes,
        dtypes=dtypes,
        page_size_padded=page,
        mamba_cache_mode="align",
        num_prefill_checkpoint_blocks=1,
    )


def hybrid(pattern, groups, head_size, shapes):
    """vLLM's platform grows a block of tokens until it holds a state, and pads the state to that size."""
    block = BLOCK_TOKENS * ceil(state_bytes(shapes) / attention(groups, head_size).page_size_bytes)
    full = attention(groups, head_size, block=block)
    spec_by_letter = {"*": full, "M": recurrent(shapes, full.page_size_bytes), "-": None}
    return [spec_by_letter[letter] for letter in pattern]


def asked_for_by_vllm(specs, length, stages):
    """The bytes that vLLM demands for one sequence on its fullest stage. `specs` describes each layer."""
    config = SimpleNamespace(
        model_config=SimpleNamespace(max_model_len=length),
        parallel_config=SimpleNamespace(decode_context_parallel_size=1, prefill_context_parallel_size=1),
        cache_config=SimpleNamespace(mamba_cache_mode="align"),
        max_in_flight_tokens=length,
    )
    by_layer = {index: spec for index, spec in enumerate(specs) if spec}
    groups = kv_cache_utils._get_kv_cache_groups_uniform_page_size(by_layer)
    page = specs[0].page_size_bytes
    blocks = sum(ceil(group.kv_cache_spec.max_memory_usage_bytes(config) / page) for group in groups)
    widest = max(
        len(layers.intersection(group.layer_names)) for group in groups for layers in stage_layers(len(specs), stages)
    )
    return (blocks + 1) * page * widest  # It keeps one block empty.


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("length", [1, 129, 131072])
@pytest.mark.parametrize(
    ("config", "specs"),
    [
        (LLAMA_8B, [attention(groups=8, head_size=128)] * 32),
        (
            DEEPSEEK_V3,
            [MLAAttentionSpec(block_size=BLOCK_TOKENS, num_kv_heads=1, head_size=576, dtype=torch.bfloat16)] * 61,
        ),
        (MISTRAL_7B, [attention(groups=8, head_size=128, window=4096)] * 32),
        (
            GEMMA3_1B,
            [attention(groups=1, head_size=256, window=None if index % 6 == 5 else 512) for index in range(26)],
        ),
        (NEMOTRON_H_8B, hybrid(NEMOTRON_H_8B["hybrid_override_pattern"], 8, 128, MAMBA2_STATE)),
        (JAMBA, hybrid("MMMM*MMM" * 4, 8, 128, JAMBA_STATE)),
        (QWEN3_NEXT, hybrid("MMM*" * 12, 2, 256, DELTA_STATE)),
        (MAMBA2, [recurrent(MAMBA2_STATE)] * 64),
    ],
    ids=family_as_id,
)
def test_a_cpus_cache_is_never_too_small_for_vllm_to_start(config, specs, length, stages):
    args = served(length, pipeline_parallel_size=stages, engine={"max_num_seqs": 1})
    ours = cpu_kv_cache_bytes(args, shape_of(config))
    asked = asked_for_by_vllm(specs, length, stages)
    assert ours >= asked
    assert ours < 2 * asked


TINY_GEMMA = transformer(
    "gemma3_text", layers=14, hidden=128, heads=4, groups=2, head_dim=32, sliding_window=64, sliding_window_pattern=6
)
TINY_DEEPSEEK = DEEPSEEK_V3 | {"num_hidden_layers": 2}
TINY_NEMOTRON_H = NEMOTRON_H_8B | transformer(
    "nemotron_h", layers=9, hidden=128, heads=4, groups=2, hybrid_override_pattern="M-M*M-M*M"
)
TINY_NEMOTRON_H |= {"mamba_num_heads": 8, "mamba_head_dim": 32, "ssm_state_size": 64, "n_groups": 2}


@pytest.mark.parametrize(
    ("config", "needed", "empty_block"),
    [(TINY_GEMMA, 4_063_232, 65_536), (TINY_DEEPSEEK, 2_322_432, 36_864), (TINY_NEMOTRON_H, 2_359_296, 196_608)],
    ids=["window", "latent", "mamba"],
)
def test_a_cpus_cache_covers_what_a_real_engine_asked_for(config, needed, empty_block):
    """The bytes are those that vLLM 0.32.0 worked out as it started these models on a CPU."""
    assert cpu_kv_cache_bytes(served(1000, engine={"max_num_seqs": 1}), shape_of(config)) >= needed + empty_block
