"""A 3 GB Qwen3 MoE as NeMo 2 saves it: four layers with the widths of Qwen3-30B-A3B, and 64 experts in each.

To keep one, for a profiler: python -m benchmarks.checkpoints.qwen3_moe FOLDER
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import yaml

from benchmarks.checkpoints.contents import BFLOAT16, SILU, Shape, random_weight, write_tokenizer
from benchmarks.checkpoints.expert_parallel import Weight, write_expert_parallel

LAYERS = 4
EXPERTS = 64
EXPERTS_PER_TOKEN = 8
EXPERT_PARALLEL_SIZE = 8
HIDDEN = 2048
EXPERT_FFN = 768
HEADS = 32
QUERY_GROUPS = 4
HEAD_SIZE = 128
VOCABULARY = 56_320


def generate(scratch: Path) -> Path:
    """Returns the checkpoint's folder."""
    folder = scratch / "checkpoint"
    write_expert_parallel(folder / "weights", _weights(), EXPERT_PARALLEL_SIZE, save_plans=True)
    (folder / "context").mkdir()
    (folder / "context/model.yaml").write_text(yaml.safe_dump(_config()))
    write_tokenizer(folder / "context/nemo_tokenizer", VOCABULARY)
    return folder


def _weights() -> Iterator[Weight]:
    yield Weight("module.embedding.word_embeddings.weight", random_weight((VOCABULARY, HIDDEN)))
    yield _in_every_layer("self_attention.linear_qkv.layer_norm_weight", (HIDDEN,))
    yield _in_every_layer("self_attention.linear_qkv.weight", ((HEADS + 2 * QUERY_GROUPS) * HEAD_SIZE, HIDDEN))
    yield _in_every_layer("self_attention.q_layernorm.weight", (HEAD_SIZE,))
    yield _in_every_layer("self_attention.k_layernorm.weight", (HEAD_SIZE,))
    yield _in_every_layer("self_attention.linear_proj.weight", (HIDDEN, HEADS * HEAD_SIZE))
    yield _in_every_layer("pre_mlp_layernorm.weight", (HIDDEN,))
    yield _in_every_layer("mlp.router.weight", (EXPERTS, HIDDEN))
    yield _in_every_layer("mlp.experts.experts.linear_fc1.weight", (2 * EXPERT_FFN, HIDDEN))
    yield _in_every_layer("mlp.experts.experts.linear_fc2.weight", (HIDDEN, EXPERT_FFN))
    yield Weight("module.decoder.final_layernorm.weight", random_weight((HIDDEN,)))
    yield Weight("module.output_layer.weight", random_weight((VOCABULARY, HIDDEN)))


def _in_every_layer(name: str, shape: Shape) -> Weight:
    """One key holds this weight for all layers, and for all experts if it is an expert's."""
    stack_shape = (LAYERS, EXPERTS) if name.startswith("mlp.experts.") else (LAYERS,)
    is_linear = ".linear_" in name and name.endswith(".weight")
    tensor = random_weight((*stack_shape, *shape))
    return Weight(f"module.decoder.layers.{name}", tensor, len(stack_shape), has_extra_state=is_linear)


def _config() -> dict[str, object]:
    model = {
        "_target_": "nemo.collections.llm.gpt.model.qwen3.Qwen3Config30B_A3B",
        "activation_func": SILU,
        "add_bias_linear": False,
        "add_qkv_bias": False,
        "bf16": True,
        "expert_model_parallel_size": EXPERT_PARALLEL_SIZE,
        "ffn_hidden_size": 3 * HIDDEN,  # No layer is dense, so none has this width.
        "gated_linear_unit": True,
        "hidden_size": HIDDEN,
        "kv_channels": HEAD_SIZE,
        "layernorm_epsilon": 1e-6,
        "make_vocab_size_divisible_by": 128,
        "max_position_embeddings": 40_960,
        "moe_ffn_hidden_size": EXPERT_FFN,
        "moe_grouped_gemm": True,
        "moe_layer_freq": 1,
        "moe_router_pre_softmax": False,
        "moe_router_score_function": "softmax",
        "moe_router_topk": EXPERTS_PER_TOKEN,
        "normalization": "RMSNorm",
        "num_attention_heads": HEADS,
        "num_layers": LAYERS,
        "num_moe_experts": EXPERTS,
        "num_query_groups": QUERY_GROUPS,
        "params_dtype": BFLOAT16,
        "position_embedding_type": "rope",
        "qk_layernorm": True,
        "rotary_base": 1_000_000.0,
        "seq_length": 40_960,
        "share_embeddings_and_output_weights": False,
        "transformer_layer_spec": {
            "_call_": False,
            "_target_": "nemo.collections.llm.gpt.model.base.default_layer_spec",
        },
        "vocab_size": VOCABULARY,
    }
    tokenizer = {
        "_target_": "nemo.collections.common.tokenizers.huggingface.auto_tokenizer.AutoTokenizer",
        "pretrained_model_name": "nemo_tokenizer",
        "use_fast": True,
    }
    return {"_target_": "nemo.collections.llm.gpt.model.qwen3.Qwen3Model", "config": model, "tokenizer": tokenizer}


if __name__ == "__main__":
    print(generate(Path(sys.argv[1])))
