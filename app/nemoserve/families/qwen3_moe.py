"""Qwen3 MoE: a Qwen3 with a mixture of experts in place of some MLPs, or of all."""

from nemoserve.checkpoint.model_code import nvidia_classes
from nemoserve.families.family import Family
from nemoserve.families.kin import qwen_experts
from nemoserve.families.rules import Rule
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.shared_rules import experts, llama_decoder, mlp, qk_norms
from nemoserve.families.traits import ALWAYS, LLAMA_LIKE
from nemoserve.json_types import JsonObject


def _tensor_table(model: Architecture) -> list[Rule]:
    return llama_decoder(model) + qk_norms(model) + mlp(model) + experts(model)


def _config(model: Architecture) -> JsonObject:
    return {
        "rms_norm_eps": model.norm.epsilon,
        "use_sliding_window": False,
        "attention_bias": False,
        **qwen_experts.config(model),
    }


FAMILY = Family(
    name="qwen3_moe",
    hf_class="Qwen3MoeForCausalLM",
    allowed_traits={
        **LLAMA_LIKE,
        **qwen_experts.TRAITS,
        "qk_layernorm": ALWAYS,
    },
    presets=nvidia_classes("Qwen3MoE"),
    tensor_table=_tensor_table,
    own_config=_config,
)
