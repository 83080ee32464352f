"""How a model tells where each token stands, and how many tokens it takes."""

import math
from dataclasses import dataclass

from nemoserve.checkpoint.dialects.registry import spellings_of
from nemoserve.checkpoint.setting_types import count, flag, frequency, number, number_or_zero, text
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.errors import UnsupportedError
from nemoserve.families.settings.layers import checked_per_layer
from nemoserve.families.settings.unsupported import inexpressible
from nemoserve.json_types import JsonObject

_ROTARY_KINDS = ("rope", "mrope", "yarn")
_LLAMA3_SETTINGS = ("rope_scaling_factor", "low_freq_factor", "high_freq_factor", "old_context_len")
_SCALING_SETTINGS = ("rope_scaling", "seq_len_interpolation_factor", *_LLAMA3_SETTINGS)
_YARN_SETTINGS = (
    "yarn_original_max_position_embeddings",
    "yarn_beta_fast",
    "yarn_beta_slow",
    "yarn_mscale",
    "yarn_mscale_all_dim",
    "yarn_correction_range_round_to_int",
)


@dataclass(frozen=True)
class Positions:
    """The kind of position embedding, and its settings."""

    kind: str  # "rope", "mrope", "learned_absolute", "alibi" or "none". YaRN counts as a scaling of "rope".
    context_length: int
    alibi_grows_with_depth: bool = False  # Whether ALiBi's slopes are multiplied by the layer's number, from 1.
    # The others are those of a rotary embedding (RoPE).
    base: float = 10000.0
    fraction: float = 1.0  # How much of each head is rotated.
    interleaved: bool = False  # Whether neighbouring dimensions are rotated together, and not the two halves.
    scaling: JsonObject | None = None  # As `rope_scaling` in a Hugging Face config.
    layers_without_rope: tuple[int, ...] = ()


def read_positions(config: TrainingConfig, layer_count: int) -> Positions:
    kind = config.get(text, "position_embedding_type", default="learned_absolute")
    if kind not in _ROTARY_KINDS:
        return _read_without_rope(config, kind)
    scaling = _read_yarn(config) if kind == "yarn" else _read_other_scaling(config)
    return Positions(
        kind="rope" if kind == "yarn" else kind,
        context_length=_read_context_length(config),
        base=config.get(number, "rotary_base", default=10000.0),
        fraction=config.get(number, "rotary_percent", default=1.0),
        interleaved=bool(config.get(flag, "rotary_interleaved", default=None)),
        scaling=scaling,
        layers_without_rope=_read_layers_without_rope(config, layer_count),
    )


def yarn_magnitude(factor: float, mscale: float = 1.0) -> float:
    """What YaRN multiplies queries and keys by, when it stretches the context by `factor`."""
    return 0.1 * mscale * math.log(factor) + 1 if factor > 1 else 1.0


def _read_without_rope(config: TrainingConfig, kind: str) -> Positions:
    rotary_settings = (
        "rotary_base",
        "rotary_percent",
        "rotary_interleaved",
        "no_rope_freq",
        "yarn_rotary_scaling_factor",
    )
    config.pass_over(*rotary_settings, *_SCALING_SETTINGS, *_YARN_SETTINGS, because="the model has no RoPE")
    if kind == "none":
        return Positions(kind, _read_context_length(config))
    if kind == "alibi":
        return Positions(kind, _read_context_length(config), _alibi_grows_with_depth(config))
    if kind != "learned_absolute":
        raise inexpressible("position_embedding_type", kind)
    rows = config.require(count, "learned_positions")
    other_lengths = set(config.keys_for("context_length")) - {config.peek("learned_positions").key}
    config.pass_over(*other_lengths, because="the table of positions bounds the context")
    return Positions(kind, rows)


def _read_context_length(config: TrainingConfig) -> int:
    """Take the longest of the lengths that a config records. A shorter one is only that of the training samples."""

    def recorded_length(key: str) -> int:
        value = config.recorded_value(key)
        return value if type(value) is int else 0

    longest_first = sorted(config.keys_for("context_length"), key=recorded_length, reverse=True)
    is_overridden = not config.overrides.keys().isdisjoint(spellings_of("context_length"))
    return config.require(count, "context_length") if is_overridden else config.require(count, *longest_first)


