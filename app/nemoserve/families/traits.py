"""Traits: the facts about a model that decide which families can express it.

A refusal prints their names, so they are named as a user would look for them in the training config.
"""

from collections.abc import Container, Mapping

from nemoserve.families.settings.architecture import Architecture, Traits
from nemoserve.families.settings.experts import GROUP_SCORE, Experts
from nemoserve.families.settings.layers import Part

# For each trait, the values that a family can express.
AllowedTraits = Mapping[str, Container[bool | str]]


class _AnyValue:
    def __contains__(self, value: object) -> bool:
        return True


ALWAYS = (True,)
NEVER = (False,)
EITHER = (False, True)
ANY_VALUE = _AnyValue()
ANY_GELU = ("gelu", "gelu_pytorch_tanh")

# What a family allows unless it says otherwise. Any other trait must be false.
USUAL: AllowedTraits = {"position_embedding_type": ("rope",)}
ANY_HEAD_SIZE: AllowedTraits = {
    "kv_channels other than hidden_size / heads": EITHER,
    "heads that do not divide hidden_size": EITHER,
}
# The layer that most families have taken over from Llama: RMSNorm and SwiGLU, with heads of any size.
LLAMA_LIKE: AllowedTraits = {
    **ANY_HEAD_SIZE,
    "normalization": ("rmsnorm",),
    "activation": ("silu",),
    "gated_linear_unit": ALWAYS,
    "rope scaling": (False, "linear", "llama3", "yarn"),
}
# Experts that are weighed by a softmax, as Mixtral's are.
SOFTMAX_ROUTING: AllowedTraits = {"num_moe_experts": ALWAYS, "moe_router_score_function": ("softmax",)}
# Experts that are weighed by sigmoids and chosen with a bias, as DeepSeek V3's are.
SIGMOID_ROUTING: Mapping[str, tuple[bool | str, ...]] = {
    "num_moe_experts": ALWAYS,
    "moe_router_score_function": ("sigmoid",),
    "moe_router_enable_expert_bias": ALWAYS,
    "moe_router_topk_scaling_factor": EITHER,
    GROUP_SCORE: (False, "2"),
    "moe_shared_expert_intermediate_size": ("a multiple of an expert's",),
}
GROUP_SCORE_ADVICE = (
    "Megatron scores a group of experts by its best moe_router_topk // moe_router_group_topk, DeepSeek V2 in "
    "transformers and vLLM by its best 1, and the other families by their best 2. If the model was imported and not "
    f"trained since, `--set {GROUP_SCORE}=1` (or 2) gives the original back."
)


def traits_of(model: Architecture) -> Traits:
    """List a model's traits, in the order in which a refusal names them."""
    own_traits = {name: value for record in model.own_settings for name, value in record.traits().items()}
    return {
        "normalization": model.norm.kind,
        "activation": model.mlp.activation,
        "gated_linear_unit": model.mlp.gated,
        "add_bias_linear": model.linear_bias,
        "hybrid_layer_pattern": any(len(layer) == 1 for layer in model.layers),
        "a reward head": model.reward is not None,
        **own_traits,
        **(_expert_traits(model, model.experts) if model.experts else {}),
        **_attention_traits(model),
        **_position_traits(model),
    }


def _attention_traits(model: Architecture) -> Traits:
    attention = model.attention
    return {
        "add_qkv_bias alone": attention.qkv_bias and not model.linear_bias,
        "qk_layernorm": attention.qk_norm,
        "attention_output_gate": attention.gated,
        "softmax_scale": attention.scale is not None,
        "bidirectional attention": model.retrieval is not None,
        "window_size": attention.window is not None,
        "window_attn_skip_freq": len(set(attention.windowed_layers)) > 1,
        "kv_channels other than hidden_size / heads": attention.head_size * attention.heads != model.hidden_size,
        "heads that do not divide hidden_size": model.hidden_size % attention.heads != 0,
    }


def _position_traits(model: Architecture) -> Traits:
    positions = model.positions
    return {
        "position_embedding_type": positions.kind,
        "rotary_percent below 1": positions.fraction != 1,
        "rotary_interleaved": positions.interleaved,
        "no_rope_freq": bool(positions.layers_without_rope),
        "rope scaling": positions.scaling["rope_type"] if positions.scaling else False,
    }


def _expert_traits(model: Architecture, experts: Experts) -> Traits:
    shared_size: bool | str = False
    if experts.shared_size:
        is_multiple = experts.shared_size % experts.size == 0
        shared_size = "a multiple of an expert's" if is_multiple else "no multiple of an expert's"
    return {
        "num_moe_experts": True,
        "moe_layer_freq": _where_dense_layers_are(model),
        "moe_router_score_function": experts.score_function,
        "moe_router_pre_softmax": experts.score_function == "softmax" and not experts.normalised,
        "moe_router_enable_expert_bias": experts.has_selection_bias,
        "moe_router_topk_scaling_factor": experts.scaling != 1,
        GROUP_SCORE: str(experts.groups.scored_by) if experts.groups else False,
        "moe_shared_expert_intermediate_size": shared_size,
        "moe_shared_expert_gate": experts.has_shared_gate,
    }


def dense_layers(model: Architecture) -> list[int]:
    """The numbers of the layers that have a dense MLP."""
    return [number for number, layer in enumerate(model.layers) if Part.MLP in layer]


def _where_dense_layers_are(model: Architecture) -> bool | str:
    numbers = dense_layers(model)
    if not numbers:
        return False
    return "dense layers first" if numbers == list(range(len(numbers))) else "dense layers among the others"
