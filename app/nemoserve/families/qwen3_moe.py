"""Qwen3 MoE: a Qwen3 with a mixture of experts in place of some MLPs, or of all."""

from nemoserve.checkpoint.model_code import nvidia_classes
from nemoserve.families.family import Family
from nemoserve.families.rules import Rule
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.shared_rules import experts, llama_decoder, mlp, qk_norms
from nemoserve.families.traits import ALWAYS, EITHER, LLAMA_LIKE, SOFTMAX_ROUTING, dense_layers
from nemoserve.json_types import JsonObject


def _tensor_table(model: Architecture) -> list[Rule]:
    return llama_decoder(model) + qk_norms(model) + mlp(model) + experts(model)


def _config(model: Architecture) -> JsonObject:
    return {
        "rms_norm_eps": model.norm.epsilon,
        "use_sliding_window": False,
        "attention_bias": False,
        "num_experts": model.routed.total,
        "num_experts_per_tok": model.routed.per_token,
        "moe_intermediate_size": model.routed.size,
        "norm_topk_prob": model.routed.normalised,
        "decoder_sparse_step": 1,
        "mlp_only_layers": dense_layers(model),
    }


FAMILY = Family(
    name="qwen3_moe",
    hf_class="Qwen3MoeForCausalLM",
    allowed_traits={
        **LLAMA_LIKE,
        **SOFTMAX_ROUTING,
        "qk_layernorm": ALWAYS,
        "moe_router_pre_softmax": EITHER,
        "moe_layer_freq": (False, "dense layers first", "dense layers among the others"),
    },
    presets=nvidia_classes("Qwen3MoE"),
    tensor_table=_tensor_table,
    own_config=_config,
)
