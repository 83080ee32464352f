"""What each layer of a model consists of. The layers of one model may differ."""

import re
from collections.abc import Mapping, Sequence
from enum import StrEnum

from nemoserve.checkpoint.setting_types import count, frequency, text
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.errors import CheckpointError
from nemoserve.families.settings.unsupported import inexpressible

_MAX_LAYERS = 10_000
_DELTA_NET_VARIANTS = ("gated_delta_net", "gdn")
_PATTERN_KEYS = ("hybrid_layer_pattern", "hybrid_override_pattern")


class Part(StrEnum):
    """A block with a norm before it. The values are the letters of Megatron's `hybrid_layer_pattern`."""

    ATTENTION = "*"
    MAMBA = "M"
    DELTA_NET = "G"
    MLP = "-"
    EXPERTS = "E"


# The parts of one of Hugging Face's layers, each with the number of the layer under which Megatron stores it.
Layer = Mapping[Part, int]


def has_part(layers: Sequence[Layer], part: Part) -> bool:
    return any(part in layer for layer in layers)


def read_layers(config: TrainingConfig) -> tuple[Layer, ...]:
    """Read the layers from a hybrid model's pattern, or else from the settings that make some of them differ."""
    config.pass_over(
        "is_hybrid_model",
        "hybrid_attention_ratio",
        "hybrid_mlp_ratio",
        because="the layer pattern and the tensors show what each layer is",
    )
    variant = config.get(text, "experimental_attention_variant", default=None)
    if variant is not None and variant not in _DELTA_NET_VARIANTS:
        raise inexpressible("experimental_attention_variant", variant)
    pattern = config.get(text, *_PATTERN_KEYS, default=None)
    if pattern is not None:
        return _layers_of_pattern(config, pattern)

    layer_count = _read_layer_count(config)
    is_delta_net = _read_delta_net_layers(config, layer_count, has_any=variant is not None)
    has_experts = _read_expert_layers(config, layer_count)
    return tuple(
        {
            Part.DELTA_NET if is_delta_net[number] else Part.ATTENTION: number,
            Part.EXPERTS if has_experts[number] else Part.MLP: number,
        }
        for number in range(layer_count)
    )


def layer_numbers(config: TrainingConfig) -> range:
    return range(_read_layer_count(config))


def checked_per_layer(config: TrainingConfig, name: str, values: list[bool], layer_count: int) -> list[bool]:
    """Check that a setting which is given layer by layer has a value for each."""
    if len(values) != layer_count:
        key = config.peek(name).key
        raise CheckpointError(
            f"{key} has {len(values)} values for {layer_count} layers. Correct it with `--set {key}=VALUE`."
        )
    return values


def _read_layer_count(config: TrainingConfig) -> int:
    layer_count = config.require(count, "num_layers")
    if layer_count > _MAX_LAYERS:
        raise CheckpointError(
            f"num_layers is {layer_count:,}, and a model may have {_MAX_LAYERS:,}. Correct it with `--set`."
        )
    return layer_count


def _read_delta_net_layers(config: TrainingConfig, layer_count: int, *, has_any: bool) -> list[bool]:
    if not has_any:
        config.pass_over("linear_attention_freq", because="the model has no gated delta net")
        return [False] * layer_count
    picked = config.require(frequency, "linear_attention_freq")
    if isinstance(picked, int):  # Every nth layer has the usual attention.
        return [(number + 1) % picked != 0 for number in range(layer_count)]
    return checked_per_layer(config, "linear_attention_freq", picked, layer_count)


def _read_expert_layers(config: TrainingConfig, layer_count: int) -> list[bool]:
    if not config.peek("num_moe_experts").value:
        return [False] * layer_count
    picked = config.get(frequency, "moe_layer_freq", default=None) or 1
    if isinstance(picked, int):
        return [number % picked == 0 for number in range(layer_count)]
    return checked_per_layer(config, "moe_layer_freq", picked, layer_count)


def _layers_of_pattern(config: TrainingConfig, pattern: str) -> tuple[Layer, ...]:
    config.pass_over(
        "experimental_attention_variant",
        "linear_attention_freq",
        "moe_layer_freq",
        because="the layer pattern says what each layer is",
    )
    key = config.peek(*_PATTERN_KEYS).key
    # A slash starts the layers for multi-token prediction, and a bar marks the end of a pipeline stage.
    letters = pattern.partition("/")[0].replace("|", "")
    if not re.fullmatch(r"[*MGE-]+", letters):
        raise inexpressible(key, pattern)
    if len(letters) != _read_layer_count(config):
        raise CheckpointError(
            f"{key} has {len(letters)} layers, and num_layers another number. Correct one with `--set`."
        )
    parts = [Part(letter) for letter in letters]
    if Part.DELTA_NET in parts and re.fullmatch(r"([*G][E-])+", letters):  # Two of these make one usual layer.
        return tuple({parts[number]: number, parts[number + 1]: number + 1} for number in range(0, len(parts), 2))
    return tuple({part: number} for number, part in enumerate(parts))
