"""Find the tokenizer that a checkpoint was trained with: where the user says, inside it, beside it, or on the Hub."""

import posixpath
import re
from dataclasses import replace

from nemoserve.checkpoint.reader import OpenCheckpoint
from nemoserve.checkpoint.setting_types import text
from nemoserve.checkpoint.tokenizers.hugging_face import has_tokenizer
from nemoserve.checkpoint.tokenizers.nemo_wrappers import read_as_trained
from nemoserve.checkpoint.tokenizers.pipeline import Tokenizer
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.errors import ConfigError, NemoserveError, SourceUnavailableError, UnsupportedError
from nemoserve.storage import hub
from nemoserve.storage.blobs import Blob, Tree, subtree
from nemoserve.storage.damage import reporting_damage
from nemoserve.storage.locations import store_of

_REMEDY = "Give its folder, file or Hub id by `--tokenizer` (in the serve config, `tokenizer`)."
# A user who names one of these files means the folder that it is in.
_FILES_OF_A_FOLDER = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt")
_MODEL_FILE_KEYS = ("model", "model_path", "tokenizer_model", "vocab_file")
_FOLDER_KINDS = re.compile("huggingface|megatron|gpt2|autotokenizer")
_ARTIFACT_PREFIX = re.compile(r"^[0-9a-f]{32}_")  # NeMo 1 puts a random id before the name of each file that it packs.
_MEGATRONS_NAMES_FOR_GPT2 = ("gpt2", "GPT2BPETokenizer", "megatron-gpt-345m")
_MEGATRONS_SENTENCEPIECE_TYPES = r"(GPT)?SentencePieceTokenizer|Llama2Tokenizer"
_GPT2_REPOSITORY = "openai-community/gpt2"


def tokenizer_files(location: str) -> Tree | Blob:
    """The folder or single file that a `--tokenizer` names. If it is on the Hub, it is downloaded."""
    if hub_path := hub.parse_hub_path(location):
        location = str(hub.fetch(hub_path, hub.tokenizer_file_names))
    store, path = store_of(location)
    if blob := store.file(path):
        if posixpath.basename(path) not in _FILES_OF_A_FOLDER:
            return blob
        path = posixpath.dirname(path)
    folder = store.tree(path, depth=1)
    if not folder:
        raise store.missing(path)
    folder = _with_usual_names(folder)
    if not has_tokenizer(folder):
        raise ConfigError(
            f"{location} has no tokenizer.json, tokenizer.model, or vocab.json with merges.txt. {_REMEDY}"
        )
    return {name: folder[name] for name in hub.tokenizer_file_names(folder)}


def _with_usual_names(folder: Tree) -> Tree:
    """Megatron's users keep GPT-2's two files under names such as `gpt2-vocab.json`."""
    renamed = dict(folder)
    for usual_name in ("vocab.json", "merges.txt"):
        candidates = [name for name in folder if name.endswith(usual_name)]
        if len(candidates) == 1:
            renamed[usual_name] = renamed.pop(candidates[0])
    return renamed


def find_tokenizer(checkpoint: OpenCheckpoint, config: TrainingConfig, supplied: Tree | Blob | None) -> Tokenizer:
    """Read the checkpoint's tokenizer. If the user has `supplied` its files, no others are looked for."""
    description = f"The tokenizer of {checkpoint.name}" if supplied is None else "The tokenizer given"
    with reporting_damage(description):
        # The name is always read, so that it is recorded in the manifest, where adapters are checked against it.
        name = tokenizer_name(config)
        if supplied is None:
            files, origin = _find_files(checkpoint, config, name)
        else:
            files, origin = supplied, "given"
        tokenizer = read_as_trained(files, config)
        config.choose("kind of tokenizer", tokenizer.kind, origin)
        if generation_config := checkpoint.files.get("context/artifacts/generation_config.json"):
            tokenizer.generation_config |= generation_config.json()
        # Megatron-Bridge 0.2 has the generation config among the model's settings.
        if stop_ids := config.peek("generation_config.config_dict.eos_token_id").value:
            tokenizer.generation_config["eos_token_id"] = stop_ids
        _, chat_template = config.peek("tokenizer.chat_template")
        if isinstance(chat_template, str):  # NeMo's SentencePiece wrapper has a mapping in a syntax of its own here.
            tokenizer.chat_template = chat_template
        return tokenizer


