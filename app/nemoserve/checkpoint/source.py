"""From what a user typed to the files of one checkpoint. Nothing here opens an archive or reads a weight."""

import os
import posixpath
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

from nemoserve.errors import CheckpointError, ConfigError, UnsupportedError
from nemoserve.storage import hub
from nemoserve.storage.addresses import require_well_formed
from nemoserve.storage.blobs import Blob, Tree, subtree
from nemoserve.storage.disk import LocalStore as LocalStore
from nemoserve.storage.faults import AccessRefusedError
from nemoserve.storage.store import Store

CONFIG_FILES = ("model_config.yaml", "context/model.yaml", "run_config.yaml")
_LATEST_ITERATION = "latest_checkpointed_iteration.txt"
MAX_DEPTH = 6
MODULE_FILE = re.compile(r"\d+_\w+/[^/]+")  # Of sentence-transformers, such as `1_Pooling/config.json`.
_USUAL_TOKENIZER_FILES = """tokenizer.json tokenizer.model tokenizer_config.json special_tokens_map.json vocab.json
    merges.txt added_tokens.json chat_template.jinja generation_config.json""".split()
_WEIGHTS_MARKER = re.compile(
    r"(?:(.*?)/)??(?:(?:model_)?weights/)?"
    r"(?:\.metadata|[^/]+/\.zarray|(?:mp|tp)_rank_[^/]+/[^/]+\.(?:ckpt|pt))"
)


@dataclass(frozen=True)
class CheckpointSource:
    """A checkpoint's folder or single file, and the files beside it among which its tokenizer may be."""

    name: str
    content: Tree | Blob
    beside: Tree = field(default_factory=dict)
    hugging_face: bool = False  # A model that is served as it is.

    def refuse_if_changed(self) -> None:
        """Slices read before and after a rewrite would add up to a model that nobody trained."""
        store, path = store_of(self.name)
        now = store.file(path) or store.tree(path, MAX_DEPTH)
        if not set(stamps(self.content)) <= set(stamps(now)):
            raise CheckpointError(f"{self.name} changed while it was being read. Try again once it is written.")


def stamps(files: Tree | Blob) -> list[str]:
    return [files.stamp] if isinstance(files, Blob) else sorted(blob.stamp for blob in files.values())


def store_of(location: str) -> tuple[Store, str]:
    require_well_formed(location)
    if "://" not in location:
        return LocalStore(), os.path.abspath(os.path.expanduser(location))
    from nemoserve.storage.buckets import RemoteStore  # fsspec takes a quarter of a second to import.

    return RemoteStore(location), location.rstrip("/")


def locate(location: str, *, accept_hugging_face: bool = False) -> CheckpointSource:
    if where := hub.parse_hub_path(location):
        location = str(hub.fetch(where, lambda names: _files_to_fetch(names, accept_hugging_face)))
    store, path = store_of(location)
    parent, name = posixpath.split(path)
    if blob := store.file(path):
        if name not in ("model_config.yaml", "run_config.yaml", "model_weights.ckpt"):
            beside = _tokenizer_files_in(store, parent)
            if posixpath.basename(parent) == "nemo":
                beside = _tokenizer_files_in(store, posixpath.dirname(parent)) | beside
            return CheckpointSource(path, blob, beside)
        path = parent
    elif name in ("weights", "model_weights", "context") and _readable_files(store, parent, CONFIG_FILES):
        path = parent
    if not (tree := store.tree(path, MAX_DEPTH)):
        raise store.missing(path)
    if accept_hugging_face and is_hugging_face(tree):
        return CheckpointSource(path, tree, hugging_face=True)
    return choose(path, tree)


def _tokenizer_files_in(store: Store, folder: str) -> Tree:
    try:
        listing = store.listing(folder)
    except AccessRefusedError:  # A key may read objects and yet not list them.
        return _readable_files(store, folder, _USUAL_TOKENIZER_FILES)
    for name in hub.tokenizer_files(list(listing.faults)):
        raise listing.faults[name]
    return _tokenizer_files(listing.files)


def _readable_files(store: Store, folder: str, names: Collection[str]) -> Tree:
    """To a key that may not list, S3 answers for an absent object as it does for a forbidden one."""
    files = {}
    for name in names:
        with suppress(AccessRefusedError):
            if blob := store.file(f"{folder}/{name}"):
                files[name] = blob
    return files


