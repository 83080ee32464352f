"""Mixtral: a Mistral with a mixture of experts in place of each MLP."""

from nemoserve.checkpoint.model_code import nvidia_classes
from nemoserve.families.family import Family
from nemoserve.families.rules import Rule
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.shared_rules import HF_LAYER, experts, llama_decoder
from nemoserve.families.traits import EITHER, LLAMA_LIKE, SOFTMAX_ROUTING
from nemoserve.json_types import JsonObject

_PRE_SOFTMAX_ADVICE = (
    "With moe_router_pre_softmax=true, the weights of a token's experts are not renormalised. NeMo sets this when it "
    "imports a Hugging Face Mixtral. If the model was imported and not trained since, "
    "`--set moe_router_pre_softmax=false` (or `overrides`) is right and gives the original back. If it was trained in "
    "NeMo, that would change its answers."
)


def _tensor_table(model: Architecture) -> list[Rule]:
    return llama_decoder(model) + experts(model, f"{HF_LAYER}.block_sparse_moe", names=("w1", "w3", "w2"))


def _config(model: Architecture) -> JsonObject:
    return {
        "rms_norm_eps": model.norm.epsilon,
        "sliding_window": model.attention.window,
        "num_local_experts": model.routed.total,
        "num_experts_per_tok": model.routed.per_token,
    }


FAMILY = Family(
    name="mixtral",
    hf_class="MixtralForCausalLM",
    allowed_traits={**LLAMA_LIKE, **SOFTMAX_ROUTING, "window_size": EITHER},
    advice={"moe_router_pre_softmax": _PRE_SOFTMAX_ADVICE},
    presets=nvidia_classes("Mixtral"),
    tensor_table=_tensor_table,
    own_config=_config,
    adds_bos=True,
)
