"""What a conversion is to write, be it a model or an adapter."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nemoserve.conversion.mapping import MappedWeights
from nemoserve.conversion.shards import Shard

if TYPE_CHECKING:  # The manifest is built from a plan, and so imports this module.
    from nemoserve.conversion.manifest import Provenance


@dataclass(frozen=True)
class ConversionPlan(ABC):
    """Every file of a converted folder, and where each tensor's bytes are to come from. It holds no weights."""

    weights: MappedWeights
    remote: bool  # Whether the source is in an object store, where each read costs a round trip.

    @property
    def weight_bytes(self) -> int:
        return sum(target.nbytes for target in self.weights.targets)

    @property
    @abstractmethod
    def notes(self) -> list[str]:
        """What the user should know about the result."""

    @property
    @abstractmethod
    def shards(self) -> list[Shard]:
        """The safetensors files. Together they hold `weights.targets`, in that order."""

    @property
    @abstractmethod
    def hf_files(self) -> dict[str, bytes]:
        """The content of every file other than the weights and the manifest, by name."""

    @abstractmethod
    def provenance(self) -> "Provenance":
        """The manifest's sections on what the source was and what was decided."""
