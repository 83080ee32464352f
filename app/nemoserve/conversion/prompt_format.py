"""Decide how a converted model's prompts are written: whether they start with BOS, and by which chat template."""

from dataclasses import replace

from nemoserve.checkpoint.prompts import PromptFormat, read_prompt_format, steerlm_scoring_template
from nemoserve.checkpoint.retrieval import PAIR_TEMPLATE
from nemoserve.checkpoint.reward import RewardHead
from nemoserve.checkpoint.setting_types import flag
from nemoserve.checkpoint.tokenizers.pipeline import Tokenizer
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.errors import CheckpointError
from nemoserve.families.family import Family
from nemoserve.families.settings.architecture import Architecture

_BOS = "{{- bos_token -}}\n"
_NO_FURTHER_BOS = "{%- set bos_token = '' -%}\n"


def choose_prompt_format(
    config: TrainingConfig, tokenizer: Tokenizer, family: Family, model: Architecture
) -> PromptFormat:
    """Go by what fine-tuning recorded, and where it recorded nothing, by the tokenizer and then by the family."""
    if model.adds_eos and "eos_token" not in tokenizer.roles:
        raise CheckpointError("add_eos is true, but the tokenizer has no EOS. Correct it with `--set add_eos=false`.")
    if model.reward:
        return _reward_format(config, tokenizer, family, model.reward)
    recorded = read_prompt_format(config)
    add_bos = _choose_bos(config, recorded, tokenizer, family)
    if model.retrieval:  # The tokenizer may bring a chat template, but the model was not trained with it.
        return PromptFormat(PAIR_TEMPLATE if model.task == "rerank" else None, add_bos)
    template = recorded.chat_template or tokenizer.chat_template
    origin = "the fine-tuning settings" if recorded.chat_template else "the tokenizer"
    config.choose("chat template", template is not None, origin)
    return replace(recorded, chat_template=template, add_bos=add_bos)


def _choose_bos(config: TrainingConfig, recorded: PromptFormat, tokenizer: Tokenizer, family: Family) -> bool:
    has_bos = "bos_token" in tokenizer.roles
    if recorded.add_bos and not has_bos:
        raise CheckpointError(
            "add_bos is true, but the tokenizer has no BOS token. Correct it with `--set add_bos=false`."
        )
    choice = "prompts start with BOS"
    if recorded.add_bos is not None:
        return config.choose(choice, recorded.add_bos, "the fine-tuning settings")
    if tokenizer.adds_bos is not None and family.follows_tokenizer_on_bos:
        return config.choose(choice, tokenizer.adds_bos and has_bos, "the tokenizer's habit")
    return config.choose(choice, family.adds_bos and has_bos, "the family's habit")


def _reward_format(config: TrainingConfig, tokenizer: Tokenizer, family: Family, head: RewardHead) -> PromptFormat:
    """Aligner trains on texts that are formatted beforehand, and adds no BOS. So it records no format."""
    asked_for = PromptFormat(add_bos=config.get(flag, "add_bos", default=False))
    add_bos = _choose_bos(config, asked_for, tokenizer, family)
    template = steerlm_scoring_template() if head.is_regression else tokenizer.chat_template
    config.choose("chat template", template is not None, "SteerLM's format" if head.is_regression else "the tokenizer")
    if template is None:
        return PromptFormat(None, add_bos)
    # Whether a chat starts with BOS follows `add_bos`, and not the template.
    original = template.rpartition(_NO_FURTHER_BOS)[2]  # The tokenizer may be that of a converted reward model.
    return PromptFormat((_BOS if add_bos else "") + _NO_FURTHER_BOS + original, add_bos)
