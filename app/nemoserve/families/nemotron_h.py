"""Nemotron-H and Nemotron 3: each layer is Mamba 2, attention, an MLP or experts, and there is no RoPE."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from nemoserve.checkpoint.model_code import BRIDGE, NEMO, nvidia_classes
from nemoserve.checkpoint.setting_types import count
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.families.family import ROPE_KEYS, Family
from nemoserve.families.kin import deepseek
from nemoserve.families.rules import Rule, fused_norm, in_layers_with
from nemoserve.families.settings.architecture import Architecture, OwnSettings, Traits
from nemoserve.families.settings.experts import GROUP_SCORE
from nemoserve.families.settings.layers import Layer, Part, has_part
from nemoserve.families.shared_rules import (
    MEGATRON_LAYER,
    attention,
    attention_norm,
    experts,
    final_norm,
    mlp,
    mlp_norm,
    shared_expert,
)
from nemoserve.families.traits import (
    ALWAYS,
    ANY_HEAD_SIZE,
    GROUP_SCORE_ADVICE,
    SIGMOID_ROUTING,
)
from nemoserve.json_types import JsonObject

_LAYER = "backbone.layers.{layer}"
_MIXER = f"{_LAYER}.mixer"  # The one block of a layer, whichever kind it is.
_MEGATRON_MIXER = f"{MEGATRON_LAYER}.mixer"
# Megatron's Mamba has these built in.
_CONVOLUTION_WIDTH = 4
_EXPANSION = 2
_MIXER_EPSILON = 1e-5
_SETTINGS = ("mamba_state_dim", "mamba_head_dim", "mamba_num_groups", "mamba_num_heads")
_NO_LOWER_BOUND = (
    1e-20  # transformers clamps the time step at `time_step_min`, and takes its logarithm. Megatron does not.
)


@dataclass(frozen=True)
class Mamba(OwnSettings):
    """The sizes of a Mamba 2 layer."""

    heads: int
    head_size: int
    groups: int
    state_size: int

    @classmethod
    def read(cls, config: TrainingConfig, layers: Sequence[Layer]) -> Self | None:
        if not has_part(layers, Part.MAMBA):
            config.pass_over(*_SETTINGS, because="the model has no Mamba layer")
            return None
        head_size = config.get(count, "mamba_head_dim", default=64)
        usual_heads = _EXPANSION * config.require(count, "hidden_size") // head_size
        return cls(
            heads=config.get(count, "mamba_num_heads", default=usual_heads),
            head_size=head_size,
            groups=config.get(count, "mamba_num_groups", default=8),
            state_size=config.get(count, "mamba_state_dim", default=128),
        )

    def traits(self) -> Traits:
        return {"Mamba layers": True}


def _tensor_table(model: Architecture) -> list[Rule]:
    rules = in_layers_with(Part.MAMBA, _mamba(model))
    rules += attention_norm(model, f"{_LAYER}.norm") + attention(model, _MIXER)
    rules += mlp_norm(model, f"{_LAYER}.norm") + mlp(model, _MIXER)
    if model.experts:
        rules += experts(model, _MIXER) + shared_expert(model, f"{_MIXER}.shared_experts")
    return [*rules, final_norm(model, "backbone.norm_f")]


def _mamba(model: Architecture) -> list[Rule]:
    mamba = model.own(Mamba)
    inner_size = mamba.heads * mamba.head_size
    state_rows = mamba.groups * mamba.state_size
    convolved = (("x", inner_size), ("B", state_rows), ("C", state_rows))
    projected = (("z", inner_size), *convolved, ("dt", mamba.heads))

    def same_name(name: str, *shape: int) -> Rule:
        return Rule(f"{_MEGATRON_MIXER}.{name}", (f"{_MIXER}.{name}",), shape)

    in_proj = same_name("in_proj", sum(rows for _, rows in projected), model.hidden_size)
    convolution = same_name("conv1d", sum(rows for _, rows in convolved), 1, _CONVOLUTION_WIDTH)
    return [
        fused_norm(model, f"{_MEGATRON_MIXER}.in_proj", f"{_LAYER}.norm"),
        replace(in_proj, stored_pieces=projected),
        replace(convolution, stored_pieces=convolved, has_bias=True),
        *(replace(same_name(name, mamba.heads), is_module=False) for name in ("A_log", "D", "dt_bias")),
        same_name("norm", inner_size),  # Its gain is never zero-centred.
        same_name("out_proj", model.hidden_size, inner_size),
    ]


def _config(model: Architecture) -> JsonObject:
    mamba = model.own(Mamba)
    config = {
        "hybrid_override_pattern": "".join(part for layer in model.layers for part in layer),
        "layer_norm_epsilon": model.norm.epsilon,
        "mlp_hidden_act": model.mlp.activation,
        "mamba_num_heads": mamba.heads,
        "mamba_head_dim": mamba.head_size,
        "n_groups": mamba.groups,
        "ssm_state_size": mamba.state_size,
        "conv_kernel": _CONVOLUTION_WIDTH,
        "time_step_min": _NO_LOWER_BOUND,
    }
    if model.experts is None:
        return config
    shared = {"n_shared_experts": 1, "moe_shared_expert_intermediate_size": model.experts.shared_size}
    return config | deepseek.experts_config(model) | shared


def _limits(model: Architecture) -> dict[str, bool]:
    routed = model.experts
    if routed is None:
        return {}
    return {
        "moe_router_enable_expert_bias: false": not routed.has_selection_bias,
        "experts without a moe_shared_expert_intermediate_size": not routed.shared_size,
    }


def _notes(model: Architecture) -> list[str]:
    if model.norm.epsilon == _MIXER_EPSILON:
        return []
    return [
        f"Megatron gives the norm inside each Mamba layer the epsilon {_MIXER_EPSILON}, but transformers and vLLM give "
        f"it the model's {model.norm.epsilon}, so the logits differ slightly."
    ]


FAMILY = Family(
    name="nemotron_h",
    hf_class="NemotronHForCausalLM",
    allowed_traits={
        **ANY_HEAD_SIZE,
        **{trait: (False, *values) for trait, values in SIGMOID_ROUTING.items()},  # It need not have experts.
        "moe_shared_expert_intermediate_size": (False, "a multiple of an expert's", "no multiple of an expert's"),
        "moe_layer_freq": (False, "dense layers first", "dense layers among the others"),
        "normalization": ("rmsnorm",),
        "activation": ("relu2",),
        "position_embedding_type": ("none",),
        "hybrid_layer_pattern": ALWAYS,
        "Mamba layers": ALWAYS,
    },
    limits=_limits,
    advice={GROUP_SCORE: GROUP_SCORE_ADVICE},
    notes=_notes,
    own_settings=(Mamba,),
    presets="|".join(
        (
            nvidia_classes(
                r"NemotronH(Model\d+B)?|NemotronNano(\d+Bv2)?|Nemotron3Nano|SSM|(Base|NVIDIA)?Mamba(Hybrid)?"
            ),
            rf"({NEMO}|{BRIDGE})[\w.]+\.(NemotronHConfigBase|NemotronNano(ModelProvider)?\d+Bv2)",
        )
    ),
    tensor_table=_tensor_table,
    embedding_name="backbone.embeddings.weight",
    can_tie_embeddings=False,
    own_config=_config,
    omitted_config_keys=(*ROPE_KEYS, "hidden_act", "first_k_dense_replace"),
)
