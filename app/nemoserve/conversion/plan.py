"""What a conversion is to write, be it a model or an adapter."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from nemoserve.conversion.mapping import MappedWeights
from nemoserve.conversion.shards import Shard


@dataclass(frozen=True)
class ConversionPlan(ABC):
    weights: MappedWeights
    remote: bool

    @property
    def weight_bytes(self) -> int:
        return sum(target.nbytes for target in self.weights.targets)

    @property
    @abstractmethod
    def shards(self) -> list[Shard]: ...

    @property
    @abstractmethod
    def hf_files(self) -> dict[str, bytes]:
        """Every file other than the weights and the manifest."""

    @abstractmethod
    def provenance(self) -> dict[str, Any]:
        """For the manifest: what the source was, and what was decided."""
