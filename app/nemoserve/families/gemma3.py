"""Gemma 3, for text: a Gemma 2 with Q and K norms, whose windowed layers have a RoPE of their own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from nemoserve.checkpoint.dialects.megatron_bridge import is_at_least
from nemoserve.checkpoint.model_code import BRIDGE, NEMO, nvidia_classes
from nemoserve.checkpoint.setting_types import count, number
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.families.family import Family, OwnCode
from nemoserve.families.kin import gemma
from nemoserve.families.settings.architecture import Architecture, OwnSettings, Traits
from nemoserve.families.settings.layers import Layer, layer_numbers
from nemoserve.families.settings.unsupported import inexpressible
from nemoserve.families.traits import ALWAYS
from nemoserve.json_types import JsonObject

_LOCAL_BASE = "local_rotary_base"


@dataclass(frozen=True)
class LocalRope(OwnSettings):
    """The windowed layers rotate by this base, and with no scaling."""

    base: float

    @classmethod
    def read(cls, config: TrainingConfig, layers: Sequence[Layer]) -> Self | None:
        base = config.get(number, _LOCAL_BASE, default=None)
        return None if base is None else cls(base)

    def traits(self) -> Traits:
        return {"two values of rotary_base": True}


def _imply_settings(config: TrainingConfig) -> None:
    """Gemma 3's classes give several of Megatron's keys a meaning of their own."""
    gemma.imply_embedding_scaling(config)
    gemma.imply_post_norms(config)
    config.imply("qk_layernorm", True)

    window = config.require(count, "window_size")
    counts_the_token_itself = is_at_least(config, (0, 4))
    config.restate("window_size", [window - 1 if counts_the_token_itself else window, 0])
    config.imply("window_attn_skip_freq", _read_windowed_layers(config))

    local_base, global_base = config.require(_two_numbers, "rotary_base")
    config.imply(_LOCAL_BASE, local_base)
    config.restate("rotary_base", global_base)
    config.imply("rotary_percent", 1.0)
    config.imply("rope_scaling", False)
    if (for_all_layers := config.get(number, "seq_len_interpolation_factor", default=None)) not in (None, 1):
        raise inexpressible("seq_len_interpolation_factor", for_all_layers)
    config.restate("seq_len_interpolation_factor", config.get(number, "rope_scaling_factor", default=1.0))


def _read_windowed_layers(config: TrainingConfig) -> list[bool]:
    recorded = config.peek("interleaved_attn_pattern").value
    if isinstance(recorded, list) and all(isinstance(kind, str) for kind in recorded):
        return [kind == "sliding_attention" for kind in recorded]
    local_layers, global_layers = map(int, config.require(_two_numbers, "interleaved_attn_pattern"))
    period = max(1, local_layers + global_layers)
    if not is_at_least(config, (0, 8)):  # Earlier releases have one global layer in a period, whatever is recorded.
        local_layers = period - 1
    return [layer % period < local_layers for layer in layer_numbers(config)]


def _two_numbers(value: object) -> list[float]:
    if not isinstance(value, list) or len(value) != 2:
        raise ValueError("it must be two numbers, for the local layers and for the global ones")
    return [number(item) for item in value]


def _config(model: Architecture) -> JsonObject:
    return gemma.post_norm_config(model) | {"rope_local_base_freq": model.own(LocalRope).base}


FAMILY = Family(
    name="gemma3_text",
    hf_class="Gemma3ForCausalLM",
    allowed_traits={
        **gemma.POST_NORM_TRAITS,
        "qk_layernorm": ALWAYS,
        "two values of rotary_base": ALWAYS,
        "rope scaling": (False, "linear"),
    },
    limits=gemma.post_norm_limits,
    notes=gemma.post_norm_notes,
    own_settings=(gemma.EmbeddingScaling, gemma.PostNorms, LocalRope),
    own_code=OwnCode(nvidia_classes("Gemma3"), _imply_settings),
    presets=rf"({NEMO}|{BRIDGE})[\w.]+\.gemma3_layer_spec",
    tensor_table=gemma.post_norm_table,
    zero_centered_gain=True,
    own_config=_config,
    omitted_config_keys=("hidden_act",),
    adds_bos=True,
    optional_tokens=("<image_soft_token>",),  # The 1B shares its tokenizer with the models that take images.
)
