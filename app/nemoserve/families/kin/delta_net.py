"""The gated delta net and the gated attention between which Qwen3-Next and Qwen 3.5 alternate."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Self

from nemoserve.checkpoint.setting_types import count
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.families.rules import Rule, Split, fused_norm, in_layers_with
from nemoserve.families.settings.architecture import Architecture, OwnSettings, Traits
from nemoserve.families.settings.layers import Layer, Part, has_part
from nemoserve.families.shared_rules import HF_LAYER, MEGATRON_ATTENTION, llama_decoder, qk_norms
from nemoserve.families.traits import (
    ALWAYS,
    EITHER,
    LLAMA_LIKE,
    AllowedTraits,
)
from nemoserve.json_types import JsonObject

HF_DELTA_NET = f"{HF_LAYER}.linear_attn"
TRAITS: AllowedTraits = {
    **LLAMA_LIKE,
    "gated delta net": ALWAYS,
    "attention_output_gate": ALWAYS,
    "qk_layernorm": ALWAYS,
    "rotary_percent below 1": EITHER,
    "rope scaling": (False, "linear", "yarn"),  # Megatron's hybrid model passes over Llama 3.1's.
}
_SETTINGS = (
    "linear_num_key_heads",
    "linear_key_head_dim",
    "linear_num_value_heads",
    "linear_value_head_dim",
    "linear_conv_kernel_dim",
)


@dataclass(frozen=True)
class DeltaNet(OwnSettings):
    """The sizes of a gated delta net, which is a kind of linear attention."""

    key_heads: int
    key_head_size: int
    value_heads: int
    value_head_size: int
    convolution_width: int

    @classmethod
    def read(cls, config: TrainingConfig, layers: Sequence[Layer]) -> Self | None:
        if not has_part(layers, Part.DELTA_NET):
            config.pass_over(*_SETTINGS, because="the model has no gated delta net")
            return None
        return cls(*(config.require(count, name) for name in _SETTINGS))

    def traits(self) -> Traits:
        return {"gated delta net": True}

    @property
    def projected_rows(self) -> dict[str, int]:
        """The pieces of the input projection, in Megatron's order. The first three also pass the convolution."""
        keys = self.key_heads * self.key_head_size
        values = self.value_heads * self.value_head_size
        heads = self.value_heads
        return {"query": keys, "key": keys, "value": values, "z": values, "beta": heads, "alpha": heads}


def decoder(model: Architecture, in_proj_names: tuple[str, ...], split_in_proj: Split) -> list[Rule]:
    """All of the decoder but its MLPs. The two families cut the delta net's input projection in different ways."""
    net = model.own(DeltaNet)
    projected = tuple(net.projected_rows.items())
    convolved = projected[:3]
    in_proj = Rule(
        f"{MEGATRON_ATTENTION}.in_proj",
        tuple(f"{HF_DELTA_NET}.{name}" for name in in_proj_names),
        shape=(sum(rows for _, rows in projected), model.hidden_size),
        split=split_in_proj,
        stored_pieces=projected,
    )

    def renamed(source: str, target: str, *shape: int) -> Rule:
        return Rule(f"{MEGATRON_ATTENTION}.{source}", (f"{HF_DELTA_NET}.{target}",), shape)

    convolution = renamed("conv1d", "conv1d", sum(rows for _, rows in convolved), 1, net.convolution_width)
    rules = [
        fused_norm(model, f"{MEGATRON_ATTENTION}.in_proj", f"{HF_LAYER}.input_layernorm"),
        in_proj,
        replace(convolution, stored_pieces=convolved),
        *(replace(renamed(name, name, net.value_heads), is_module=False) for name in ("A_log", "dt_bias")),
        # This is the one norm to whose gain the Hugging Face classes do not add 1.
        replace(renamed("out_norm", "norm", net.value_head_size), shift=int(model.norm.zero_centered_gain)),
        renamed("out_proj", "out_proj", model.hidden_size, net.value_heads * net.value_head_size),
    ]
    return in_layers_with(Part.DELTA_NET, rules) + llama_decoder(model) + qk_norms(model)


def config(model: Architecture) -> JsonObject:
    return {
        "rms_norm_eps": model.norm.epsilon,
        "attention_bias": False,
        "partial_rotary_factor": model.positions.fraction,
        "layer_types": ["linear_attention" if Part.DELTA_NET in layer else "full_attention" for layer in model.layers],
        **dict(zip(_SETTINGS, astuple(model.own(DeltaNet)), strict=True)),
    }
