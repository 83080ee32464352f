"""gpt-oss: attention with sinks and a window on every other layer, YaRN, and experts with biases and a clamped GLU."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from nemoserve.checkpoint.dialects.megatron_bridge import is_at_least
from nemoserve.checkpoint.model_code import nvidia_classes
from nemoserve.checkpoint.setting_types import number, number_or_zero, text
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.checkpoint.weights.tensors import LazyTensor, stack
from nemoserve.families.family import Family
from nemoserve.families.rules import Rule, in_layers_with, linear, single_tensor
from nemoserve.families.settings.architecture import Architecture, OwnSettings, Traits
from nemoserve.families.settings.layers import Layer, Part
from nemoserve.families.settings.positions import yarn_magnitude
from nemoserve.families.shared_rules import (
    HF_ATTENTION,
    HF_MLP,
    MEGATRON_ATTENTION,
    MEGATRON_EXPERT,
    MEGATRON_MLP,
    attention,
    attention_norm,
    final_norm,
    mlp_norm,
)
from nemoserve.families.splits import split_gated
from nemoserve.families.traits import ALWAYS, EITHER, LLAMA_LIKE, SOFTMAX_ROUTING
from nemoserve.json_types import JsonObject

_EPSILON_IN_VLLM = 1e-5
# Megatron-Bridge 0.3 gives its model these values, but does not save them.
_UNSAVED_YARN = {
    "yarn_rotary_scaling_factor": 32.0,
    "yarn_original_max_position_embeddings": 4096,
    "yarn_correction_range_round_to_int": False,
}


@dataclass(frozen=True)
class SinksAndClamp(OwnSettings):
    """The softmax has a learned term for each head that takes up attention, and the MLP's values are clamped."""

    softmax_type: str
    clamp: float | None
    linear_offset: float  # It is added to the up projection.

    @classmethod
    def read(cls, config: TrainingConfig, layers: Sequence[Layer]) -> Self:
        softmax_type = config.get(text, "softmax_type", default=None) or "vanilla"
        if softmax_type == "learnable" and is_at_least(config, (0, 3)) and not is_at_least(config, (0, 4)):
            for name, value in _UNSAVED_YARN.items():
                config.imply(name, value)
        clamp = config.get(number, "activation_func_clamp_value", default=None)
        return cls(softmax_type, clamp, config.get(number_or_zero, "glu_linear_offset", default=None) or 0.0)

    def traits(self) -> Traits:
        return {
            "softmax_type": self.softmax_type != "vanilla" and self.softmax_type,
            "activation_func_clamp_value": self.clamp is not None and str(self.clamp),
            "glu_linear_offset": self.linear_offset != 0 and str(self.linear_offset),
        }


def _tensor_table(model: Architecture) -> list[Rule]:
    qkv, output = attention(model)
    if (divisor := _yarn_divisor(model)) != 1:
        qkv = replace(qkv, divisors=(divisor, divisor, 1))
    sinks = single_tensor(
        f"{MEGATRON_ATTENTION}.core_attention.softmax_offset", f"{HF_ATTENTION}.sinks", (model.attention.heads,)
    )
    attention_rules = [*attention_norm(model), qkv, output, *in_layers_with(Part.ATTENTION, [sinks])]
    return [*attention_rules, *mlp_norm(model), *in_layers_with(Part.EXPERTS, _experts(model)), final_norm(model)]


def _yarn_divisor(model: Architecture) -> float:
    """vLLM always multiplies queries and keys by YaRN's usual magnitude. Dividing their weights gives any other."""
    yarn = model.positions.scaling
    assert yarn is not None
    usual = yarn_magnitude(yarn["factor"])
    return usual / float(yarn.get("attention_factor", usual))


def _experts(model: Architecture) -> list[Rule]:
    """Hugging Face keeps all experts in one tensor, with each matrix transposed, and gate and up alternating."""
    size = model.routed.size
    hidden_size = model.hidden_size

    def stacked(source: str, target: str, *shape: int) -> Rule:
        return single_tensor(f"{MEGATRON_EXPERT}.{source}", f"{HF_MLP}.experts.{target}", shape)

    gate_and_up = stacked("linear_fc1.weight", "gate_up_proj", 2 * size, hidden_size)
    gate_and_up_bias = stacked("linear_fc1.bias", "gate_up_proj_bias", 2 * size)
    return [
        linear(model, f"{MEGATRON_MLP}.router", f"{HF_MLP}.router", (model.routed.total, hidden_size)),
        replace(gate_and_up, split=_pair_gate_with_up, merges_last_axes=True),
        replace(gate_and_up_bias, split=_pair_gate_with_up, merges_last_axes=True),
        replace(stacked("linear_fc2.weight", "down_proj", hidden_size, size), transposed=True),
        stacked("linear_fc2.bias", "down_proj_bias", hidden_size),
    ]


def _pair_gate_with_up(tensor: LazyTensor) -> list[LazyTensor]:
    """Turn [gate rows; up rows] into [columns, rows, 2], or a bias into [rows, 2]."""
    is_weight = len(tensor.shape) == 2
    halves = [half.transposed() if is_weight else half for half in split_gated(tensor)]
    return [stack(halves, axis=len(tensor.shape))]


def _config(model: Architecture) -> JsonObject:
    yarn = model.positions.scaling or {}
    return {
        "rms_norm_eps": model.norm.epsilon,
        "hidden_act": "silu",  # As the published configs have it. The class does not read it.
        "attention_bias": True,
        "sliding_window": model.attention.window,
        "layer_types": model.attention.layer_types,
        "rope_scaling": {key: value for key, value in yarn.items() if key != "attention_factor"},
        "num_local_experts": model.routed.total,
        "num_experts_per_tok": model.routed.per_token,
        "swiglu_limit": model.own(SinksAndClamp).clamp,
    }


def _limits(model: Architecture) -> dict[str, bool]:
    even_layers = tuple(layer % 2 == 0 for layer in range(len(model.layers)))
    return {
        f"a layernorm_epsilon other than {_EPSILON_IN_VLLM}": model.norm.epsilon != _EPSILON_IN_VLLM,
        "a window_attn_skip_freq other than 2": model.attention.windowed_layers != even_layers,
    }


FAMILY = Family(
    name="gpt_oss",
    hf_class="GptOssForCausalLM",
    allowed_traits={
        **LLAMA_LIKE,
        **SOFTMAX_ROUTING,
        "activation": ("quick_gelu",),
        "add_bias_linear": ALWAYS,
        "window_size": ALWAYS,
        "window_attn_skip_freq": EITHER,
        "rope scaling": ("yarn",),
        "softmax_type": ("learnable",),
        # vLLM's kernels have these two values built in.
        "activation_func_clamp_value": ("7.0",),
        "glu_linear_offset": ("1.0",),
    },
    limits=_limits,
    own_settings=(SinksAndClamp,),
    presets=nvidia_classes("GPTOSS"),
    tensor_table=_tensor_table,
    can_tie_embeddings=False,
    own_config=_config,
)
