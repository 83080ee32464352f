"""What the Gemmas share: scaled embeddings, and from Gemma 2 on a norm after the attention and after the MLP."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from nemoserve.checkpoint.setting_types import flag, number
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.families.rules import Rule, in_layers_with, norm
from nemoserve.families.settings.architecture import Architecture, OwnSettings, Traits
from nemoserve.families.settings.layers import Layer, Part
from nemoserve.families.shared_rules import (
    HF_LAYER,
    attention,
    attention_norm,
    final_norm,
    mlp,
    mlp_norm,
    qk_norms,
)
from nemoserve.families.traits import (
    ALWAYS,
    ANY_GELU,
    EITHER,
    LLAMA_LIKE,
    NEVER,
    AllowedTraits,
)
from nemoserve.json_types import JsonObject

# Megatron has no key for this. Its value is that of Transformer Engine's default, whatever `layernorm_epsilon` says.
POST_NORM_EPSILON = "post_layernorm_epsilon"
_POST_NORM_EPSILON_IN_MEGATRON = 1e-5

TRAITS: AllowedTraits = {**LLAMA_LIKE, "activation": ANY_GELU, "apply_embedding_scaling": ALWAYS, "rope scaling": NEVER}
POST_NORM_TRAITS: AllowedTraits = {
    **TRAITS,
    "activation": ("gelu_pytorch_tanh",),
    "heads that do not divide hidden_size": NEVER,
    "norms after the attention and the MLP": ALWAYS,
    "softmax_scale": EITHER,
    "window_size": EITHER,
    "window_attn_skip_freq": EITHER,
}


@dataclass(frozen=True)
class EmbeddingScaling(OwnSettings):
    """The embeddings are multiplied by the square root of the hidden size."""

    @classmethod
    def read(cls, config: TrainingConfig, layers: Sequence[Layer]) -> Self | None:
        return cls() if config.get(flag, "apply_embedding_scaling", default=None) else None

    def traits(self) -> Traits:
        return {"apply_embedding_scaling": True}


@dataclass(frozen=True)
class PostNorms(OwnSettings):
    """The outputs of the attention and of the MLP are normalised before they are added to the hidden state."""

    epsilon: float

    @classmethod
    def read(cls, config: TrainingConfig, layers: Sequence[Layer]) -> Self | None:
        epsilon = config.get(number, POST_NORM_EPSILON, default=None)
        return None if epsilon is None else cls(epsilon)

    def traits(self) -> Traits:
        return {"norms after the attention and the MLP": True}


def imply_embedding_scaling(config: TrainingConfig) -> None:
    if config.stack.has_a_class_per_family:  # NeMo 1 has a key for it.
        config.imply("apply_embedding_scaling", True)


def imply_post_norms(config: TrainingConfig) -> None:
    config.imply(POST_NORM_EPSILON, _POST_NORM_EPSILON_IN_MEGATRON)


def post_norm_table(model: Architecture) -> list[Rule]:
    qkv, attention_output = attention(model)
    gate_and_up, mlp_output = mlp(model)
    if (divisor := _output_divisor(model)) != 1:
        attention_output = replace(attention_output, divisors=(divisor,))
        mlp_output = replace(mlp_output, divisors=(divisor,))
    after_attention = norm(model, f"{attention_output.source}.post_layernorm", f"{HF_LAYER}.post_attention_layernorm")
    after_mlp = norm(model, f"{mlp_output.source}.post_layernorm", f"{HF_LAYER}.post_feedforward_layernorm")
    return [
        *attention_norm(model),
        qkv,
        *qk_norms(model),
        attention_output,
        *in_layers_with(Part.ATTENTION, [after_attention]),
        *mlp_norm(model, f"{HF_LAYER}.pre_feedforward_layernorm"),
        gate_and_up,
        mlp_output,
        *in_layers_with(Part.MLP, [after_mlp]),
        final_norm(model),
    ]


def _output_divisor(model: Architecture) -> float:
    """The Hugging Face classes have one epsilon. Dividing a norm's input by d is the same as making it d² larger."""
    return math.sqrt(model.own(PostNorms).epsilon / model.norm.epsilon)


def post_norm_config(model: Architecture) -> JsonObject:
    return {
        "rms_norm_eps": model.norm.epsilon,
        "hidden_activation": model.mlp.activation,
        "attention_bias": False,
        "query_pre_attn_scalar": round(_query_scalar(model)),
        "sliding_window": model.attention.window or model.positions.context_length,
        "layer_types": model.attention.layer_types,
    }


def post_norm_limits(model: Architecture) -> dict[str, bool]:
    scalar = _query_scalar(model)
    return {"a softmax_scale that is not 1 / sqrt of a whole number": not math.isclose(scalar, round(scalar))}


def post_norm_notes(model: Architecture) -> list[str]:
    if _output_divisor(model) == 1:
        return []
    return [
        f"Training gave the norms after the attention and the MLP the epsilon {model.own(PostNorms).epsilon}, and the "
        f"others {model.norm.epsilon}. To be exact with one epsilon, o_proj and down_proj are rescaled, in float32. "
        f"For a model that was imported and never trained, `--set {POST_NORM_EPSILON}={model.norm.epsilon}` keeps them."
    ]


def _query_scalar(model: Architecture) -> float:
    scale = model.attention.scale
    return model.attention.head_size if scale is None else 1 / scale**2
