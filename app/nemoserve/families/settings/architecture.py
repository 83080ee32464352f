"""What a model computes, put together from the records of its parts."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

from nemoserve.checkpoint.retrieval import Retrieval, read_retrieval
from nemoserve.checkpoint.reward import RewardHead, read_reward_head
from nemoserve.checkpoint.setting_types import count, flag
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.families.settings.attention import Attention, read_attention
from nemoserve.families.settings.experts import Experts, read_experts
from nemoserve.families.settings.layers import Layer, Part, has_part, read_layers
from nemoserve.families.settings.mlp import Mlp, read_mlp
from nemoserve.families.settings.norm import Norm, read_norm
from nemoserve.families.settings.positions import Positions, read_positions

# Facts about a model, by the names that a refusal prints. A feature that the model lacks is false or left out.
Traits = dict[str, bool | str]


class OwnSettings(ABC):
    """A record of settings that only some families have, defined beside those families.

    It is looked for in every checkpoint before a family is chosen. Its traits then single those families out, and keep
    any other from converting the model and losing the settings.
    """

    @classmethod
    @abstractmethod
    def read(cls, config: TrainingConfig, layers: Sequence[Layer]) -> Self | None:
        """Read the record from a training config. Return None if the model does not have these features."""

    @abstractmethod
    def traits(self) -> Traits:
        """Say which of the record's features the model uses."""


Record = TypeVar("Record", bound=OwnSettings)


@dataclass(frozen=True)
class Architecture:
    """The settings that decide what a model computes."""

    layers: tuple[Layer, ...]
    hidden_size: int
    tied_embeddings: bool  # Whether the output layer is the embedding matrix.
    linear_bias: bool  # Whether all linear layers of the attention and the MLP have a bias.
    attention: Attention
    positions: Positions
    mlp: Mlp
    norm: Norm
    experts: Experts | None  # None for a dense model.
    # A model that generates text has neither of these two.
    retrieval: Retrieval | None
    reward: RewardHead | None
    own_settings: tuple[OwnSettings, ...]

    @property
    def stored_layers(self) -> int:
        """How many layers Megatron counts. It may store the two halves of a layer as two."""
        return 1 + max(self.layers[-1].values())

    @property
    def task(self) -> str:
        """What the model does: "generate", "embed", "rerank" or "reward"."""
        if self.reward:
            return "reward"
        return self.retrieval.task if self.retrieval else "generate"

    @property
    def adds_eos(self) -> bool:
        """Whether EOS is put after each text."""
        head = self.reward or self.retrieval
        return head is not None and head.add_eos

    @property
    def routed(self) -> Experts:
        """The experts of a model that is known to have some."""
        assert self.experts is not None
        return self.experts

    def has(self, part: Part) -> bool:
        return has_part(self.layers, part)

    def own(self, record_class: type[Record]) -> Record:
        """Give a family the record of its own settings."""
        record = self.optional(record_class)
        assert record is not None
        return record

    def optional(self, record_class: type[Record]) -> Record | None:
        """Return the record of some own settings, if the model has them."""
        return next((record for record in self.own_settings if isinstance(record, record_class)), None)


def read_architecture(config: TrainingConfig, own_settings: Iterable[type[OwnSettings]]) -> Architecture:
    """Read the shared settings and the families' own ones."""
    layers = read_layers(config)
    hidden_size = config.require(count, "hidden_size")
    linear_bias = config.get(flag, "add_bias_linear", default=True)
    # These come early, since they may say what a shared setting means for this model.
    own_records = [record_class.read(config, layers) for record_class in own_settings]
    experts = read_experts(config, layers, hidden_size)
    return Architecture(
        layers=layers,
        hidden_size=hidden_size,
        tied_embeddings=config.get(flag, "share_embeddings_and_output_weights", default=True),
        linear_bias=linear_bias,
        attention=read_attention(config, len(layers), hidden_size, linear_bias=linear_bias),
        positions=read_positions(config, len(layers)),
        mlp=read_mlp(config, hidden_size, experts if not has_part(layers, Part.MLP) else None),
        norm=read_norm(config),
        experts=experts,
        retrieval=read_retrieval(config),
        reward=read_reward_head(config),
        own_settings=tuple(record for record in own_records if record is not None),
    )
