"""Traits: the facts about a model that decide which families can express it.

A refusal prints their names, so they are named as a user would look for them in the training config.
"""

from collections.abc import Mapping

from nemoserve.families.settings.architecture import Architecture

# For each trait, the values that a family can express.
AllowedTraits = Mapping[str, tuple[bool | str, ...]]

ALWAYS = (True,)
NEVER = (False,)
EITHER = (False, True)
ANY_GELU = ("gelu", "gelu_pytorch_tanh")

# The layer that most families have taken over from Llama: RMSNorm and SwiGLU, with heads of any size.
LLAMA_LIKE: AllowedTraits = {
    "normalization": ("rmsnorm",),
    "activation": ("silu",),
    "gated_linear_unit": ALWAYS,
    "rope scaling": EITHER,
    "kv_channels other than hidden_size / heads": EITHER,
    "heads that do not divide hidden_size": EITHER,
}


def traits_of(model: Architecture) -> dict[str, bool | str]:
    """List a model's traits, in the order in which a refusal names them."""
    attention = model.attention
    own_traits = {name: value for record in model.own_settings for name, value in record.traits().items()}
    return {
        "normalization": model.norm.kind,
        "activation": model.mlp.activation,
        "gated_linear_unit": model.mlp.gated,
        "add_bias_linear": model.linear_bias,
        "add_qkv_bias alone": attention.qkv_bias and not model.linear_bias,
        "qk_layernorm": attention.qk_norm,
        **own_traits,
        "num_moe_experts": model.experts is not None,
        "bidirectional attention": model.retrieval is not None,
        "window_size": attention.window is not None,
        "rotary_percent below 1": model.rope.fraction != 1,
        "rope scaling": model.rope.scaling is not None,
        "kv_channels other than hidden_size / heads": attention.head_size * attention.heads != model.hidden_size,
        "heads that do not divide hidden_size": model.hidden_size % attention.heads != 0,
    }
