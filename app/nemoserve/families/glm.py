"""ChatGLM 2 and 3: a Qwen2 that rotates neighbouring pairs, in a part of each head."""

from nemoserve.checkpoint.model_code import nvidia_classes
from nemoserve.families.family import Family
from nemoserve.families.rules import Rule
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.shared_rules import llama_decoder, mlp
from nemoserve.families.traits import ALWAYS, EITHER, LLAMA_LIKE, NEVER
from nemoserve.json_types import JsonObject


def _tensor_table(model: Architecture) -> list[Rule]:
    return llama_decoder(model) + mlp(model, names=("gate_up_proj", "down_proj"))


def _config(model: Architecture) -> JsonObject:
    return {
        "rms_norm_eps": model.norm.epsilon,
        "attention_bias": model.attention.qkv_bias,
        "partial_rotary_factor": model.positions.fraction,
    }


FAMILY = Family(
    name="glm",
    hf_class="GlmForCausalLM",
    allowed_traits={
        **LLAMA_LIKE,
        "add_qkv_bias alone": EITHER,
        "rotary_interleaved": ALWAYS,
        "rotary_percent below 1": EITHER,
        "rope scaling": NEVER,
    },
    presets=nvidia_classes("ChatGLM[23]?"),
    tensor_table=_tensor_table,
    own_config=_config,
    adds_bos=True,
)
