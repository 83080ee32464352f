"""The files of a converted model other than its weights."""

from typing import Any

import orjson

from nemoserve.checkpoint.architecture import Architecture
from nemoserve.checkpoint.prompts import PromptFormat
from nemoserve.checkpoint.retrieval import PREFIXES, Retrieval
from nemoserve.checkpoint.tokenizers.byte_level import QWEN_PATTERN
from nemoserve.checkpoint.tokenizers.pipeline import Json, Tokenizer, split_stage
from nemoserve.families.registry import Family

TEMPLATE_FILE, PROMPTS_FILE = "chat_template.jinja", "config_sentence_transformers.json"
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
        **(_retrieval_config(model.retrieval) if model.retrieval else {}),
    }


def _retrieval_config(retrieval: Retrieval) -> Json:
    """The model type stays `llama`, since NVIDIA's own `llama_bidirec` needs remote code."""
    config = {"is_causal": False, "pooling": retrieval.pooling, "tie_word_embeddings": True}
    if retrieval.task == "embed":
        return config | {"architectures": ["LlamaBidirectionalModel"]}
    head = {"id2label": {"0": "score"}, "problem_type": "regression"}  # One raw score, with no sigmoid.
    return config | head | {"architectures": ["LlamaBidirectionalForSequenceClassification"]}


def task_documents(model: Architecture, tokenizer: Tokenizer, prompt: PromptFormat) -> dict[str, bytes]:
    if model.retrieval is None:
        return {"generation_config.json": to_json(generation_config(tokenizer, prompt))}
    return {PROMPTS_FILE: to_json({"prompts": PREFIXES})} if model.retrieval.task == "embed" else {}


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


def tokenizer_documents(
    tokenizer: Tokenizer, prompt: PromptFormat, family: Family, add_eos: bool = False
) -> dict[str, bytes]:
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
        "post_processor": _marking_stage(tokenizer, prompt.add_bos, add_eos) if prompt.add_bos or add_eos else None,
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
    return documents | ({TEMPLATE_FILE: template.encode()} if template else {})


def _marking_stage(tokenizer: Tokenizer, add_bos: bool | None, add_eos: bool) -> Json:
    before, after = (
        [tokenizer.roles[role]] if add else [] for role, add in (("bos_token", add_bos), ("eos_token", add_eos))
    )

    def marked(name: str, index: int) -> list[Json]:
        start, end = ([{"SpecialToken": {"id": mark, "type_id": index}} for mark in each] for each in (before, after))
        return [*start, {"Sequence": {"id": name, "type_id": index}}, *end]

    return {
        "type": "TemplateProcessing",
        "single": marked("A", 0),
        "pair": marked("A", 0) + marked("B", 1),
        "special_tokens": {
            mark: {"id": mark, "ids": [tokenizer.ids[mark]], "tokens": [mark]} for mark in before + after
        },
    }
