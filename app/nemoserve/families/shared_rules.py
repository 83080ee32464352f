"""The pieces of a tensor table that several families have in common."""

from dataclasses import replace
from functools import partial

from nemoserve.families.rules import EXPERT, Rule, in_layers_with, linear, norm, single_tensor
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.settings.layers import Part
from nemoserve.families.splits import qkv_rows, regroup_qkv, split_gated, split_qkv

MEGATRON_LAYER = "decoder.layers.{layer}"
MEGATRON_ATTENTION = f"{MEGATRON_LAYER}.self_attention"
MEGATRON_MLP = f"{MEGATRON_LAYER}.mlp"
MEGATRON_EXPERT = f"{MEGATRON_MLP}.experts.{EXPERT}"
HF_LAYER = "model.layers.{layer}"
HF_ATTENTION = f"{HF_LAYER}.self_attn"
HF_MLP = f"{HF_LAYER}.mlp"


def llama_decoder(model: Architecture) -> list[Rule]:
    """All of a Llama-like decoder but its MLPs: the attention, and the norms."""
    return [*attention_norm(model), *attention(model), *mlp_norm(model), final_norm(model)]


def attention_norm(model: Architecture, target: str = f"{HF_LAYER}.input_layernorm") -> list[Rule]:
    return in_layers_with(Part.ATTENTION, [norm(model, f"{MEGATRON_LAYER}.input_layernorm", target)])


def mlp_norm(model: Architecture, target: str = f"{HF_LAYER}.post_attention_layernorm") -> list[Rule]:
    return in_layers_with((Part.MLP, Part.EXPERTS), [norm(model, f"{MEGATRON_LAYER}.pre_mlp_layernorm", target)])


def final_norm(model: Architecture, target: str = "model.norm") -> Rule:
    return norm(model, "decoder.final_layernorm", target)


def attention(model: Architecture, target: str = HF_ATTENTION) -> list[Rule]:
    """The two rules of an attention layer: Q, K and V as three modules, and then the output."""
    qkv = Rule(
        f"{MEGATRON_ATTENTION}.linear_qkv",
        (f"{target}.q_proj", f"{target}.k_proj", f"{target}.v_proj"),
        shape=(qkv_rows(model.attention), model.hidden_size),
        split=partial(split_qkv, attention=model.attention),
        has_bias=model.attention.qkv_bias,
        fuses="qkv",
    )
    return in_layers_with(Part.ATTENTION, [qkv, _attention_output(model, f"{target}.o_proj")])


def fused_attention(model: Architecture, *, qkv: str, output: str, in_groups: bool = False) -> list[Rule]:
    """The attention of a class that keeps Q, K and V in one module: one after the other, or `in_groups` as stored."""
    shape = (qkv_rows(model.attention), model.hidden_size)
    stored = Rule(f"{MEGATRON_ATTENTION}.linear_qkv", (qkv,), shape, has_bias=model.attention.qkv_bias)
    regrouped = replace(stored, split=partial(regroup_qkv, attention=model.attention))
    return in_layers_with(Part.ATTENTION, [stored if in_groups else regrouped, _attention_output(model, output)])


def _attention_output(model: Architecture, target: str) -> Rule:
    shape = (model.hidden_size, model.attention.heads * model.attention.head_size)
    return linear(model, f"{MEGATRON_ATTENTION}.linear_proj", target, shape)


def qk_norms(model: Architecture) -> list[Rule]:
    """The norms of each query head and each key head, if the model has them."""
    rules = [
        norm(model, f"{MEGATRON_ATTENTION}.{side}_layernorm", f"{HF_ATTENTION}.{side}_norm", model.attention.head_size)
        for side in "qk"
    ]
    return in_layers_with(Part.ATTENTION, rules if model.attention.qk_norm else [])


def mlp(model: Architecture, target: str = HF_MLP, names: tuple[str, ...] | None = None) -> list[Rule]:
    """The rules of the dense MLP. `names` are those of its matrices under `target`, as `feed_forward` takes them."""
    return in_layers_with(Part.MLP, feed_forward(model, MEGATRON_MLP, target, model.mlp.size, names))


def experts(model: Architecture, target: str = HF_MLP, names: tuple[str, ...] | None = None) -> list[Rule]:
    """The rules of the router and of the experts that it chooses among."""
    routed = model.routed
    rules = [Rule(f"{MEGATRON_MLP}.router", (f"{target}.gate",), (routed.total, model.hidden_size))]
    if routed.has_selection_bias:
        bias_name = f"{target}.gate.e_score_correction_bias"
        rules.append(single_tensor(f"{MEGATRON_MLP}.router.expert_bias", bias_name, (routed.total,)))
    rules += feed_forward(model, MEGATRON_EXPERT, f"{target}.experts.{EXPERT}", routed.size, names)
    return in_layers_with(Part.EXPERTS, rules)


def shared_expert(model: Architecture, target: str = f"{HF_MLP}.shared_experts") -> list[Rule]:
    """The rules of the expert that takes every token, if the model has one."""
    size = model.routed.shared_size
    rules = feed_forward(model, f"{MEGATRON_MLP}.shared_experts", target, size) if size else []
    return in_layers_with(Part.EXPERTS, rules)


def feed_forward(
    model: Architecture, source: str, target: str, size: int, names: tuple[str, ...] | None = None
) -> list[Rule]:
    """The two rules of any MLP of this size.

    `names` are Hugging Face's for gate, up and down. Give only two if there is no gate, or if gate and up stay fused.
    """
    usual_names = ("gate_proj", "up_proj", "down_proj") if model.mlp.gated else ("up_proj", "down_proj")
    *first_targets, down_target = (f"{target}.{name}" for name in names or usual_names)
    first_shape = (2 * size if model.mlp.gated else size, model.hidden_size)
    first = Rule(f"{source}.linear_fc1", tuple(first_targets), first_shape, has_bias=model.linear_bias)
    if len(first_targets) == 2:
        first = replace(first, split=split_gated, fuses="gate and up")
    return [first, linear(model, f"{source}.linear_fc2", down_target, (model.hidden_size, size))]
