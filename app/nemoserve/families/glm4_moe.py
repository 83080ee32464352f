"""GLM-4.5: the usual attention with partly rotated heads, and DeepSeek V3's experts."""

from nemoserve.checkpoint.model_code import nvidia_classes
from nemoserve.families.family import Family
from nemoserve.families.kin import deepseek
from nemoserve.families.rules import Rule
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.settings.experts import GROUP_SCORE
from nemoserve.families.shared_rules import experts, llama_decoder, mlp, qk_norms, shared_expert
from nemoserve.families.traits import EITHER, GROUP_SCORE_ADVICE, LLAMA_LIKE, SIGMOID_ROUTING
from nemoserve.json_types import JsonObject


def _tensor_table(model: Architecture) -> list[Rule]:
    return llama_decoder(model) + qk_norms(model) + mlp(model) + experts(model) + shared_expert(model)


def _config(model: Architecture) -> JsonObject:
    return {
        "rms_norm_eps": model.norm.epsilon,
        "attention_bias": model.attention.qkv_bias,
        "use_qk_norm": model.attention.qk_norm,
        "partial_rotary_factor": model.positions.fraction,
        **deepseek.experts_config(model),
    }


FAMILY = Family(
    name="glm4_moe",
    hf_class="Glm4MoeForCausalLM",
    allowed_traits={
        **LLAMA_LIKE,
        **SIGMOID_ROUTING,
        "add_qkv_bias alone": EITHER,
        "qk_layernorm": EITHER,
        "rotary_percent below 1": EITHER,
        "moe_layer_freq": (False, "dense layers first"),
    },
    advice={GROUP_SCORE: GROUP_SCORE_ADVICE},
    presets=nvidia_classes("GLM(MoE|45|45Air)"),
    tensor_table=_tensor_table,
    can_tie_embeddings=False,
    own_config=_config,
)
