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


def read_norm(config: TrainingConfig) -> Norm:
    """Read the norm. NeMo 1's "layernorm1p" is a LayerNorm with a zero-centred gain."""
    normalization = config.get(text, "normalization", default="layernorm").lower()
    if normalization not in ("rmsnorm", "layernorm", "layernorm1p"):
        raise inexpressible("normalization", normalization)
    zero_centered = config.get(flag, "layernorm_zero_centered_gamma", default=False)
    key = config.peek("layernorm_zero_centered_gamma").key
    has_the_last_word = key.partition(".")[0] == config.stack.core_section
    if normalization == "layernorm1p" and not has_the_last_word:
        config.pass_over(key, because="layernorm1p is zero-centred in any case")
        zero_centered = True
    return Norm(
        kind=normalization.removesuffix("1p"),
        epsilon=config.get(number, "layernorm_epsilon", default=1e-5),
        zero_centered_gain=zero_centered,
    )
