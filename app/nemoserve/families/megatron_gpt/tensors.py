"""The tensor table of nemoserve's own model class. Its layers may differ, so each has rules of its own."""

from dataclasses import replace
from functools import partial

from nemoserve.checkpoint.weights.tensors import LazyTensor, concatenate
from nemoserve.families.falcon import ParallelLayer
from nemoserve.families.kin.gemma import PostNorms
from nemoserve.families.kin.layer_shapes import LayerShape
from nemoserve.families.megatron_gpt.config import common_kv_groups, layer_shapes
from nemoserve.families.olmoe import WideQkNorms
from nemoserve.families.rules import Rule, fused_norm, in_layers_with, linear, norm
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.settings.attention import Attention
from nemoserve.families.settings.layers import Part
from nemoserve.families.shared_rules import (
    HF_ATTENTION,
    HF_LAYER,
    HF_MLP,
    MEGATRON_ATTENTION,
    MEGATRON_MLP,
    attention,
    attention_norm,
    experts,
    final_norm,
    mlp,
    mlp_norm,
    qk_norms,
    shared_expert,
)
from nemoserve.families.splits import equal_pieces, split_qkv

_ATTENTION_NORM = f"{HF_LAYER}.input_layernorm"
_MLP_NORM = f"{HF_LAYER}.pre_mlp_layernorm"
# Without a gate, the first matrix is not called `up_proj`, which vLLM takes for a half of `gate_up_proj`.
_UNGATED_NAMES = ("in_proj", "down_proj")


def tensor_table(model: Architecture) -> list[Rule]:
    kv_groups = common_kv_groups(model)
    table = []
    for number, shape in enumerate(layer_shapes(model)):
        rules = _attention_rules(model, shape, kv_groups) + _mlp_rules(model, shape)
        numbered = (rule.in_layer(number, model.layers[number]) for rule in rules)
        table += [replace(rule, parts=()) for rule in numbered if rule is not None]
    if model.positions.kind == "learned_absolute":
        table_shape = (model.positions.context_length, model.hidden_size)
        table.append(Rule("embedding.position_embeddings", ("model.embed_positions",), table_shape))
    return [*table, final_norm(model)]


def _attention_rules(model: Architecture, shape: LayerShape, kv_groups: int) -> list[Rule]:
    if shape.attention == "absent":
        return []
    if shape.attention == "linear":
        return _linear_replacement(model, MEGATRON_ATTENTION, HF_ATTENTION, _ATTENTION_NORM)
    stored = replace(model.attention, kv_groups=shape.kv_groups or kv_groups)
    qkv, output = attention(replace(model, attention=stored))
    if stored.kv_groups != kv_groups:
        qkv = replace(qkv, split=partial(_split_and_repeat, stored=stored, kv_groups=kv_groups))
    head_norms = qk_norms(model)
    if model.optional(WideQkNorms):
        head_norms = [replace(rule, shape=(stored.heads * stored.head_size,)) for rule in head_norms]
    post_norm = _post_norm(model, output, "post_attention_layernorm")
    return [*attention_norm(model, _ATTENTION_NORM), qkv, *head_norms, output, *post_norm]


def _split_and_repeat(tensor: LazyTensor, stored: Attention, kv_groups: int) -> list[LazyTensor]:
    """Split QKV, and repeat each key and value head until there are `kv_groups` of them."""

    def repeated(heads: LazyTensor) -> LazyTensor:
        copies = kv_groups // stored.kv_groups
        return concatenate([head for head in equal_pieces(heads, stored.kv_groups) for _ in range(copies)])

    queries, keys, values = split_qkv(tensor, stored)
    return [queries, repeated(keys), repeated(values)]


def _mlp_rules(model: Architecture, shape: LayerShape) -> list[Rule]:
    if shape.mlp == "absent":
        return []
    if shape.mlp == "linear":
        return _linear_replacement(model, MEGATRON_MLP, HF_MLP, _MLP_NORM)
    parallel = model.optional(ParallelLayer)
    rules = [] if parallel and not parallel.has_two_norms else mlp_norm(model, _MLP_NORM)
    sized = replace(model, mlp=replace(model.mlp, size=shape.mlp_size or model.mlp.size))
    first, output = mlp(sized, names=None if model.mlp.gated else _UNGATED_NAMES)
    rules += [first, output, *_post_norm(model, output, "post_mlp_layernorm")]
    if model.experts:
        rules += experts(model) + shared_expert(model)
    return rules


def _post_norm(model: Architecture, output: Rule, name: str) -> list[Rule]:
    if not model.optional(PostNorms):
        return []
    return in_layers_with(output.parts, [norm(model, f"{output.source}.post_layernorm", f"{HF_LAYER}.{name}")])


def _linear_replacement(model: Architecture, source: str, target: str, norm_target: str) -> list[Rule]:
    square = linear(model, source, f"{target}.linear", (model.hidden_size, model.hidden_size))
    return in_layers_with(Part.ATTENTION, [fused_norm(model, source, norm_target), square])
