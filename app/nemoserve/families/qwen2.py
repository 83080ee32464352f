"""Qwen2 and Qwen2.5: a Llama with a bias on Q, K and V, and on no other layer."""

from nemoserve.checkpoint.model_code import nvidia_classes
from nemoserve.checkpoint.tokenizers.byte_level import QWEN_PATTERN
from nemoserve.families.family import Family
from nemoserve.families.rules import Rule
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.shared_rules import llama_decoder, mlp
from nemoserve.families.traits import ALWAYS, LLAMA_LIKE, NEVER
from nemoserve.json_types import JsonObject


def _tensor_table(model: Architecture) -> list[Rule]:
    return llama_decoder(model) + mlp(model)


def _config(model: Architecture) -> JsonObject:
    return {"rms_norm_eps": model.norm.epsilon, "use_sliding_window": False}


FAMILY = Family(
    name="qwen2",
    hf_class="Qwen2ForCausalLM",
    allowed_traits={**LLAMA_LIKE, "add_qkv_bias alone": ALWAYS, "kv_channels other than hidden_size / heads": NEVER},
    presets=nvidia_classes("Qwen25?"),
    tensor_table=_tensor_table,
    own_config=_config,
    imposed_split_pattern=QWEN_PATTERN,
)
