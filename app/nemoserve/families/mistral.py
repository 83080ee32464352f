"""Mistral: a Llama with a sliding window. It also takes a Llama whose heads do not divide its hidden size."""

from nemoserve.checkpoint.model_code import nvidia_classes
from nemoserve.families.family import Family
from nemoserve.families.rules import Rule
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.shared_rules import llama_decoder, mlp
from nemoserve.families.traits import EITHER, LLAMA_LIKE
from nemoserve.json_types import JsonObject


def _tensor_table(model: Architecture) -> list[Rule]:
    return llama_decoder(model) + mlp(model)


def _config(model: Architecture) -> JsonObject:
    return {"rms_norm_eps": model.norm.epsilon, "sliding_window": model.attention.window}


FAMILY = Family(
    name="mistral",
    hf_class="MistralForCausalLM",
    allowed_traits={**LLAMA_LIKE, "window_size": EITHER},
    presets=nvidia_classes("Mistral(NeMo(2407)?|Small3)?"),
    tensor_table=_tensor_table,
    own_config=_config,
    adds_bos=True,
)
