"""The tokenizer's files in a converted folder: `tokenizer.json`, `tokenizer_config.json` and the chat template."""

from collections.abc import Mapping

import orjson

from nemoserve.checkpoint.prompts import PromptFormat
from nemoserve.checkpoint.tokenizers.pipeline import Tokenizer, split_stage
from nemoserve.conversion.hf_files import TEMPLATE_FILE, to_json
from nemoserve.families.family import Family
from nemoserve.json_types import JsonObject


def hf_tokenizer_files(
    tokenizer: Tokenizer, prompt: PromptFormat, family: Family, *, add_eos: bool
) -> dict[str, bytes]:
    """Make the files from which transformers builds a tokenizer that gives the same ids as the one in training."""
    stages = tokenizer.stages()
    pipeline = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": _added_tokens(tokenizer, prompt),
        "normalizer": stages.get("normalizer"),
        "pre_tokenizer": stages.get("pre_tokenizer"),
        "post_processor": _post_processor(tokenizer, add_bos=bool(prompt.add_bos), add_eos=add_eos),
        "decoder": stages.get("decoder"),
        "model": stages["model"],
    }
    config = _tokenizer_config(tokenizer, prompt)
    if _transformers_would_split_otherwise(family, stages.get("pre_tokenizer") or {}):
        # transformers 5 does not impose the family's own pipeline on a config that has an `auto_map`.
        config["auto_map"] = {"AutoTokenizer": [None, None]}

    files = {"tokenizer.json": orjson.dumps(pipeline), "tokenizer_config.json": to_json(config)}
    if prompt.chat_template:
        files[TEMPLATE_FILE] = prompt.chat_template.encode()
    return files


def _added_tokens(tokenizer: Tokenizer, prompt: PromptFormat) -> list[Mapping[str, object]]:
    # Decoding skips special tokens, and a stop string can only be found in text that is kept.
    kept_in_text = set(prompt.stops) - set(tokenizer.roles.values())
    in_id_order = sorted(tokenizer.added.values(), key=lambda token: token["id"])
    return [{**token, "special": False} if token["content"] in kept_in_text else token for token in in_id_order]


def _post_processor(tokenizer: Tokenizer, *, add_bos: bool, add_eos: bool) -> JsonObject | None:
    """Make the stage that puts BOS before a text and EOS after it."""
    if not (add_bos or add_eos):
        return None
    before = [tokenizer.roles["bos_token"]] if add_bos else []
    after = [tokenizer.roles["eos_token"]] if add_eos else []

    def template(sequence: str, type_id: int) -> list[JsonObject]:
        return [
            *({"SpecialToken": {"id": token, "type_id": type_id}} for token in before),
            {"Sequence": {"id": sequence, "type_id": type_id}},
            *({"SpecialToken": {"id": token, "type_id": type_id}} for token in after),
        ]

    return {
        "type": "TemplateProcessing",
        "single": template("A", 0),
        "pair": template("A", 0) + template("B", 1),
        "special_tokens": {
            token: {"id": token, "ids": [tokenizer.ids[token]], "tokens": [token]} for token in before + after
        },
    }


def _tokenizer_config(tokenizer: Tokenizer, prompt: PromptFormat) -> JsonObject:
    template = prompt.chat_template or ""
    template_spells_special_tokens = "_token" in template or any(token in template for token in tokenizer.added)
    return {
        # The classes named after families rebuild the pipeline to their own taste. This one takes it as written.
        "tokenizer_class": "PreTrainedTokenizerFast",
        **tokenizer.roles,
        "clean_up_tokenization_spaces": False,
        "split_special_tokens": not (tokenizer.parses_special_tokens or template_spells_special_tokens),
        "model_input_names": ["input_ids", "attention_mask"],
    }


def _transformers_would_split_otherwise(family: Family, pre_tokenizer: JsonObject) -> bool:
    if family.imposed_split_pattern is None:
        return False
    return split_stage(family.imposed_split_pattern) not in pre_tokenizer.get("pretokenizers", [])
