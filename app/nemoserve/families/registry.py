"""The list of model families, and the choice of the one that can express a model."""

import re

from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.errors import ConfigError, UnsupportedError, did_you_mean
from nemoserve.families.family import Family
from nemoserve.families.gemma import GEMMA
from nemoserve.families.llama import LLAMA
from nemoserve.families.mistral import MISTRAL
from nemoserve.families.mixtral import MIXTRAL
from nemoserve.families.nemotron import NEMOTRON
from nemoserve.families.qwen2 import QWEN2
from nemoserve.families.qwen3 import QWEN3
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.starcoder2 import STARCODER2

# Where several families fit a model equally well, the earlier one is chosen.
_IN_ORDER = (LLAMA, MISTRAL, MIXTRAL, QWEN2, QWEN3, GEMMA, STARCODER2, NEMOTRON)
FAMILIES = {family.name: family for family in _IN_ORDER}
OWN_SETTINGS = tuple(record_class for family in _IN_ORDER for record_class in family.own_settings)

# The training class that belongs to no family, and does only what its settings say.
_GENERIC_CLASS_NAME = "gpt"


def named_family(model_type: str) -> Family:
    """Find the family that the user named."""
    if model_type.lower() not in FAMILIES:
        raise ConfigError(
            f"The model type {model_type!r} is not one of {', '.join(FAMILIES)}.{did_you_mean(model_type, FAMILIES)}"
        )
    return FAMILIES[model_type.lower()]


def choose_family(model: Architecture, config: TrainingConfig, model_type: str | None) -> Family:
    """Return the family that the user named, or else detect one. Either way it can express the model exactly."""
    if not model_type:
        family = _detect_family(model, config)
        config.choose("family", family.name, "detected")
        return family

    family = named_family(model_type)
    if inexpressible := family.cannot_express(model):
        raise UnsupportedError(
            f"{family.name} cannot express {'; '.join(inexpressible)}. Leave the model type out to have it detected."
        )
    config.choose("family", family.name, "given")
    return family


def _detect_family(model: Architecture, config: TrainingConfig) -> Family:
    preferred_name = LLAMA.name if model.retrieval else _name_in_model_class(config)
    preferred_first = sorted(_IN_ORDER, key=lambda family: family.name != preferred_name)
    nearest = min(preferred_first, key=lambda family: len(family.cannot_express(model)))
    if inexpressible := nearest.cannot_express(model):
        raise UnsupportedError(
            f"This model is of no supported family. The nearest, {nearest.name}, cannot express "
            f"{'; '.join(inexpressible)}. If the record is wrong, use `--set`."
        )
    return nearest


def _name_in_model_class(config: TrainingConfig) -> str | None:
    """Return what the training class is named after, such as "mistral" for `MistralModel`.

    A class can change the model without any key saying so. An unknown one is therefore refused, not judged by its keys.
    """
    if not config.stack.has_a_class_per_family:
        return None
    other_names = [name for family in _IN_ORDER for name in family.other_class_names]
    known_names = "|".join([*FAMILIES, *other_names, _GENERIC_CLASS_NAME])
    class_name = config.model_class.rsplit(".", 1)[-1]
    match = re.fullmatch(rf"({known_names})model(provider\w*)?", class_name.lower())
    if not match:
        raise UnsupportedError(
            f"The model class {class_name} is not supported; the families are {', '.join(FAMILIES)}. "
            "If it computes exactly what one of them does, name that one by `--model-type` (or `model_type`)."
        )
    return match[1]
