"""Find the tokenizer that a checkpoint was trained with: inside it, beside it, on the Hub, or where the user says."""

import posixpath
import re
from dataclasses import replace
from typing import Any

from nemoserve.checkpoint.reader import OpenCheckpoint
from nemoserve.checkpoint.source import store_of
from nemoserve.checkpoint.tokenizers.byte_level import TIKTOKEN_PATTERNS, TIKTOKEN_ROLES, read_tiktoken
from nemoserve.checkpoint.tokenizers.hugging_face import has_tokenizer, read_hugging_face
from nemoserve.checkpoint.tokenizers.pipeline import Tokenizer
from nemoserve.checkpoint.tokenizers.sentence_piece import read_sentencepiece
from nemoserve.checkpoint.training_config import TrainingConfig, count, flag, text, texts
from nemoserve.errors import ConfigError, NemoserveError, SourceUnavailableError, UnsupportedError
from nemoserve.storage import hub
from nemoserve.storage.blobs import Blob, Tree, subtree
from nemoserve.storage.damage import reporting_damage

_REMEDY = "Give its folder, file or Hub id by `--tokenizer` (in the serve config, `tokenizer`)."
# NeMo's wrapper adds the tokens that a vocabulary lacks in this order, which decides their ids.
_WRAPPER_ROLES = ("unk_token", "mask_token", "pad_token", "sep_token", "eos_token", "bos_token", "cls_token")
_USUAL_EOS_TOKENS = ("</s>", "<eos>", "<|eot_id|>", "<|im_end|>", "<|end_of_text|>", "<|endoftext|>")
_BUILT_IN_GPT2 = "openai-community/gpt2"


def tokenizer_files(location: str) -> Tree | Blob:
    """The files that a `--tokenizer` names."""
    if where := hub.parse_hub_path(location):
        location = str(hub.fetch(where, hub.tokenizer_files))
    store, path = store_of(location)
    if blob := store.file(path):
        if posixpath.basename(path) not in ("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"):
            return blob
        path = posixpath.dirname(path)
    if not (folder := store.tree(path, 1)):
        raise store.missing(path)
    if not has_tokenizer(folder):
        raise ConfigError(
            f"{location} has no tokenizer.json, tokenizer.model, or vocab.json with merges.txt. {_REMEDY}"
        )
    return {name: folder[name] for name in hub.tokenizer_files(list(folder))}


def find_tokenizer(container: OpenCheckpoint, settings: TrainingConfig, supplied: Tree | Blob | None) -> Tokenizer:
    with reporting_damage(f"The tokenizer of {container.name}" if supplied is None else "The tokenizer given"):
        name = tokenizer_name(settings)  # Always read, so that the manifest has it to hold adapters against.
        origin = "given"
        if supplied is None:
            held = _held_files(container, settings)
            origin = "the Hub" if held is None else "beside the checkpoint" if held is container.beside else "recorded"
            supplied = held or _named_files(name)
        if not isinstance(supplied, Blob):
            tokenizer = read_hugging_face(supplied)
            _add_wrapper_tokens(tokenizer, settings)
        elif supplied.starts_with_text("["):
            tokenizer = _tiktoken(supplied, settings)
        else:
            tokenizer = _sentencepiece(supplied, settings)
        settings.choose("kind of tokenizer", tokenizer.kind, origin)
        if generation_config := container.files.get("context/artifacts/generation_config.json"):
            tokenizer.generation_config |= generation_config.json()
        # NeMo's SentencePiece wrapper has a mapping in a syntax of its own under this key.
        if isinstance(template := settings.peek("tokenizer.chat_template")[1], str):
            tokenizer.chat_template = template
        return tokenizer


def own_tokenizer(container: OpenCheckpoint, settings: TrainingConfig) -> Tokenizer | None:
    """The tokenizer, if the checkpoint itself holds it."""
    try:
        files = _held_files(replace(container, beside={}), settings)
    except (ConfigError, UnsupportedError):
        return None
    return None if files is None else find_tokenizer(container, settings, files)


def tokenizer_name(settings: TrainingConfig) -> str:
    names = ("tokenizer.type", "tokenizer.pretrained_model_name", "tokenizer.tokenizer_model")
    return settings.get(text, *names, default=None) or ""