def _alibi_grows_with_depth(config: TrainingConfig) -> bool:
    """NeMo divides the scores by the layer's number, adds ALiBi, and multiplies the sum by that number again."""
    if config.stack.predates_megatron_core:
        scales_by_layer = config.get(flag, "apply_query_key_layer_scaling", default=True)
        return scales_by_layer and not config.get(flag, "use_flash_attention", default=False)
    if config.peek("position_embedding_type").key not in config.overrides:
        raise UnsupportedError(
            "The config has position_embedding_type=alibi, but Megatron Core has no ALiBi, and runs such a model with "
            "no positions at all. For a model that was imported and not trained since, such as Baichuan2 13B, use "
            "`--set position_embedding_type=alibi` (or `overrides`). For one that Megatron Core trained, use `none`."
        )
    return False


def _read_layers_without_rope(config: TrainingConfig, layer_count: int) -> tuple[int, ...]:
    if config.peek("no_rope_freq").value == 0:
        return ()
    picked = config.get(frequency, "no_rope_freq", default=None)
    if isinstance(picked, int):  # Every nth layer.
        return tuple(range(picked - 1, layer_count, picked))
    if not picked or not any(picked):
        return ()
    lacks_rope = checked_per_layer(config, "no_rope_freq", picked, layer_count)
    return tuple(number for number in range(layer_count) if lacks_rope[number])


def _read_other_scaling(config: TrainingConfig) -> JsonObject | None:
    # Megatron applies YaRN's magnitude whenever this is set, even to a RoPE that it does not stretch.
    yarn_factor = config.get(number, "yarn_rotary_scaling_factor", default=None)
    if yarn_factor not in (None, 1):
        raise inexpressible("yarn_rotary_scaling_factor", yarn_factor)
    config.pass_over(*_YARN_SETTINGS, because="the model does not use YaRN")

    scales_as_llama3 = config.stack.scales_rope_as_llama3(config)
    linear_factor = config.get(number, "seq_len_interpolation_factor", default=None)
    scales_linearly = linear_factor not in (None, 1.0)
    if scales_linearly and scales_as_llama3:
        raise inexpressible("seq_len_interpolation_factor", linear_factor)
    if scales_as_llama3:
        return {
            "rope_type": "llama3",
            "factor": config.get(number, "rope_scaling_factor", default=8.0),
            "low_freq_factor": config.get(number, "low_freq_factor", default=1.0),
            "high_freq_factor": config.get(number, "high_freq_factor", default=4.0),
            "original_max_position_embeddings": config.get(count, "old_context_len", default=8192),
        }
    unread = [name for name in _LLAMA3_SETTINGS if config.choices.keys().isdisjoint(config.keys_for(name))]
    config.pass_over(*unread, because="Llama 3.1's RoPE scaling is off")
    return {"rope_type": "linear", "factor": linear_factor} if scales_linearly else None


def _read_yarn(config: TrainingConfig) -> JsonObject:
    config.pass_over(*_SCALING_SETTINGS, because="YaRN takes the place of other scaling")
    factor = config.require(number, "yarn_rotary_scaling_factor")
    scaling: JsonObject = {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": config.get(count, "yarn_original_max_position_embeddings", default=4096),
        "beta_fast": config.get(number, "yarn_beta_fast", default=32.0),
        "beta_slow": config.get(number, "yarn_beta_slow", default=1.0),
        "truncate": config.get(flag, "yarn_correction_range_round_to_int", default=True),
    }
    mscale = config.get(number_or_zero, "yarn_mscale", default=None)
    mscale_all_dim = config.get(number_or_zero, "yarn_mscale_all_dim", default=None)
    if mscale is None or mscale_all_dim is None:
        config.pass_over("yarn_mscale", "yarn_mscale_all_dim", because="Megatron goes by these two only together")
        return scaling
    magnitude = yarn_magnitude(factor, mscale) / yarn_magnitude(factor, mscale_all_dim)
    return scaling if math.isclose(magnitude, yarn_magnitude(factor)) else scaling | {"attention_factor": magnitude}
