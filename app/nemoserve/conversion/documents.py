"""The files of a converted model other than its weights."""

from typing import Any

import orjson

from nemoserve.checkpoint.architecture import Architecture
from nemoserve.checkpoint.prompts import PromptFormat
from nemoserve.checkpoint.tokenizers.byte_level import QWEN_PATTERN
from nemoserve.checkpoint.tokenizers.pipeline import Json, Tokenizer, split_stage
from nemoserve.conversion.families import Family

# A tuned model ends its turn with the one of these that its template uses, often without its tokenizer saying so.
_END_OF_TURN_TOKENS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<end_of_turn>")
_SAMPLING_DEFAULTS = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def to_json(document: Any) -> bytes:
    return orjson.dumps(document, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)


def model_config(model: Architecture, family: Family, tokenizer: Tokenizer, dtype: str) -> Json:
    ids = {f"{role}_token_id": tokenizer.role_id(f"{role}_token") for role in ("bos", "eos", "pad")}
    return architecture_config(model, family) | {"torch_dtype": dtype, "vocab_size": tokenizer.size, **ids}


def architecture_config(model: Architecture, family: Family) -> Json:
    return {
        "architectures": [family.architecture],
        "model_type": family.name,
        "num_hidden_layers": model.layers,
        "hidden_size": model.hidden_size,
        "intermediate_size": model.ffn_size,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_groups,
        "head_dim": model.head_size,
        "hidden_act": model.activation,
        "max_position_embeddings": model.context_length,
        "tie_word_embeddings": model.tied,
        # The spellings of transformers 4, which 5 also reads.
        "rope_theta": model.rope_base,
        "rope_scaling": model.rope_scaling,
        **family.config(model),
    }


def generation_config(tokenizer: Tokenizer, prompt: PromptFormat) -> Json:
    recorded = tokenizer.generation_config.get("eos_token_id")
    candidates = [
        tokenizer.role_id("eos_token"),
        *(recorded if isinstance(recorded, list) else [recorded]),
        *(tokenizer.ids.get(token) for token in _END_OF_TURN_TOKENS if token in (prompt.chat_template or "")),
    ]
    stop_ids = list(dict.fromkeys(each for each in candidates if type(each) is int and 0 <= each < tokenizer.size))
    config = {
        "bos_token_id": tokenizer.role_id("bos_token"),
        "eos_token_id": stop_ids[0] if len(stop_ids) == 1 else stop_ids or None,
        "stop_strings": list(prompt.stops) or None,
        **{name: tokenizer.generation_config.get(name) for name in _SAMPLING_DEFAULTS},
    }
    return {name: value for name, value in config.items() if value is not None}


def tokenizer_documents(tokenizer: Tokenizer, prompt: PromptFormat, family: Family) -> dict[str, bytes]:
    stages = tokenizer.stages()
    added = [
        # Decoding skips special tokens, and a stop string can only be found in text that is kept.
        token | {"special": False} if content in prompt.stops and content not in tokenizer.roles.values() else token
        for content, token in tokenizer.added.items()
    ]
    pipeline = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": sorted(added, key=lambda token: token["id"]),
        "normalizer": stages.get("normalizer"),
        "pre_tokenizer": stages.get("pre_tokenizer"),
        "post_processor": _bos_stage(tokenizer) if prompt.add_bos else None,
        "decoder": stages.get("decoder"),
        "model": stages["model"],
    }
    template = prompt.chat_template or ""
    template_spells_special_tokens = "_token" in template or any(token in template for token in tokenizer.added)
    config: Json = {
        # The classes named after families rebuild the pipeline to their own taste; this one takes it as written.
        "tokenizer_class": "PreTrainedTokenizerFast",
        **tokenizer.roles,
        "clean_up_tokenization_spaces": False,
        "split_special_tokens": not (tokenizer.parses_special_tokens or template_spells_special_tokens),
        "model_input_names": ["input_ids", "attention_mask"],
    }
    if family.name == "qwen2" and split_stage(QWEN_PATTERN) not in (stages.get("pre_tokenizer") or {}).get(
        "pretokenizers", []
    ):
        # For this model type transformers 5 imposes Qwen's own pipeline, unless the config has an `auto_map`.
        config["auto_map"] = {"AutoTokenizer": [None, None]}
    documents = {"tokenizer.json": orjson.dumps(pipeline), "tokenizer_config.json": to_json(config)}
    return documents | ({"chat_template.jinja": template.encode()} if template else {})


def _bos_stage(tokenizer: Tokenizer) -> Json:
    bos = tokenizer.roles["bos_token"]
    first, second = (
        [{"SpecialToken": {"id": bos, "type_id": index}}, {"Sequence": {"id": name, "type_id": index}}]
        for index, name in enumerate("AB")
    )
    return {
        "type": "TemplateProcessing",
        "single": first,
        "pair": first + second,
        "special_tokens": {bos: {"id": bos, "ids": [tokenizer.ids[bos]], "tokens": [bos]}},
    }
