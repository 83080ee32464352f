"""Falcon: the attention and the MLP both read the layer's input. The 7B has one norm for both, and the 40B two."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from nemoserve.checkpoint.setting_types import flag
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.errors import UnsupportedError
from nemoserve.families.family import Family, OwnCode
from nemoserve.families.rules import Rule
from nemoserve.families.settings.architecture import Architecture, OwnSettings, Traits
from nemoserve.families.settings.layers import Layer
from nemoserve.families.shared_rules import attention_norm, final_norm, fused_attention, mlp, mlp_norm
from nemoserve.families.traits import (
    ALWAYS,
)
from nemoserve.json_types import JsonObject

_LAYER = "transformer.h.{layer}"
_LAYER_NAME = "megatron_falcon_gpt"
_TWO_NORMS = "mcore_customization_config.new_decoder_architecture"
_PARALLEL = "mcore_customization_config.parallel_attention"
PARALLEL_LAYER = f"attention beside the MLP (name: {_LAYER_NAME})"
_IS_FALCON = "falcon_layer"
_MLP_WIDTH_IN_VLLM = 4  # Times the hidden size.


@dataclass(frozen=True)
class ParallelLayer(OwnSettings):
    """NeMo 1's layer for Falcon."""

    has_two_norms: bool

    @classmethod
    def read(cls, config: TrainingConfig, layers: Sequence[Layer]) -> Self | None:
        if not config.get(flag, _IS_FALCON, default=None):
            config.pass_over(_TWO_NORMS, _PARALLEL, because=f"only the layer {_LAYER_NAME} reads it")
            return None
        if config.get(flag, _TWO_NORMS, default=False):
            config.pass_over(_PARALLEL, because="new_decoder_architecture is always parallel")
            return cls(has_two_norms=True)
        if not config.get(flag, _PARALLEL, default=False):
            raise UnsupportedError(
                f"The layer {_LAYER_NAME} is supported only with {_PARALLEL} or {_TWO_NORMS}. "
                "If the record is wrong, correct it with `--set`."
            )
        return cls(has_two_norms=False)

    def traits(self) -> Traits:
        return {PARALLEL_LAYER: True}


def _tensor_table(model: Architecture) -> list[Rule]:
    if model.own(ParallelLayer).has_two_norms:
        norms = attention_norm(model, f"{_LAYER}.ln_attn") + mlp_norm(model, f"{_LAYER}.ln_mlp")
    else:
        norms = attention_norm(model, f"{_LAYER}.input_layernorm")
    block = f"{_LAYER}.self_attention"
    return [
        *norms,
        *fused_attention(model, qkv=f"{block}.query_key_value", output=f"{block}.dense", in_groups=True),
        *mlp(model, f"{_LAYER}.mlp", names=("dense_h_to_4h", "dense_4h_to_h")),
        final_norm(model, "transformer.ln_f"),
    ]


def _config(model: Architecture) -> JsonObject:
    has_two_norms = model.own(ParallelLayer).has_two_norms
    is_like_the_7b = not has_two_norms and model.attention.kv_groups == 1
    return {
        "layer_norm_epsilon": model.norm.epsilon,
        "ffn_hidden_size": model.mlp.size,
        "activation": model.mlp.activation,
        "bias": False,
        "alibi": False,
        "parallel_attn": True,
        "multi_query": is_like_the_7b,
        "new_decoder_architecture": not is_like_the_7b,
        "num_ln_in_parallel_attn": 2 if has_two_norms else 1,
        "num_kv_heads": model.attention.kv_groups,
    }


def _notes(model: Architecture) -> list[str]:
    if model.mlp.size == _MLP_WIDTH_IN_VLLM * model.hidden_size:
        return []
    return [
        f"vLLM's Falcon loads only an MLP of {_MLP_WIDTH_IN_VLLM} times the hidden size, and this one has "
        f"{model.mlp.size}. transformers runs the model. To serve it, use the model type megatron_gpt."
    ]


FAMILY = Family(
    name="falcon",
    hf_class="FalconForCausalLM",
    allowed_traits={"normalization": ("layernorm",), "activation": ("gelu",), PARALLEL_LAYER: ALWAYS},
    notes=_notes,
    own_settings=(ParallelLayer,),
    own_code=OwnCode(_LAYER_NAME, lambda config: config.imply(_IS_FALCON, True)),
    tensor_table=_tensor_table,
    embedding_name="transformer.word_embeddings.weight",
    own_config=_config,
    omitted_config_keys=("head_dim", "hidden_act"),
)
