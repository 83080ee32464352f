"""What a model computes, put together from the records of its parts."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self, TypeVar

from nemoserve.checkpoint.retrieval import Retrieval, read_retrieval
from nemoserve.checkpoint.setting_types import count, flag
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.families.settings.attention import Attention, read_kv_groups, read_window
from nemoserve.families.settings.experts import Experts, read_experts
from nemoserve.families.settings.mlp import Mlp, read_activation, read_mlp_size
from nemoserve.families.settings.norm import Norm, read_norm, read_normalization
from nemoserve.families.settings.rope import Rope, read_rope, require_rope
from nemoserve.families.settings.unsupported import INEXPRESSIBLE_SETTINGS, require_harmless


class OwnSettings(ABC):
    """A record of settings that only one family has, defined in that family's module.

    It is read from every checkpoint before a family is chosen. Its traits then single that family out, and keep any
    other from converting the model and losing the settings.
    """

    @classmethod
    @abstractmethod
    def read(cls, config: TrainingConfig) -> Self:
        """Read the record from a training config, which may well be that of another family."""

    @abstractmethod
    def traits(self) -> dict[str, bool]:
        """Say which of the record's features the model uses. All are false for a model of another family."""


Record = TypeVar("Record", bound=OwnSettings)


@dataclass(frozen=True)
class Architecture:
    """The settings that decide what a model computes."""

    layers: int
    hidden_size: int
    context_length: int
    tied_embeddings: bool  # Whether the output layer is the embedding matrix.
    linear_bias: bool  # Whether all linear layers of the attention and the MLP have a bias.
    attention: Attention
    rope: Rope
    mlp: Mlp
    norm: Norm
    experts: Experts | None  # None for a dense model.
    retrieval: Retrieval | None  # None for a model that generates text.
    own_settings: tuple[OwnSettings, ...]

    def own(self, record_class: type[Record]) -> Record:
        """Give a family the record of its own settings."""
        return next(record for record in self.own_settings if isinstance(record, record_class))


def read_architecture(config: TrainingConfig, own_settings: Iterable[type[OwnSettings]]) -> Architecture:
    """Read the shared settings and the families' own ones, and refuse those that no family can express.

    The order of reading is the order in which `inspect --json` lists the settings, and in which faults are found.
    """
    require_harmless(config, INEXPRESSIBLE_SETTINGS)
    require_rope(config)

    hidden_size = config.require(count, "hidden_size")
    heads = config.require(count, "num_attention_heads")
    kv_groups = read_kv_groups(config, heads)
    experts = read_experts(config)
    normalization = read_normalization(config)
    activation, gated = read_activation(config)
    linear_bias = config.get(flag, "add_bias_linear", default=True)
    layers = config.require(count, "num_layers")
    head_size = config.get(count, "kv_channels", default=hidden_size // heads)
    mlp_size = read_mlp_size(config, hidden_size, has_experts=experts is not None)
    context_length = _read_context_length(config)
    tied_embeddings = config.get(flag, "share_embeddings_and_output_weights", default=True)
    norm = read_norm(config, normalization)
    qkv_bias = config.get(flag, "add_qkv_bias", default=False) or linear_bias
    qk_norm = config.get(flag, "qk_layernorm", default=False)
    own_records = tuple(record_class.read(config) for record_class in own_settings)
    rope = read_rope(config)
    window = read_window(config)

    return Architecture(
        layers=layers,
        hidden_size=hidden_size,
        context_length=context_length,
        tied_embeddings=tied_embeddings,
        linear_bias=linear_bias,
        attention=Attention(heads, kv_groups, head_size, qkv_bias, qk_norm, window),
        rope=rope,
        mlp=Mlp(mlp_size, activation, gated),
        norm=norm,
        experts=experts,
        retrieval=read_retrieval(config),
        own_settings=own_records,
    )


def _read_context_length(config: TrainingConfig) -> int:
    """Take the longest of the lengths that a config records. A shorter one is only that of the training samples."""

    def recorded_length(key: str) -> int:
        value = config.peek(key).value
        return value if type(value) is int else 0

    longest_first = sorted(config.keys_for("context_length"), key=recorded_length, reverse=True)
    return config.require(count, *longest_first)
