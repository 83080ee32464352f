"""Mistral: a Llama with a sliding window. It also takes a Llama whose heads do not divide its hidden size."""

from nemoserve.families.family import Family
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.shared_rules import ATTENTION_AND_NORMS, GATED_MLP
from nemoserve.families.traits import EITHER, LLAMA_LIKE
from nemoserve.json_types import JsonObject


def _config(model: Architecture) -> JsonObject:
    return {"rms_norm_eps": model.norm.epsilon, "sliding_window": model.attention.window}


MISTRAL = Family(
    name="mistral",
    hf_class="MistralForCausalLM",
    allowed_traits={**LLAMA_LIKE, "window_size": EITHER},
    tensor_table=ATTENTION_AND_NORMS + GATED_MLP,
    own_config=_config,
    adds_bos=True,
)
