"""Layers that an architecture search has shaped one by one, as in Llama-Nemotron Super and Ultra."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from nemoserve.checkpoint.setting_types import count, flag, number, text
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.families.settings.architecture import OwnSettings, Traits
from nemoserve.families.settings.layers import Layer
from nemoserve.json_types import JsonObject

SHAPES_KEY = "heterogeneous_layers_config_encoded_json"
_MLP_SIZE_MULTIPLE = 256

# Either half of a layer is as usual, or is replaced by one square matrix, or is left out together with its norm.
Form = Literal["usual", "linear", "absent"]


class LayerShape(NamedTuple):
    """One layer. A size that is None is the model's own."""

    attention: Form = "usual"
    kv_groups: int | None = None
    mlp: Form = "usual"
    mlp_size: int | None = None


@dataclass(frozen=True)
class LayerShapes(OwnSettings):
    """The shape of each layer. Megatron reads no other key of a block than those read here."""

    shapes: tuple[LayerShape, ...]

    @classmethod
    def read(cls, config: TrainingConfig, layers: Sequence[Layer]) -> Self | None:
        if not config.peek(SHAPES_KEY).value:
            return None
        config.pass_over(
            "heterogeneous_block_specs",
            "heterogeneous_layers_config_path",
            "per_block_parameters",
            because=f"it follows from {SHAPES_KEY}",
        )
        heads = config.require(count, "num_attention_heads")
        hidden_size = config.require(count, "hidden_size")

        def shapes(value: object) -> list[JsonObject]:
            try:
                blocks = json.loads(text(value))["block_configs"]
                parsed = [_read_block(block, heads, hidden_size) for block in blocks]
            except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
                raise ValueError(f"it must be JSON with Llama-Nemotron's `block_configs` ({error!r:.100})") from None
            if len(parsed) != len(layers):
                raise ValueError(f"it has {len(parsed)} blocks for {len(layers)} layers")
            return [shape._asdict() for shape in parsed]  # The manifest records this.

        return cls(tuple(LayerShape(**fields) for fields in config.require(shapes, SHAPES_KEY)))

    def traits(self) -> Traits:
        return {SHAPES_KEY: True}


def _read_block(block: JsonObject, heads: int, hidden_size: int) -> LayerShape:
    attention = block["attention"]
    mlp = block.get("ffn") or block["mlp"]
    return LayerShape(_form(attention), _kv_groups(attention, heads), _form(mlp), _mlp_size(mlp, hidden_size))


def _form(half: JsonObject) -> Form:
    if flag(half.get("no_op", False)):
        return "absent"
    return "linear" if flag(half.get("replace_with_linear", False)) else "usual"


def _kv_groups(attention: JsonObject, heads: int) -> int | None:
    states_groups = "num_query_groups" in attention
    stated = attention["num_query_groups" if states_groups else "n_heads_in_group"]
    if stated is None:
        return None
    if heads % count(stated):
        raise ValueError(f"{stated} does not divide the {heads} heads")
    return count(stated) if states_groups else heads // count(stated)


def _mlp_size(mlp: JsonObject, hidden_size: int) -> int | None:
    if "ffn_hidden_size" in mlp:
        return None if mlp["ffn_hidden_size"] is None else count(mlp["ffn_hidden_size"])
    if mlp["ffn_mult"] is None:
        return None
    size = int(2 * number(mlp["ffn_mult"]) * hidden_size / 3)
    return math.ceil(size / _MLP_SIZE_MULTIPLE) * _MLP_SIZE_MULTIPLE
