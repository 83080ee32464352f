"""The settings of a model's attention layers."""

import math
from dataclasses import dataclass
from functools import partial

from nemoserve.checkpoint.setting_types import count, flag, frequency, number, text
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.errors import CheckpointError
from nemoserve.families.settings.layers import checked_per_layer
from nemoserve.families.settings.unsupported import inexpressible

_MISTRAL_DEFAULT_WINDOW = (4096, 0)


@dataclass(frozen=True)
class Attention:
    """Grouped-query attention, in which the query heads of a group share one key head and one value head."""

    heads: int
    kv_groups: int
    head_size: int
    qkv_bias: bool
    qk_norm: bool  # Whether each query and key head is normalised.
    gated: bool  # Whether the output of each head is multiplied by a gate, which comes with its query.
    scale: float | None  # What the scores are multiplied by. None if it is the usual 1 / sqrt(head_size).
    window: int | None  # How many tokens a token sees, itself included. None if it sees all earlier ones.
    windowed_layers: tuple[bool, ...]  # For each layer, whether the window applies to it.

    @property
    def layer_types(self) -> list[str]:
        """The windowed layers as a Hugging Face config lists them."""
        return ["sliding_attention" if windowed else "full_attention" for windowed in self.windowed_layers]


def read_attention(config: TrainingConfig, layer_count: int, hidden_size: int, *, linear_bias: bool) -> Attention:
    heads = config.require(count, "num_attention_heads")
    head_size = config.get(count, "kv_channels", default=hidden_size // heads)
    if linear_bias:
        config.pass_over("add_qkv_bias", because="all linear layers have a bias")
    scale = config.get(number, "softmax_scale", default=None)
    is_usual_scale = scale is None or math.isclose(scale**2 * head_size, 1)
    window = _read_window(config)
    windowed_layers = _read_windowed_layers(config, layer_count, has_window=window is not None)
    return Attention(
        heads=heads,
        kv_groups=_read_kv_groups(config, heads),
        head_size=head_size,
        qkv_bias=config.get(flag, "add_qkv_bias", default=False) or linear_bias,
        qk_norm=config.get(flag, "qk_layernorm", default=False),
        gated=bool(config.get(flag, "attention_output_gate", default=None)),
        scale=None if is_usual_scale else scale,
        window=window if any(windowed_layers) else None,
        windowed_layers=tuple(windowed_layers),
    )


def _read_kv_groups(config: TrainingConfig, heads: int) -> int:
    """Read how many key and value heads there are for the given number of query heads."""
    kv_groups = config.get(count, "num_query_groups", default=heads)
    if heads % kv_groups:
        raise CheckpointError(
            f"num_query_groups ({kv_groups}) does not divide the {heads} heads. Correct it with `--set`."
        )
    return kv_groups


def _read_windowed_layers(config: TrainingConfig, layer_count: int, *, has_window: bool) -> list[bool]:
    picked = config.get(frequency, "window_attn_skip_freq", default=None)
    if not has_window:
        config.pass_over("window_attn_skip_freq", because="the model has no sliding window")
        return [False] * layer_count
    if picked is None:
        return [True] * layer_count
    if isinstance(picked, int):  # Every nth layer sees all tokens.
        return [(layer + 1) % picked != 0 for layer in range(layer_count)]
    return checked_per_layer(config, "window_attn_skip_freq", picked, layer_count)


def _read_window(config: TrainingConfig) -> int | None:
    """Read the sliding window, which Megatron records as the number of tokens seen behind and ahead of a token."""
    sides = config.get(partial(_window_sides, model_class=config.model_class), "window_size", default=None)
    if sides is None:
        return None
    behind, ahead = sides
    if ahead:
        raise inexpressible("window_size", sides)
    is_unlimited = behind < 0
    return None if is_unlimited else behind + 1


def _window_sides(value: object, model_class: str) -> list[int]:
    # NeMo 2.0 wrote a marker in place of the class's default.
    is_default_marker = isinstance(value, dict) and "DEFAULT_FACTORY" in text(value)
    if is_default_marker and "Mistral" in model_class:
        return list(_MISTRAL_DEFAULT_WINDOW)
    if not isinstance(value, list | tuple) or [type(side) for side in value] != [int, int]:
        raise ValueError("it must be two whole numbers, such as [4096, 0]")
    return list(value)
