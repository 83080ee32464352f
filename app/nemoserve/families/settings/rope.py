"""The settings of rotary position embeddings (RoPE)."""

from dataclasses import dataclass

from nemoserve.checkpoint.setting_types import count, number, text
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.families.settings.unsupported import inexpressible
from nemoserve.json_types import JsonObject


@dataclass(frozen=True)
class Rope:
    """How queries and keys are rotated by their position."""

    base: float
    fraction: float  # How much of each head is rotated.
    scaling: JsonObject | None  # As `rope_scaling` in a Hugging Face config.


def require_rope(config: TrainingConfig) -> None:
    """Refuse a model that encodes positions in any other way."""
    position_type = config.get(text, "position_embedding_type", default="learned_absolute")
    if position_type != "rope":
        raise inexpressible("position_embedding_type", position_type)


def read_rope(config: TrainingConfig) -> Rope:
    return Rope(
        base=config.get(number, "rotary_base", default=10000.0),
        fraction=config.get(number, "rotary_percent", default=1.0),
        scaling=_read_scaling(config),
    )


def _read_scaling(config: TrainingConfig) -> JsonObject | None:
    scales_as_llama3 = config.stack.scales_rope_as_llama3(config)
    linear_factor = config.get(number, "seq_len_interpolation_factor", default=None)
    scales_linearly = linear_factor not in (None, 1.0)
    if scales_linearly and scales_as_llama3:
        raise inexpressible("seq_len_interpolation_factor", linear_factor)
    if scales_linearly:
        return {"rope_type": "linear", "factor": linear_factor}
    if scales_as_llama3:
        return {
            "rope_type": "llama3",
            "factor": config.get(number, "rope_scaling_factor", default=8.0),
            "low_freq_factor": config.get(number, "low_freq_factor", default=1.0),
            "high_freq_factor": config.get(number, "high_freq_factor", default=4.0),
            "original_max_position_embeddings": config.get(count, "old_context_len", default=8192),
        }
    return None
