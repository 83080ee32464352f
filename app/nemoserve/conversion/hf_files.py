"""The files that describe a converted model to transformers and vLLM: `config.json`, and the one for its task."""

import orjson

from nemoserve.checkpoint.prompts import PromptFormat
from nemoserve.checkpoint.retrieval import PREFIXES
from nemoserve.checkpoint.tokenizers.pipeline import Tokenizer
from nemoserve.conversion.end_of_turn import end_of_turn_tokens
from nemoserve.families.family import Family
from nemoserve.families.settings.architecture import Architecture
from nemoserve.json_types import JsonObject

TEMPLATE_FILE = "chat_template.jinja"
PROMPTS_FILE = "config_sentence_transformers.json"
_SAMPLING_DEFAULTS = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def to_json(document: object) -> bytes:
    """Write a document as the indented JSON that the files of a converted folder have."""
    return orjson.dumps(document, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)


def model_config(model: Architecture, family: Family, tokenizer: Tokenizer, dtype: str) -> JsonObject:
    """Make the content of `config.json`."""
    return {
        **family.hf_config(model),
        "torch_dtype": dtype,
        "vocab_size": tokenizer.size,
        "bos_token_id": tokenizer.role_id("bos_token"),
        "eos_token_id": tokenizer.role_id("eos_token"),
        "pad_token_id": tokenizer.role_id("pad_token"),
    }


def task_files(model: Architecture, tokenizer: Tokenizer, prompt: PromptFormat) -> dict[str, bytes]:
    """Make the file that a model's task calls for: a generator's stops, or an embedder's prefixes."""
    if model.task == "generate":
        return {"generation_config.json": to_json(generation_config(tokenizer, prompt))}
    if model.task == "embed":
        return {PROMPTS_FILE: to_json({"prompts": PREFIXES})}
    return {}


def generation_config(tokenizer: Tokenizer, prompt: PromptFormat) -> JsonObject:
    """Make the content of `generation_config.json`: what ends an answer, and the sampling that was recorded."""
    config: JsonObject = {"bos_token_id": tokenizer.role_id("bos_token")}
    if stop_ids := _stop_ids(tokenizer, prompt):
        config["eos_token_id"] = stop_ids[0] if len(stop_ids) == 1 else stop_ids
    if prompt.stops:
        config["stop_strings"] = list(prompt.stops)
    config |= {name: tokenizer.generation_config.get(name) for name in _SAMPLING_DEFAULTS}
    return {name: value for name, value in config.items() if value is not None}


def _stop_ids(tokenizer: Tokenizer, prompt: PromptFormat) -> list[int]:
    recorded = tokenizer.generation_config.get("eos_token_id")
    recorded_ids = recorded if isinstance(recorded, list) else [recorded]
    end_of_turn_ids = [tokenizer.ids.get(token) for token in end_of_turn_tokens(prompt, tokenizer)]
    candidates = [tokenizer.role_id("eos_token"), *recorded_ids, *end_of_turn_ids]
    valid_ids = [token_id for token_id in candidates if type(token_id) is int and 0 <= token_id < tokenizer.size]
    return list(dict.fromkeys(valid_ids))
