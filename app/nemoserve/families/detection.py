"""From a training config to what the model computes, and to the family that can express it."""

import re
from collections.abc import Collection

from nemoserve.checkpoint.accounting import check_account
from nemoserve.checkpoint.model_code import Code, read_model_code
from nemoserve.checkpoint.retrieval import is_retrieval_code
from nemoserve.checkpoint.reward import imply_reward_settings, is_reward_class
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.errors import UnknownSettingsError, UnsupportedError
from nemoserve.families import megatron_gpt
from nemoserve.families.family import Family
from nemoserve.families.registry import FAMILIES, OWN_SETTINGS, named_family
from nemoserve.families.settings.architecture import Architecture, read_architecture
from nemoserve.families.settings.unsupported import refuse_other_models
from nemoserve.json_types import JsonObject

_PLAINEST_FAMILY = "llama"
_REWARD_BIAS_NOTE = (
    "vLLM gives this reward model's exact scores. The classes of transformers have no bias in their head, so if you "
    "load the folder there, add `score.bias` to their scores."
)


def read_model(
    config: TrainingConfig, model_type: str | None, vouched_for: Collection[str] = (), *, tolerate_unknown: bool = False
) -> Architecture:
    """Read what a model computes, and refuse it if a setting or a class may have changed it in some other way.

    By a `model_type`, the user vouches that unknown code computes what that family does.
    """
    refuse_other_models(config)
    config.stack.imply_settings(config)
    if is_reward_class(config.model_class):
        imply_reward_settings(config)
    code = read_model_code(config)
    unknown_code = [piece for piece in code if not _is_known(piece, config)]
    vouched_family = named_family(model_type) if model_type and unknown_code else None
    if unknown_code and not vouched_family:
        _report_unknown_code(config, unknown_code, tolerate=tolerate_unknown)
    for family in FAMILIES.values():
        if family.own_code and (family is vouched_family or _matches(family.own_code.pattern, code)):
            family.own_code.imply_settings(config)
    model = read_architecture(config, OWN_SETTINGS)
    check_account(config, vouched_for, tolerate_unknown=tolerate_unknown)
    return model


def choose_family(model: Architecture, config: TrainingConfig, model_type: str | None) -> Family:
    """Return the family that the user named, or else detect one. Either way it can express the model exactly."""
    nearest = _nearest_standard_family(model, read_model_code(config))
    if model_type:
        family = named_family(model_type)
        if inexpressible := family.cannot_express(model):
            raise UnsupportedError(
                f"{family.name} cannot express {'; '.join(inexpressible)}. Leave the model type out to have it "
                f"detected.{_advice(family, inexpressible)}"
            )
    else:
        family = _nearest_or_last_resort(model, config, nearest)
    if not family.is_standard:
        family = family.with_prompt_habits_of(nearest)
    _require_context_within_yarn(family.hf_config(model))
    config.choose("family", family.name, "given" if model_type else "detected")
    if model.reward and family.is_standard:
        config.note(_REWARD_BIAS_NOTE)
    for note in family.notes(model):
        config.note(note)
    return family


def _require_context_within_yarn(hf_config: JsonObject) -> None:
    """vLLM tabulates YaRN's rotations only as far as it stretches, and would read past the end of that table."""
    scaling = hf_config.get("rope_scaling") or {}
    if scaling.get("rope_type") != "yarn":
        return
    reach = int(scaling["factor"] * scaling["original_max_position_embeddings"])
    if hf_config["max_position_embeddings"] > reach:
        raise UnsupportedError(
            f"The context of {hf_config['max_position_embeddings']} tokens is longer than the {reach} to which YaRN "
            f"stretches, and vLLM goes no further. Shorten it with `--set seq_length={reach}` or `overrides`."
        )


def _nearest_standard_family(model: Architecture, code: list[Code]) -> Family:
    def distance(family: Family) -> tuple[int, bool, bool, bool]:
        """Of the families that fit equally well, the one that the code is named after wins.

        Next counts the norm, which tells the older GPTs from Llama's kin, and then being the plainest.
        """
        has_other_norm = model.norm.kind not in family.allowed_traits["normalization"]
        is_named = _is_named_by(family, code)
        return len(family.cannot_express(model)), not is_named, has_other_norm, family.name != _PLAINEST_FAMILY

    return min((family for family in FAMILIES.values() if family.is_standard), key=distance)


def _nearest_or_last_resort(model: Architecture, config: TrainingConfig, nearest: Family) -> Family:
    inexpressible = nearest.cannot_express(model)
    if not inexpressible:
        return nearest
    shortfall = f"The nearest, {nearest.name}, cannot express {'; '.join(inexpressible)}."
    advice = _advice(nearest, inexpressible)
    if beyond_the_last_resort := megatron_gpt.FAMILY.cannot_express(model):
        raise UnsupportedError(
            f"This model is of no supported family. {shortfall} nemoserve's own class cannot express "
            f"{'; '.join(beyond_the_last_resort)}. If the record is wrong, use `--set`.{advice}"
        )
    config.note(f"No standard class computes this model. {shortfall}{advice}")
    return megatron_gpt.FAMILY


def _advice(family: Family, inexpressible: list[str]) -> str:
    traits = [fault.partition(":")[0] for fault in inexpressible]
    return "".join(f" {family.advice[trait]}" for trait in traits if trait in family.advice)


def _matches(pattern: str | None, code: list[Code]) -> bool:
    return pattern is not None and any(re.fullmatch(pattern, piece.name) for piece in code)


def _is_named_by(family: Family, code: list[Code]) -> bool:
    own_pattern = family.own_code.pattern if family.own_code else None
    return _matches(family.presets, code) or _matches(own_pattern, code)


def _is_known(piece: Code, config: TrainingConfig) -> bool:
    if piece.is_usual or is_retrieval_code(piece.name, config.model_class):
        return True
    return any(_is_named_by(family, [piece]) for family in FAMILIES.values())


def _report_unknown_code(config: TrainingConfig, unknown_code: list[Code], *, tolerate: bool) -> None:
    listed = " and ".join(f"{piece.name or 'none'} ({piece.key})" for piece in unknown_code)
    problem = (
        f"The model was built by code that nemoserve does not know, and that may have changed it: {listed}. If it "
        "computes exactly what one of the families does, name that one by `--model-type` (or `model_type`)."
    )
    if not tolerate:
        raise UnknownSettingsError(f"{problem} The families are {', '.join(FAMILIES)}.")
    config.note(problem)
