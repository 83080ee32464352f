"""OLMoE: a mixture of experts whose Q and K norms span all heads at once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from nemoserve.checkpoint.model_code import BRIDGE, nvidia_classes
from nemoserve.checkpoint.setting_types import flag
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.families.family import Family, OwnCode
from nemoserve.families.rules import Rule
from nemoserve.families.settings.architecture import Architecture, OwnSettings, Traits
from nemoserve.families.settings.layers import Layer
from nemoserve.families.shared_rules import experts, llama_decoder, qk_norms
from nemoserve.families.traits import (
    ALWAYS,
    LLAMA_LIKE,
    NEVER,
    SOFTMAX_ROUTING,
)
from nemoserve.json_types import JsonObject

_EPSILON_IN_VLLM = 1e-5
WIDE_NORMS = "qk_layernorm_over_all_heads"


@dataclass(frozen=True)
class WideQkNorms(OwnSettings):
    """One norm runs over the queries of all heads, and one over their keys."""

    @classmethod
    def read(cls, config: TrainingConfig, layers: Sequence[Layer]) -> Self | None:
        return cls() if config.get(flag, WIDE_NORMS, default=None) else None

    def traits(self) -> Traits:
        return {WIDE_NORMS: True}


def _tensor_table(model: Architecture) -> list[Rule]:
    wide_norms = [replace(rule, shape=(model.hidden_size,)) for rule in qk_norms(model)]
    return llama_decoder(model) + wide_norms + experts(model)


def _config(model: Architecture) -> JsonObject:
    return {
        "rms_norm_eps": model.norm.epsilon,
        "num_experts": model.routed.total,
        "num_experts_per_tok": model.routed.per_token,
        "norm_topk_prob": False,
    }


def _limits(model: Architecture) -> dict[str, bool]:
    return {
        f"a layernorm_epsilon other than {_EPSILON_IN_VLLM}": model.norm.epsilon != _EPSILON_IN_VLLM,
        "num_query_groups below the number of heads": model.attention.kv_groups != model.attention.heads,
    }


FAMILY = Family(
    name="olmoe",
    hf_class="OlmoeForCausalLM",
    allowed_traits={
        **LLAMA_LIKE,
        **SOFTMAX_ROUTING,
        "kv_channels other than hidden_size / heads": NEVER,
        "qk_layernorm": ALWAYS,
        WIDE_NORMS: ALWAYS,
        "moe_router_pre_softmax": ALWAYS,  # vLLM never renormalises.
    },
    limits=_limits,
    own_settings=(WideQkNorms,),
    own_code=OwnCode(rf"{BRIDGE}olmoe\.\w+\.olmoe_layer_spec", lambda config: config.imply(WIDE_NORMS, True)),
    presets=nvidia_classes("OlMoE"),
    tensor_table=_tensor_table,
    can_tie_embeddings=False,
    own_config=_config,
)
