"""The `config.json` of nemoserve's own model class. The converter writes it, and the class reads it."""

import math
from typing import Literal, TypedDict

from nemoserve.families.falcon import ParallelLayer
from nemoserve.families.gemma2 import SoftCaps
from nemoserve.families.gemma3 import LocalRope
from nemoserve.families.kin.gemma import EmbeddingScaling, PostNorms
from nemoserve.families.kin.layer_shapes import Form, LayerShape, LayerShapes
from nemoserve.families.olmoe import WideQkNorms
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.settings.experts import Experts
from nemoserve.families.settings.layers import Part
from nemoserve.json_types import JsonObject

MODEL_TYPE = "megatron_gpt"
CLASS_NAME = "MegatronGPTForCausalLM"
FORMAT_VERSION = 1


class LayerConfig(TypedDict):
    """What may differ from layer to layer."""

    attention: Form
    window: int | None  # How many tokens a token sees, itself included.
    rope: Literal["usual", "local", "absent"]  # A local one has `local_rope_theta` and no scaling.
    alibi_scale: float | None  # What ALiBi's slopes are multiplied by.
    mlp: Form | Literal["experts"]
    mlp_size: int


class ExpertsConfig(TypedDict):
    """The fields of `Experts`, with its groups laid flat."""

    total: int
    per_token: int
    size: int
    score_function: str
    normalised: bool
    has_selection_bias: bool
    scaling: float
    groups: int | None
    groups_per_token: int | None
    group_scored_by: int | None
    shared_size: int


class MegatronConfig(TypedDict):
    """The section `megatron`: all that the usual keys of a `config.json` cannot say."""

    format_version: int
    norm: str  # "rmsnorm" or "layernorm"
    norm_epsilon: float
    post_norm_epsilon: float | None  # Set if the outputs of the attention and the MLP are normalised.
    # Whether the MLP follows the attention, or runs beside it with a norm of its own or with the attention's.
    block: Literal["sequential", "parallel", "parallel with one norm"]
    gated_mlp: bool
    linear_bias: bool
    qkv_bias: bool
    qk_norm: Literal["each head", "all heads"] | None
    softmax_scale: float
    attention_cap: float | None
    logits_cap: float | None
    embedding_scale: float | None
    learned_positions: int | None  # The rows of their table.
    rope_interleaved: bool
    local_rope_theta: float | None
    experts: ExpertsConfig | None
    layers: list[LayerConfig]


def layer_shapes(model: Architecture) -> list[LayerShape]:
    """Each layer's shape, with the model's own sizes where it has none."""
    record = model.optional(LayerShapes)
    shapes = record.shapes if record else [LayerShape()] * len(model.layers)
    return [
        shape._replace(
            kv_groups=shape.kv_groups or model.attention.kv_groups, mlp_size=shape.mlp_size or model.mlp.size
        )
        for shape in shapes
    ]


def common_kv_groups(model: Architecture) -> int:
    """vLLM's attention backends take one number of KV heads for a whole model. A layer with fewer repeats its own."""
    return math.lcm(*(shape.kv_groups or 1 for shape in layer_shapes(model) if shape.attention == "usual"))


def own_config(model: Architecture) -> JsonObject:
    layers = [_layer_config(model, number, shape) for number, shape in enumerate(layer_shapes(model))]
    dense_sizes = [layer["mlp_size"] for layer in layers if layer["mlp"] == "usual"]
    config: JsonObject = {
        "num_key_value_heads": common_kv_groups(model),
        "intermediate_size": max(dense_sizes, default=model.mlp.size),
        "partial_rotary_factor": model.positions.fraction,
        "megatron": _megatron_config(model, layers),
    }
    if model.experts:  # By these keys vLLM and the sizing of memory know a mixture of experts.
        config |= {"num_experts": model.experts.total, "moe_intermediate_size": model.experts.size}
    return config


def _megatron_config(model: Architecture, layers: list[LayerConfig]) -> MegatronConfig:
    caps = model.own(SoftCaps)
    post_norms = model.optional(PostNorms)
    local_rope = model.optional(LocalRope)
    has_learned_positions = model.positions.kind == "learned_absolute"
    return MegatronConfig(
        format_version=FORMAT_VERSION,
        norm=model.norm.kind,
        norm_epsilon=model.norm.epsilon,
        post_norm_epsilon=post_norms.epsilon if post_norms else None,
        block=_block(model),
        gated_mlp=model.mlp.gated,
        linear_bias=model.linear_bias,
        qkv_bias=model.attention.qkv_bias,
        qk_norm=_qk_norm(model),
        softmax_scale=model.attention.scale or model.attention.head_size**-0.5,
        attention_cap=caps.attention,
        logits_cap=caps.final,
        embedding_scale=math.sqrt(model.hidden_size) if model.optional(EmbeddingScaling) else None,
        learned_positions=model.positions.context_length if has_learned_positions else None,
        rope_interleaved=model.positions.interleaved,
        local_rope_theta=local_rope.base if local_rope else None,
        experts=_experts_config(model.experts) if model.experts else None,
        layers=layers,
    )


def _block(model: Architecture) -> Literal["sequential", "parallel", "parallel with one norm"]:
    parallel = model.optional(ParallelLayer)
    if parallel is None:
        return "sequential"
    return "parallel" if parallel.has_two_norms else "parallel with one norm"


def _qk_norm(model: Architecture) -> Literal["each head", "all heads"] | None:
    if not model.attention.qk_norm:
        return None
    return "all heads" if model.optional(WideQkNorms) else "each head"


def _layer_config(model: Architecture, number: int, shape: LayerShape) -> LayerConfig:
    positions = model.positions
    is_windowed = model.attention.windowed_layers[number]
    alibi_scale = number + 1.0 if positions.alibi_grows_with_depth else 1.0
    layer = LayerConfig(
        attention=shape.attention,
        window=model.attention.window if is_windowed else None,
        rope="local" if is_windowed and model.optional(LocalRope) else "usual",
        alibi_scale=alibi_scale if positions.kind == "alibi" else None,
        mlp="experts" if Part.EXPERTS in model.layers[number] else shape.mlp,
        mlp_size=shape.mlp_size or model.mlp.size,
    )
    if positions.kind != "rope" or number in positions.layers_without_rope:
        layer["rope"] = "absent"
    return layer


def _experts_config(experts: Experts) -> ExpertsConfig:
    groups = experts.groups
    return ExpertsConfig(
        total=experts.total,
        per_token=experts.per_token,
        size=experts.size,
        score_function=experts.score_function,
        normalised=experts.normalised,
        has_selection_bias=experts.has_selection_bias,
        scaling=experts.scaling,
        groups=groups.total if groups else None,
        groups_per_token=groups.per_token if groups else None,
        group_scored_by=groups.scored_by if groups else None,
        shared_size=experts.shared_size,
    )
