"""NeMo-Aligner's reward models: a GPT whose last token's hidden state goes through a linear head."""

from dataclasses import dataclass

from nemoserve.checkpoint.setting_types import count, flag, number, signed_number
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.errors import CheckpointError

_RANKING_CLASS = ".MegatronGPTRewardModel"
_REGRESSION_CLASS = ".MegatronGPTRegressionRewardModel"
_ATTRIBUTE_WEIGHTS = "regression.attribute_weights"


@dataclass(frozen=True)
class RewardHead:
    """The head gives a number for each attribute. These may be summed into one, and are then standardised."""

    attributes: int
    merging_weights: tuple[float, ...] | None  # None if each attribute is a score of its own.
    mean: float
    deviation: float
    is_regression: bool  # If not, it was trained to rank pairs of answers.
    add_eos: bool

    @property
    def scores(self) -> int:
        return 1 if self.merging_weights else self.attributes


def is_reward_class(model_class: str) -> bool:
    return model_class.endswith((_RANKING_CLASS, _REGRESSION_CLASS))


def imply_reward_settings(config: TrainingConfig) -> None:
    """Aligner builds the model itself, and leaves out what NeMo adds to one after building it."""
    config.imply("rope_scaling", False)
    config.imply("apply_embedding_scaling", False)
    config.imply("share_embeddings_and_output_weights", False)


def read_reward_head(config: TrainingConfig) -> RewardHead | None:
    """Read the head's settings. Return None if the model is no reward model."""
    if not is_reward_class(config.model_class):
        return None
    attributes = config.get(count, "regression.num_attributes", default=1)
    merges = config.get(flag, "regression.merge_attributes", default=False)
    standardises = config.get(flag, "reward_standardization.enable", default=False)
    config.peek("reward_standardization")
    add_eos = config.get(flag, "add_eos", default=False)
    if config.recorded_value("data.append_eod") and "add_eos" not in config.overrides:
        config.note(
            "Training put EOS after each text (data.append_eod), but Aligner scores a text without it, and so does "
            "nemoserve. To add it to texts, use `--set add_eos=true`."
        )
    return RewardHead(
        attributes=attributes,
        merging_weights=_read_merging_weights(config, attributes) if merges else None,
        mean=config.require(signed_number, "reward_standardization.mean") if standardises else 0.0,
        deviation=config.require(number, "reward_standardization.std") if standardises else 1.0,
        is_regression=config.model_class.endswith(_REGRESSION_CLASS),
        add_eos=add_eos,
    )


def _read_merging_weights(config: TrainingConfig, attributes: int) -> tuple[float, ...]:
    weights = config.get(_signed_numbers, _ATTRIBUTE_WEIGHTS, default=[1 / attributes] * attributes)
    if len(weights) != attributes:
        raise CheckpointError(
            f"{_ATTRIBUTE_WEIGHTS} has {len(weights)} weights for {attributes} attributes. Correct it with `--set`."
        )
    return tuple(weights)


def _signed_numbers(value: object) -> list[float]:
    if not isinstance(value, list):
        raise ValueError("it must be a list of numbers")
    return [signed_number(item) for item in value]
