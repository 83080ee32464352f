"""The pieces of a tensor table that several families have in common."""

from nemoserve.checkpoint.weights.tensors import Shape
from nemoserve.families.rules import Rule, linear, norm, split_gated, split_qkv
from nemoserve.families.settings.architecture import Architecture

MEGATRON_LAYER = "decoder.layers.{layer}"
HF_LAYER = "model.layers.{layer}"


def _qkv_shape(model: Architecture) -> Shape:
    attention = model.attention
    fused_heads = attention.heads + 2 * attention.kv_groups
    return (fused_heads * attention.head_size, model.hidden_size)


def _attention_output_shape(model: Architecture) -> Shape:
    return (model.hidden_size, model.attention.heads * model.attention.head_size)


def _gate_and_up_shape(model: Architecture) -> Shape:
    return (2 * model.mlp.size, model.hidden_size)


def _up_shape(model: Architecture) -> Shape:
    return (model.mlp.size, model.hidden_size)


def _down_shape(model: Architecture) -> Shape:
    return (model.hidden_size, model.mlp.size)


# All of a Llama-like decoder but its MLPs.
ATTENTION_AND_NORMS = (
    norm(f"{MEGATRON_LAYER}.input_layernorm", f"{HF_LAYER}.input_layernorm"),
    Rule(
        f"{MEGATRON_LAYER}.self_attention.linear_qkv",
        (f"{HF_LAYER}.self_attn.q_proj", f"{HF_LAYER}.self_attn.k_proj", f"{HF_LAYER}.self_attn.v_proj"),
        shape=_qkv_shape,
        split=split_qkv,
        has_bias=lambda model: model.attention.qkv_bias,
    ),
    linear(
        f"{MEGATRON_LAYER}.self_attention.linear_proj", f"{HF_LAYER}.self_attn.o_proj", shape=_attention_output_shape
    ),
    norm(f"{MEGATRON_LAYER}.pre_mlp_layernorm", f"{HF_LAYER}.post_attention_layernorm"),
    norm("decoder.final_layernorm", "model.norm"),
)


def gated_mlp(source: str, target: str, *, gate: str, up: str, down: str) -> tuple[Rule, ...]:
    """Make the rules for the gated MLP at `source`, whose three matrices get these names under `target`."""
    gate_and_up = (f"{target}.{gate}", f"{target}.{up}")
    return (
        linear(f"{source}.linear_fc1", *gate_and_up, shape=_gate_and_up_shape, split=split_gated),
        linear(f"{source}.linear_fc2", f"{target}.{down}", shape=_down_shape),
    )


def plain_mlp(*, up: str, down: str) -> tuple[Rule, ...]:
    """Make the rules for an MLP without a gate, whose two matrices get these names."""
    return (
        linear(f"{MEGATRON_LAYER}.mlp.linear_fc1", f"{HF_LAYER}.mlp.{up}", shape=_up_shape),
        linear(f"{MEGATRON_LAYER}.mlp.linear_fc2", f"{HF_LAYER}.mlp.{down}", shape=_down_shape),
    )


GATED_MLP = gated_mlp(f"{MEGATRON_LAYER}.mlp", f"{HF_LAYER}.mlp", gate="gate_proj", up="up_proj", down="down_proj")
