"""Read a Hugging Face tokenizer folder.

It may have the "fast" form, which is a `tokenizer.json`, or either of the common "slow" forms: a SentencePiece
`tokenizer.model`, or a `vocab.json` with a `merges.txt`.
"""

from nemoserve.checkpoint.tokenizers.byte_level import read_gpt2
from nemoserve.checkpoint.tokenizers.pipeline import Tokenizer
from nemoserve.checkpoint.tokenizers.sentence_piece import read_sentencepiece
from nemoserve.errors import UnsupportedError
from nemoserve.json_types import JsonObject
from nemoserve.storage.blobs import Tree

_ROLES = ("unk_token", "bos_token", "eos_token", "pad_token")
_SUPPORTED_SLOW_CLASSES = ("", "LlamaTokenizer", "GemmaTokenizer", "GPT2Tokenizer", "Qwen2Tokenizer")  # "" is none.


def has_tokenizer(folder: Tree) -> bool:
    """Whether the folder holds a tokenizer in any of the three forms."""
    if "tokenizer.json" in folder or "tokenizer.model" in folder:
        return True
    return "vocab.json" in folder and "merges.txt" in folder


def read_hugging_face(folder: Tree) -> Tokenizer:
    """Read the tokenizer, with the added tokens, chat template and generation config that the folder has for it."""
    config = _read_config(folder)
    tokenizer = _read_fast(folder) if "tokenizer.json" in folder else _read_slow(folder, config)
    for token_id, token in config.get("added_tokens_decoder", {}).items():
        tokenizer.add_token(token_id=int(token_id), **token)
    for content, token_id in _json_or_empty(folder, "added_tokens.json").items():
        tokenizer.add_token(content, token_id)
    for role in _ROLES:
        if token := config.get(role):
            tokenizer.set_role(role, token["content"] if isinstance(token, dict) else token)
    if config.get("add_bos_token") is not None and not tokenizer.adds_bos:
        tokenizer.adds_bos = bool(config["add_bos_token"])
    tokenizer.chat_template = read_chat_template(folder)
    tokenizer.generation_config = _json_or_empty(folder, "generation_config.json")
    return tokenizer


def read_chat_template(folder: Tree) -> str | None:
    """The folder's default chat template, which is in a file of its own or else in `tokenizer_config.json`."""
    if "chat_template.jinja" in folder:
        return folder["chat_template.jinja"].text()
    if "tokenizer_config.json" not in folder:
        return None
    template = folder["tokenizer_config.json"].json().get("chat_template")
    if isinstance(template, list):  # Several templates, each with a name.
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template if isinstance(template, str) else None


def _read_config(folder: Tree) -> JsonObject:
    """Merge the two files of settings. `tokenizer_config.json` wins wherever it has a value."""
    special_tokens = _json_or_empty(folder, "special_tokens_map.json")
    config = _json_or_empty(folder, "tokenizer_config.json")
    return special_tokens | {key: value for key, value in config.items() if value is not None}


def _read_fast(folder: Tree) -> Tokenizer:
    pipeline = _json_or_empty(folder, "tokenizer.json")
    vocabulary = pipeline["model"]["vocab"]
    if isinstance(vocabulary, dict):
        ids = dict(vocabulary)
    else:  # A Unigram model lists its pieces in order, each with a score.
        ids = {piece: index for index, (piece, _score) in enumerate(vocabulary)}
    tokenizer = Tokenizer("Hugging Face", ids, lambda: pipeline, adds_bos=False)
    for token in pipeline.get("added_tokens", []):
        tokenizer.add_token(token_id=token["id"], **token)

    # A post-processor may be a sequence of several. If one puts a special token before a single text, that is BOS.
    post_processor = pipeline.get("post_processor") or {}
    for processor in post_processor.get("processors", [post_processor]):
        first_item = processor.get("single", [{}])[0]
        if special_token := first_item.get("SpecialToken"):
            tokenizer.adds_bos = True
            tokenizer.set_role("bos_token", special_token["id"])
    return tokenizer


def _read_slow(folder: Tree, config: JsonObject) -> Tokenizer:
    class_name = config.get("tokenizer_class", "").removesuffix("Fast")
    if class_name not in _SUPPORTED_SLOW_CLASSES:
        raise UnsupportedError(
            f"The tokenizer is a {class_name} without a tokenizer.json, which is not supported. "
            "Give a folder that has one by `--tokenizer`."
        )
    if "tokenizer.model" not in folder:
        return read_gpt2(folder["vocab.json"], folder["merges.txt"], qwen=class_name == "Qwen2Tokenizer")
    tokenizer = read_sentencepiece(folder["tokenizer.model"], prefix_only_first=config.get("legacy") is False)
    tokenizer.parses_special_tokens = bool(config)  # With no config it is a bare SentencePiece model.
    return tokenizer


def _json_or_empty(folder: Tree, name: str) -> JsonObject:
    return dict(folder[name].json()) if name in folder else {}