def _held_files(container: OpenCheckpoint, settings: TrainingConfig) -> Tree | Blob | None:
    """None if the checkpoint only names its tokenizer."""

    def recorded(*names: str) -> str:
        return settings.get(text, *(f"tokenizer.{name}" for name in names), default=None) or ""

    def file(reference: str) -> Blob:
        # A recorded path is one on the training machine, so only its last part means anything here.
        name = posixpath.basename(reference.removeprefix("nemo:"))
        inside = [f"context/{reference}", name, *(f"{folder}/{name}" for folder in ("context", "tokenizer"))]
        nearby = [container.beside.get(spelling) for spelling in (name, re.sub(r"^[0-9a-f]{32}_", "", name))]
        if blob := next(filter(None, [*map(container.files.get, inside), *nearby]), None):
            return blob
        raise ConfigError(f"The checkpoint names the tokenizer file {reference!r} but does not hold it. {_REMEDY}")

    kind = recorded("library", "tokenizer_type", "_target_").lower()
    if "sentencepiece" in kind or "tiktoken" in kind or kind == "llama2tokenizer":
        names = ("model", "model_path", "tokenizer_model", "vocab_file")
        return file(recorded(*(reversed(names) if "tiktoken" in kind else names)))
    if not re.search("huggingface|megatron|gpt2|autotokenizer", kind):
        raise UnsupportedError(f"The checkpoint's tokenizer ({kind or 'none is recorded'}) is not supported. {_REMEDY}")
    for path in (f"context/{tokenizer_name(settings)}", "context/nemo_tokenizer", "tokenizer"):
        if has_tokenizer(folder := subtree(container.files, path)):
            return folder
    if (vocabulary := recorded("vocab_file")) and (merges := recorded("merge_file", "merges_file")):
        return {"vocab.json": file(vocabulary), "merges.txt": file(merges)}
    return container.beside if has_tokenizer(container.beside) else None


def _named_files(name: str) -> Tree | Blob:
    name = _BUILT_IN_GPT2 if re.fullmatch(r"gpt2|GPT2BPETokenizer|megatron-gpt-345m", name) else name
    problem = f"The checkpoint only names its tokenizer, {name!r}"
    if not hub.parse_hub_path(name):
        raise ConfigError(f"{problem}, which is not a Hub id. {_REMEDY}")
    try:
        return tokenizer_files(name)
    except NemoserveError as error:
        kind_of_error = SourceUnavailableError if isinstance(error, SourceUnavailableError) else ConfigError
        raise kind_of_error(f"{problem}. {_REMEDY} {error}") from None


def _add_wrapper_tokens(tokenizer: Tokenizer, settings: TrainingConfig) -> None:
    for role in _WRAPPER_ROLES:
        names = f"tokenizer.{role}", f"tokenizer.special_tokens.{role}"
        if token := settings.get(text, *names, default=None):
            tokenizer.set_role(role, token)
    names = "tokenizer.additional_special_tokens", "tokenizer.special_tokens.additional_special_tokens"
    for token in settings.get(texts, *names, default=None) or []:
        tokenizer.add_token(token)
    # A tokenizer.json that comes alone names no EOS, and a model with none would never stop.
    if "eos_token" not in tokenizer.roles and (
        usual := [token for token in _USUAL_EOS_TOKENS if token in tokenizer.added]
    ):
        tokenizer.set_role("eos_token", settings.choose("tokenizer.eos_token", usual[0], "by its usual spelling"))
        tokenizer.generation_config.setdefault("eos_token_id", [tokenizer.ids[token] for token in usual])


def _sentencepiece(file: Blob, settings: TrainingConfig) -> Tokenizer:
    def by_role(value: Any) -> dict[str, str]:
        return dict(zip(value, texts(list(value.values()) if isinstance(value, dict) else value), strict=True))

    tokenizer = read_sentencepiece(file)
    special_tokens = settings.get(by_role, "tokenizer.special_tokens", default=None)
    legacy_names = "tokenizer.sentencepiece_legacy", "tokenizer.legacy", "tokenizer.legacy_tokenizer"
    if special_tokens and settings.get(flag, *legacy_names, default=settings.dialect == "NeMo 1"):
        tokenizer.parses_special_tokens = True
        for role, token in special_tokens.items():
            tokenizer.add_token(token)
            if role in _WRAPPER_ROLES:
                tokenizer.set_role(role, token)
    return tokenizer


def _tiktoken(file: Blob, settings: TrainingConfig) -> Tokenizer:
    pattern = settings.get(text, "tokenizer.pattern", "tokenizer.tiktoken_pattern", default="v2")
    reserved_names = "tokenizer.num_special_tokens", "tokenizer.tiktoken_num_special_tokens"
    named_names = "tokenizer.special_tokens", "tokenizer.tiktoken_special_tokens"
    return read_tiktoken(
        file,
        TIKTOKEN_PATTERNS.get(pattern, pattern),
        size=settings.get(count, "tokenizer.vocab_size", default=2**17),
        reserved=settings.get(count, *reserved_names, default=1000),
        named=settings.get(texts, *named_names, default=list(TIKTOKEN_ROLES.values())),
    )
