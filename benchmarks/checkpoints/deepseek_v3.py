"""DeepSeek V3 as Megatron-Bridge saves it, with the real model's number of tensors and chunks, but tiny widths.

To keep one, for a profiler: python -m benchmarks.checkpoints.deepseek_v3 FOLDER
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import torch
import yaml

from benchmarks.checkpoints.contents import BFLOAT16, SILU, Shape, random_weight, write_tokenizer
from benchmarks.checkpoints.expert_parallel import Weight, write_expert_parallel

# These counts are the real model's.
LAYERS = 61
DENSE_LAYERS = 3
EXPERTS = 256
EXPERTS_PER_TOKEN = 8
EXPERT_GROUPS = 8
GROUPS_PER_TOKEN = 4
EXPERT_PARALLEL_SIZE = 64

HIDDEN = 64
DENSE_FFN = 64
EXPERT_FFN = 8
HEADS = 2
Q_LORA_RANK = 48
KV_LORA_RANK = 512
QK_HEAD_SIZE = 32  # Of the part that is not rotated.
ROPE_HEAD_SIZE = 64
V_HEAD_SIZE = 32
VOCABULARY = 512


def generate(scratch: Path, save_plans: bool = True) -> Path:
    """Returns the checkpoint's folder. Save plans make `.metadata` heavier, and only some writers leave them there."""
    folder = scratch / "checkpoint"
    iteration = folder / "iter_0000000"
    write_expert_parallel(iteration, _weights(), EXPERT_PARALLEL_SIZE, save_plans)
    (iteration / "run_config.yaml").write_text(yaml.safe_dump(_config()))
    write_tokenizer(iteration / "tokenizer", VOCABULARY)
    (folder / "latest_checkpointed_iteration.txt").write_text("0")
    return folder


def _weights() -> Iterator[Weight]:
    yield Weight("embedding.word_embeddings.weight", random_weight((VOCABULARY, HIDDEN)))
    for layer in range(LAYERS):
        prefix = f"decoder.layers.{layer}"
        yield from _attention(prefix)
        yield from _dense_mlp(prefix) if layer < DENSE_LAYERS else _mixture_of_experts(prefix)
    yield _module("decoder.final_layernorm", (HIDDEN,))
    yield from _multi_token_prediction("mtp.layers.0")
    yield Weight("output_layer.weight", random_weight((VOCABULARY, HIDDEN)))


def _attention(layer: str) -> Iterator[Weight]:
    attention = f"{layer}.self_attention"
    yield _module(f"{layer}.input_layernorm", (HIDDEN,))
    yield _module(f"{attention}.linear_proj", (HIDDEN, HEADS * V_HEAD_SIZE))
    yield _module(f"{attention}.linear_q_down_proj", (Q_LORA_RANK, HIDDEN))
    yield Weight(f"{attention}.linear_q_up_proj.layer_norm_weight", random_weight((Q_LORA_RANK,)))
    yield _module(f"{attention}.linear_q_up_proj", (HEADS * (QK_HEAD_SIZE + ROPE_HEAD_SIZE), Q_LORA_RANK))
    yield _module(f"{attention}.linear_kv_down_proj", (KV_LORA_RANK + ROPE_HEAD_SIZE, HIDDEN))
    yield Weight(f"{attention}.linear_kv_up_proj.layer_norm_weight", random_weight((KV_LORA_RANK,)))
    yield _module(f"{attention}.linear_kv_up_proj", (HEADS * (QK_HEAD_SIZE + V_HEAD_SIZE), KV_LORA_RANK))


def _dense_mlp(layer: str) -> Iterator[Weight]:
    yield Weight(f"{layer}.mlp.linear_fc1.layer_norm_weight", random_weight((HIDDEN,)))
    yield _module(f"{layer}.mlp.linear_fc1", (2 * DENSE_FFN, HIDDEN))
    yield _module(f"{layer}.mlp.linear_fc2", (HIDDEN, DENSE_FFN))


