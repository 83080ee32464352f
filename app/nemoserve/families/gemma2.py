"""Gemma 2: a Gemma with four norms in each layer, capped logits, and a window on every other layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from nemoserve.checkpoint.dialects.megatron_bridge import is_at_least
from nemoserve.checkpoint.model_code import BRIDGE, NEMO, nvidia_classes
from nemoserve.checkpoint.setting_types import number, number_or_zero
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.families.family import Family, OwnCode
from nemoserve.families.kin import gemma
from nemoserve.families.settings.architecture import Architecture, OwnSettings, Traits
from nemoserve.families.settings.layers import Layer, layer_numbers
from nemoserve.families.settings.unsupported import inexpressible
from nemoserve.families.traits import EITHER
from nemoserve.json_types import JsonObject


@dataclass(frozen=True)
class SoftCaps(OwnSettings):
    """The attention scores and the final logits are squeezed by a tanh to stay within these bounds."""

    attention: float | None
    final: float | None

    @classmethod
    def read(cls, config: TrainingConfig, layers: Sequence[Layer]) -> Self:
        return cls(
            attention=config.get(number_or_zero, "attn_logit_softcapping", default=None) or None,
            final=config.get(number_or_zero, "final_logit_softcapping", default=None) or None,
        )

    def traits(self) -> Traits:
        return {"attn_logit_softcapping": bool(self.attention), "final_logit_softcapping": bool(self.final)}


def _imply_settings(config: TrainingConfig) -> None:
    if config.peek("apply_query_key_layer_scaling").value:  # Gemma 2's attention then widens its cap layer by layer.
        raise inexpressible("apply_query_key_layer_scaling", True)
    gemma.imply_embedding_scaling(config)
    gemma.imply_post_norms(config)
    config.imply("qk_layernorm", False)
    config.imply("softmax_scale", config.require(number, "query_pre_attn_scalar") ** -0.5)
    first_windowed = 0 if is_at_least(config, (0, 6)) else 1  # The original has 0.
    config.imply("window_attn_skip_freq", [int(layer % 2 == first_windowed) for layer in layer_numbers(config)])


def _config(model: Architecture) -> JsonObject:
    caps = model.own(SoftCaps)
    return gemma.post_norm_config(model) | {
        "attn_logit_softcapping": caps.attention,
        "final_logit_softcapping": caps.final,
    }


FAMILY = Family(
    name="gemma2",
    hf_class="Gemma2ForCausalLM",
    allowed_traits={**gemma.POST_NORM_TRAITS, "attn_logit_softcapping": EITHER, "final_logit_softcapping": EITHER},
    limits=gemma.post_norm_limits,
    notes=gemma.post_norm_notes,
    own_settings=(gemma.EmbeddingScaling, gemma.PostNorms, SoftCaps),
    own_code=OwnCode(rf"({NEMO}|{BRIDGE})[\w.]+\.Gemma2Model(Provider\w*)?|megatron_gemma2", _imply_settings),
    presets=rf"{nvidia_classes('Gemma2')}|({NEMO}|{BRIDGE})[\w.]+\.gemma2_layer_spec",
    tensor_table=gemma.post_norm_table,
    zero_centered_gain=True,
    own_config=_config,
    omitted_config_keys=("hidden_act",),
    adds_bos=True,
)
