"""Decide how a converted model's prompts are written: whether they start with BOS, and by which chat template."""

from dataclasses import replace

from nemoserve.checkpoint.prompts import PromptFormat, read_prompt_format
from nemoserve.checkpoint.retrieval import PAIR_TEMPLATE, Retrieval
from nemoserve.checkpoint.tokenizers.pipeline import Tokenizer
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.errors import CheckpointError
from nemoserve.families.family import Family


def choose_prompt_format(
    config: TrainingConfig, tokenizer: Tokenizer, family: Family, retrieval: Retrieval | None
) -> PromptFormat:
    """Go by what fine-tuning recorded, and where it recorded nothing, by the tokenizer and then by the family."""
    recorded = read_prompt_format(config)
    add_bos = _choose_bos(config, recorded, tokenizer, family)
    if retrieval:
        return _retrieval_format(retrieval, tokenizer, add_bos)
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


def _retrieval_format(retrieval: Retrieval, tokenizer: Tokenizer, add_bos: bool) -> PromptFormat:
    """The tokenizer may bring a chat template, but a retrieval model was not trained with it."""
    if retrieval.add_eos and "eos_token" not in tokenizer.roles:
        raise CheckpointError("add_eos is true, but the tokenizer has no EOS. Correct it with `--set add_eos=false`.")
    template = PAIR_TEMPLATE if retrieval.task == "rerank" else None
    return PromptFormat(template, add_bos)
