"""The settings of a model's normalisation layers."""

from dataclasses import dataclass

from nemoserve.checkpoint.setting_types import flag, number, text
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.families.settings.unsupported import inexpressible


@dataclass(frozen=True)
class Norm:
    """The one kind of norm that a model uses throughout."""

    kind: str  # "rmsnorm" or "layernorm"
    epsilon: float
    zero_centered_gain: bool  # Whether the model adds 1 to the stored gain.


def read_normalization(config: TrainingConfig) -> str:
    """Read the name of the norm. "layernorm1p" is a LayerNorm with a zero-centred gain."""
    normalization = config.get(text, "normalization", default="layernorm").lower()
    if normalization not in ("rmsnorm", "layernorm", "layernorm1p"):
        raise inexpressible("normalization", normalization)
    return normalization


def read_norm(config: TrainingConfig, normalization: str) -> Norm:
    """Read the other settings of the norm that `read_normalization` named."""
    epsilon = config.get(number, "layernorm_epsilon", default=1e-5)
    zero_centered_gamma = config.get(flag, "layernorm_zero_centered_gamma", default=False)
    return Norm(
        kind=normalization.removesuffix("1p"),
        epsilon=epsilon,
        zero_centered_gain=zero_centered_gamma or normalization == "layernorm1p",
    )
