"""Qwen3: a Llama that normalises each query and key head."""

from nemoserve.checkpoint.weights.tensors import Shape
from nemoserve.families.family import Family
from nemoserve.families.rules import norm
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.shared_rules import ATTENTION_AND_NORMS, GATED_MLP, HF_LAYER, MEGATRON_LAYER
from nemoserve.families.traits import ALWAYS, LLAMA_LIKE
from nemoserve.json_types import JsonObject


def _config(model: Architecture) -> JsonObject:
    return {"rms_norm_eps": model.norm.epsilon, "use_sliding_window": False, "attention_bias": False}


def _one_head(model: Architecture) -> Shape:
    return (model.attention.head_size,)


_QK_NORMS = (
    norm(f"{MEGATRON_LAYER}.self_attention.q_layernorm", f"{HF_LAYER}.self_attn.q_norm", shape=_one_head),
    norm(f"{MEGATRON_LAYER}.self_attention.k_layernorm", f"{HF_LAYER}.self_attn.k_norm", shape=_one_head),
)

QWEN3 = Family(
    name="qwen3",
    hf_class="Qwen3ForCausalLM",
    allowed_traits={**LLAMA_LIKE, "qk_layernorm": ALWAYS},
    tensor_table=ATTENTION_AND_NORMS + _QK_NORMS + GATED_MLP,
    own_config=_config,
)