def _mixture_of_experts(layer: str) -> Iterator[Weight]:
    yield _module(f"{layer}.pre_mlp_layernorm", (HIDDEN,))
    yield Weight(f"{layer}.mlp.router.weight", random_weight((EXPERTS, HIDDEN)))
    yield Weight(f"{layer}.mlp.router.expert_bias", random_weight((EXPERTS,), torch.float32))
    yield _module(f"{layer}.mlp.experts.experts.linear_fc1", (EXPERTS, 2 * EXPERT_FFN, HIDDEN), stacked_axes=1)
    yield _module(f"{layer}.mlp.experts.experts.linear_fc2", (EXPERTS, HIDDEN, EXPERT_FFN), stacked_axes=1)
    yield _module(f"{layer}.mlp.shared_experts.linear_fc1", (2 * EXPERT_FFN, HIDDEN))
    yield _module(f"{layer}.mlp.shared_experts.linear_fc2", (HIDDEN, EXPERT_FFN))


def _multi_token_prediction(layer: str) -> Iterator[Weight]:
    yield _module(f"{layer}.enorm", (HIDDEN,))
    yield _module(f"{layer}.hnorm", (HIDDEN,))
    yield _module(f"{layer}.eh_proj", (HIDDEN, 2 * HIDDEN))
    yield from _attention(f"{layer}.transformer_layer")
    yield from _mixture_of_experts(f"{layer}.transformer_layer")
    yield _module(f"{layer}.final_layernorm", (HIDDEN,))


def _module(name: str, shape: Shape, stacked_axes: int = 0) -> Weight:
    """The weight of one of Transformer Engine's linear layers or norms."""
    return Weight(f"{name}.weight", random_weight(shape), stacked_axes, has_extra_state=True)


def _config() -> dict[str, object]:
    model = {
        "_target_": "megatron.bridge.models.mla_provider.MLAModelProvider",
        "activation_func": SILU,
        "add_bias_linear": False,
        "add_qkv_bias": False,
        "attention_latent_norm_epsilon": 1e-6,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "bf16": True,
        "expert_model_parallel_size": EXPERT_PARALLEL_SIZE,
        "ffn_hidden_size": DENSE_FFN,
        "gated_linear_unit": True,
        "hidden_size": HIDDEN,
        "kv_channels": 64,
        "kv_lora_rank": KV_LORA_RANK,
        "layernorm_epsilon": 1e-6,
        "make_vocab_size_divisible_by": 1280,
        "moe_ffn_hidden_size": EXPERT_FFN,
        "moe_grouped_gemm": True,
        "moe_layer_freq": [0] * DENSE_LAYERS + [1] * (LAYERS - DENSE_LAYERS),
        "moe_router_dtype": "fp32",
        "moe_router_enable_expert_bias": True,
        "moe_router_group_topk": GROUPS_PER_TOKEN,
        "moe_router_num_groups": EXPERT_GROUPS,
        "moe_router_pre_softmax": True,
        "moe_router_score_function": "sigmoid",
        "moe_router_topk": EXPERTS_PER_TOKEN,
        "moe_router_topk_scaling_factor": 2.5,
        "moe_shared_expert_gate": False,
        "moe_shared_expert_intermediate_size": EXPERT_FFN,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "mtp_num_layers": 1,
        "multi_latent_attention": True,
        "normalization": "RMSNorm",
        "num_attention_heads": HEADS,
        "num_layers": LAYERS,
        "num_moe_experts": EXPERTS,
        "num_query_groups": HEADS,
        "original_max_position_embeddings": 64,
        "params_dtype": BFLOAT16,
        "position_embedding_type": "rope",
        "q_lora_rank": Q_LORA_RANK,
        "qk_head_dim": QK_HEAD_SIZE,
        "qk_layernorm": True,
        "qk_pos_emb_head_dim": ROPE_HEAD_SIZE,
        "rope_scaling": False,
        "rope_type": "yarn",
        "rotary_base": 10_000.0,
        "rotary_scaling_factor": 8.0,
        "seq_length": 512,
        "share_embeddings_and_output_weights": False,
        "transformer_layer_spec": {
            "_args_": [],
            "_partial_": True,
            "_target_": "megatron.bridge.models.deepseek.attention.get_deepseek_decoder_block_spec",
            "use_transformer_engine": True,
        },
        "v_head_dim": V_HEAD_SIZE,
        "vocab_size": VOCABULARY,
    }
    tokenizer = {
        "_target_": "megatron.bridge.training.tokenizers.config.TokenizerConfig",
        "tokenizer_model": "generated",
        "tokenizer_type": "HuggingFaceTokenizer",
    }
    return {"_target_": "megatron.bridge.training.config.ConfigContainer", "model": model, "tokenizer": tokenizer}


if __name__ == "__main__":
    print(generate(Path(sys.argv[1])))
