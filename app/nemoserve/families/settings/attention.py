"""The settings of a model's attention layers."""

from dataclasses import dataclass
from functools import partial

from nemoserve.checkpoint.setting_types import count, text
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.errors import CheckpointError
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
    window: int | None  # How many tokens a token sees, itself included. None if it sees all earlier ones.


def read_kv_groups(config: TrainingConfig, heads: int) -> int:
    """Read how many key and value heads there are for the given number of query heads."""
    kv_groups = config.get(count, "num_query_groups", default=heads)
    if heads % kv_groups:
        raise CheckpointError(
            f"num_query_groups ({kv_groups}) does not divide the {heads} heads. Correct it with `--set`."
        )
    return kv_groups


def read_window(config: TrainingConfig) -> int | None:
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
