"""Hugging Face tokenizer folders, in the fast form (`tokenizer.json`) or either of the common slow ones."""

from nemoserve.checkpoint.tokenizers.byte_level import read_gpt2
from nemoserve.checkpoint.tokenizers.pipeline import Json, Tokenizer
from nemoserve.checkpoint.tokenizers.sentence_piece import read_sentencepiece
from nemoserve.errors import UnsupportedError
from nemoserve.storage.blobs import Tree

_ROLES = ("unk_token", "bos_token", "eos_token", "pad_token")
_SLOW_CLASSES = ("", "LlamaTokenizer", "GemmaTokenizer", "GPT2Tokenizer", "Qwen2Tokenizer")


def has_tokenizer(folder: Tree) -> bool:
    return "tokenizer.json" in folder or "tokenizer.model" in folder or {"vocab.json", "merges.txt"} <= folder.keys()


def read_hugging_face(folder: Tree) -> Tokenizer:
    def document(name: str) -> Json:
        return dict(folder[name].json()) if name in folder else {}

    config = document("special_tokens_map.json") | {
        k: v for k, v in document("tokenizer_config.json").items() if v is not None
    }
    tokenizer = _fast(document("tokenizer.json")) if "tokenizer.json" in folder else _slow(folder, config)
    for token_id, token in config.get("added_tokens_decoder", {}).items():
        tokenizer.add_token(token_id=int(token_id), **token)
    for content, token_id in document("added_tokens.json").items():
        tokenizer.add_token(content, token_id)
    for role in _ROLES:
        if token := config.get(role):
            tokenizer.set_role(role, token["content"] if isinstance(token, dict) else token)
    if config.get("add_bos_token") is not None and not tokenizer.adds_bos:
        tokenizer.adds_bos = bool(config["add_bos_token"])
    tokenizer.chat_template = read_chat_template(folder)
    tokenizer.generation_config = document("generation_config.json")
    return tokenizer


def _fast(document: Json) -> Tokenizer:
    vocabulary = document["model"]["vocab"]
    ids = (
        dict(vocabulary)
        if isinstance(vocabulary, dict)
        else {piece: index for index, (piece, _) in enumerate(vocabulary)}
    )
    tokenizer = Tokenizer("Hugging Face", ids, lambda: document, adds_bos=False)
    for token in document.get("added_tokens", []):
        tokenizer.add_token(token_id=token["id"], **token)
    last = document.get("post_processor") or {}
    for processor in last.get("processors", [last]):
        if first := processor.get("single", [{}])[0].get("SpecialToken"):
            tokenizer.adds_bos = True
            tokenizer.set_role("bos_token", first["id"])
    return tokenizer


def _slow(folder: Tree, config: Json) -> Tokenizer:
    class_name = config.get("tokenizer_class", "").removesuffix("Fast")
    if class_name not in _SLOW_CLASSES:
        raise UnsupportedError(
            f"The tokenizer is a {class_name} without a tokenizer.json, which is not supported. "
            "Give a folder that has one by `--tokenizer`."
        )
    if "tokenizer.model" not in folder:
        return read_gpt2(folder["vocab.json"], folder["merges.txt"], qwen=class_name == "Qwen2Tokenizer")
    tokenizer = read_sentencepiece(folder["tokenizer.model"], prefix_only_first=config.get("legacy") is False)
    tokenizer.parses_special_tokens = bool(config)  # With no config it is a bare SentencePiece model.
    return tokenizer


def read_chat_template(folder: Tree) -> str | None:
    if "chat_template.jinja" in folder:
        return folder["chat_template.jinja"].text()
    configured = (
        folder["tokenizer_config.json"].json().get("chat_template") if "tokenizer_config.json" in folder else None
    )
    if isinstance(configured, list):
        configured = next((entry["template"] for entry in configured if entry["name"] == "default"), None)
    return configured if isinstance(configured, str) else None