def without_download(location: str) -> str | None:
    """Where a model to be served can be read now, or None if it has yet to come from the Hub."""
    if not (where := hub.parse_hub_path(location)):
        return location
    cached = hub.cached_copy(where, lambda names: _files_to_fetch(names, accept_hugging_face=True))
    return None if cached is None else str(cached)


def is_hugging_face(names: Collection[str]) -> bool:
    return "config.json" in names and bool(hugging_face_weights(names))


def hugging_face_weights(names: Collection[str]) -> list[str]:
    top = [name for name in names if "/" not in name]
    # Mistral's repositories hold the weights twice, the second time as `consolidated.safetensors`.
    patterns = (r"model.*\.safetensors", r"(?!adapter_).*\.safetensors", r"pytorch_model.*\.bin")
    return next(filter(None, ([name for name in top if re.fullmatch(each, name)] for each in patterns)), [])


def choose(name: str, tree: Tree) -> CheckpointSource:
    """Find the one checkpoint in a folder or an archive, at whatever depth."""
    found = _candidates(tree)
    if len(found) > 1:
        found = _latest_iteration(tree, found)
    if not found:
        if is_hugging_face(tree):
            raise UnsupportedError(
                f"{name} is already a Hugging Face model. It needs no conversion: serve it as it is."
            )
        raise CheckpointError(
            f"{name} holds no NeMo checkpoint: there is no .nemo file, no {', '.join(CONFIG_FILES)}, and no folder "
            "of weights. Check the path."
        )
    if len(found) > 1:
        listing = "".join(f"\n  {name}/{path}" for path in found[:50])
        raise ConfigError(f"{name} holds {len(found)} checkpoints. Choose one of them:{listing}")
    (path,) = found
    beside = _tokenizer_files(tree) | _tokenizer_files(subtree(tree, posixpath.dirname(path)))
    return CheckpointSource(f"{name}/{path}" if path else name, tree.get(path) or subtree(tree, path), beside)


def _candidates(names: Collection[str]) -> list[str]:
    folders = {
        name.removesuffix(config).rstrip("/")
        for name in names
        for config in CONFIG_FILES
        if name == config or name.endswith(f"/{config}")
    }
    weights = {match[1] or "" for name in names if (match := _WEIGHTS_MARKER.fullmatch(name))}
    files = {name for name in names if name.lower().endswith(".nemo")}
    lone_weights = {name for name in names if name.lower().endswith(".ckpt")}
    # A config with no weights, such as a copy published beside a .nemo file, does not hide the checkpoint.
    whole = {folder for folder in folders if folder in weights or posixpath.join(folder, "model_weights.ckpt") in names}
    whole |= {posixpath.dirname(name) for name in names if posixpath.basename(name) == "adapter_config.json"}
    if "" in whole:
        return [""]
    return sorted(whole | files or folders or weights or lone_weights)


def _latest_iteration(tree: Tree, found: list[str]) -> list[str]:
    parents = {posixpath.dirname(path) for path in found}
    if len(parents) > 1 or not (tracker := tree.get(posixpath.join(*parents, _LATEST_ITERATION))):
        return found
    iteration = tracker.text().strip()
    latest = posixpath.join(*parents, f"iter_{iteration:0>7}" if iteration.isdigit() else iteration)
    return [latest] if latest in found else found


def _tokenizer_files(tree: Tree) -> Tree:
    return {name: tree[name] for name in hub.tokenizer_files(list(tree))}


def _files_to_fetch(names: list[str], accept_hugging_face: bool) -> list[str]:
    small = hub.tokenizer_files(names)
    if accept_hugging_face and is_hugging_face(names):
        code = [name for name in names if re.fullmatch(r"[^/]+\.(py|txt|tiktoken)", name)]
        return [*small, *code, *filter(MODULE_FILE.fullmatch, names), *hugging_face_weights(names)]
    found = _candidates(names)
    if len(found) > 1 and _LATEST_ITERATION not in names:
        listing = "".join(f"\n  {path}" for path in found[:50])
        raise ConfigError(f"The repository holds {len(found)} checkpoints. Choose one, as hf://org/name/PATH:{listing}")
    if not found and is_hugging_face(names):
        raise UnsupportedError("That is already a Hugging Face model. It needs no conversion: serve it as it is.")
    inside = [name for name in names if any(not path or f"{name}/".startswith(f"{path}/") for path in found)]
    return [*small, *inside, *(name for name in names if name == _LATEST_ITERATION)] if found else []
