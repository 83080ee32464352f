"""Qwen2 and Qwen2.5: a Llama with a bias on Q, K and V, and on no other layer."""

from nemoserve.checkpoint.tokenizers.byte_level import QWEN_PATTERN
from nemoserve.families.family import Family
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.shared_rules import ATTENTION_AND_NORMS, GATED_MLP
from nemoserve.families.traits import ALWAYS, LLAMA_LIKE, NEVER
from nemoserve.json_types import JsonObject


def _config(model: Architecture) -> JsonObject:
    return {"rms_norm_eps": model.norm.epsilon, "use_sliding_window": False}


QWEN2 = Family(
    name="qwen2",
    hf_class="Qwen2ForCausalLM",
    allowed_traits={**LLAMA_LIKE, "add_qkv_bias alone": ALWAYS, "kv_channels other than hidden_size / heads": NEVER},
    tensor_table=ATTENTION_AND_NORMS + GATED_MLP,
    own_config=_config,
    imposed_split_pattern=QWEN_PATTERN,
)