def own_tokenizer(checkpoint: OpenCheckpoint, config: TrainingConfig) -> Tokenizer | None:
    """Read the tokenizer only if the checkpoint itself holds it, and not if it is beside it or on the Hub."""
    try:
        files = _files_in_or_beside(replace(checkpoint, beside={}), config)
    except (ConfigError, UnsupportedError):
        return None
    return None if files is None else find_tokenizer(checkpoint, config, files)


def tokenizer_name(config: TrainingConfig) -> str:
    """What the training config calls its tokenizer, which is usually a Hub id or a path. It may be empty."""
    return _recorded(config, "type", "pretrained_model_name", "tokenizer_model")


def _recorded(config: TrainingConfig, *keys: str) -> str:
    """The first of these keys that has a value in the config's `tokenizer` section, or else empty text."""
    return config.get(text, *(f"tokenizer.{key}" for key in keys), default=None) or ""


def _find_files(checkpoint: OpenCheckpoint, config: TrainingConfig, name: str) -> tuple[Tree | Blob, str]:
    """Return the tokenizer's files, and where they came from, in words for the user."""
    files = _files_in_or_beside(checkpoint, config)
    if files is None:
        return _files_from_hub(name), "the Hub"
    if files is checkpoint.beside:
        return files, "beside the checkpoint"
    return files, "recorded"


def _files_in_or_beside(checkpoint: OpenCheckpoint, config: TrainingConfig) -> Tree | Blob | None:
    """The tokenizer's files, or None if the checkpoint only names its tokenizer."""
    kind = _recorded(config, "library", "tokenizer_type", "_target_").lower()
    if kind == "megatron" and re.fullmatch(_MEGATRONS_SENTENCEPIECE_TYPES, _recorded(config, "type")):
        kind = "sentencepiece"
    if "tiktoken" in kind:  # It has the same keys as SentencePiece, but prefers `vocab_file`.
        return _recorded_file(checkpoint, _recorded(config, *reversed(_MODEL_FILE_KEYS)))
    if "sentencepiece" in kind or kind == "llama2tokenizer":
        return _recorded_file(checkpoint, _recorded(config, *_MODEL_FILE_KEYS))
    if not _FOLDER_KINDS.search(kind):
        raise UnsupportedError(f"The checkpoint's tokenizer ({kind or 'none is recorded'}) is not supported. {_REMEDY}")

    for path in (f"context/{tokenizer_name(config)}", "context/nemo_tokenizer", "tokenizer"):
        folder = subtree(checkpoint.files, path)
        if has_tokenizer(folder):
            return folder
    vocabulary_path = _recorded(config, "vocab_file")
    if vocabulary_path:
        merges_path = _recorded(config, "merge_file", "merges_file")
        if merges_path:
            return {
                "vocab.json": _recorded_file(checkpoint, vocabulary_path),
                "merges.txt": _recorded_file(checkpoint, merges_path),
            }
    return checkpoint.beside if has_tokenizer(checkpoint.beside) else None


def _recorded_file(checkpoint: OpenCheckpoint, recorded_path: str) -> Blob:
    """Find a file that the training config refers to, in the checkpoint or else beside it."""
    # A recorded path is one on the training machine, so only its last part means anything here.
    name = posixpath.basename(recorded_path.removeprefix("nemo:"))
    for path in (f"context/{recorded_path}", name, f"context/{name}", f"tokenizer/{name}"):
        if path in checkpoint.files:
            return checkpoint.files[path]
    for path in (name, _ARTIFACT_PREFIX.sub("", name)):
        if path in checkpoint.beside:
            return checkpoint.beside[path]
    raise ConfigError(f"The checkpoint names the tokenizer file {recorded_path!r} but does not hold it. {_REMEDY}")


def _files_from_hub(name: str) -> Tree | Blob:
    if name in _MEGATRONS_NAMES_FOR_GPT2:
        name = _GPT2_REPOSITORY
    problem = f"The checkpoint only names its tokenizer, {name!r}"
    if not hub.parse_hub_path(name):
        raise ConfigError(f"{problem}, which is not a Hub id. {_REMEDY}")
    try:
        return tokenizer_files(name)
    except SourceUnavailableError as error:
        raise SourceUnavailableError(f"{problem}. {_REMEDY} {error}") from None
    except NemoserveError as error:
        raise ConfigError(f"{problem}. {_REMEDY} {error}") from None
