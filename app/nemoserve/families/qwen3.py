"""Qwen3: a Llama that normalises each query and key head."""

from nemoserve.checkpoint.model_code import nvidia_classes
from nemoserve.families.family import Family
from nemoserve.families.rules import Rule
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.shared_rules import llama_decoder, mlp, qk_norms
from nemoserve.families.traits import ALWAYS, LLAMA_LIKE
from nemoserve.json_types import JsonObject


def _tensor_table(model: Architecture) -> list[Rule]:
    return llama_decoder(model) + qk_norms(model) + mlp(model)


def _config(model: Architecture) -> JsonObject:
    return {"rms_norm_eps": model.norm.epsilon, "use_sliding_window": False, "attention_bias": False}


FAMILY = Family(
    name="qwen3",
    hf_class="Qwen3ForCausalLM",
    allowed_traits={**LLAMA_LIKE, "qk_layernorm": ALWAYS},
    presets=nvidia_classes("Qwen3"),
    tensor_table=_tensor_table,
    own_config=_config,
)
