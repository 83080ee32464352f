"""Find the files of one checkpoint from what a user typed. Nothing here opens an archive or reads a weight."""

import posixpath
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

from nemoserve.checkpoint.file_layouts import (
    CONFIG_FILES,
    MODULE_FILE,
    SINGLE_WEIGHTS_FILE,
    checkpoint_paths,
    hugging_face_weights,
    is_hugging_face,
)
from nemoserve.errors import CheckpointError, ConfigError, UnsupportedError
from nemoserve.storage import hub
from nemoserve.storage.blobs import Blob, Tree, stamps, subtree
from nemoserve.storage.faults import AccessRefusedError
from nemoserve.storage.locations import store_of
from nemoserve.storage.store import Store

MAX_FOLDER_DEPTH = 6  # How many levels of a folder are searched for a checkpoint's files.
_MAX_PATHS_IN_MESSAGE = 50
_LATEST_ITERATION_FILE = "latest_checkpointed_iteration.txt"  # Megatron writes it beside a run's `iter_*` folders.
# A user who names one of these means the checkpoint that it is part of.
_FILES_OF_A_CHECKPOINT = ("model_config.yaml", "run_config.yaml", SINGLE_WEIGHTS_FILE)
_FOLDERS_OF_A_CHECKPOINT = ("weights", "model_weights", "context")
_USUAL_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
)
_CUSTOM_CODE_FILE = re.compile(r"[^/]+\.(py|txt|tiktoken)")  # A Hugging Face model's own code, and its vocabularies.


@dataclass(frozen=True)
class CheckpointSource:
    """A checkpoint that has been found, but not yet opened."""

    name: str  # Its full path or address.
    content: Tree | Blob  # The files of its folder, or its single file.
    beside: Tree = field(default_factory=dict)  # Files that lie next to it, among which its tokenizer may be.
    hugging_face: bool = False  # Whether it is a Hugging Face model, which is served as it is.

    def refuse_if_changed(self) -> None:
        """Raise an error if a file has changed since the checkpoint was found.

        Slices read before and after a rewrite would add up to a model that nobody trained.
        """
        store, path = store_of(self.name)
        current = store.file(path) or store.tree(path, MAX_FOLDER_DEPTH)
        if not set(stamps(self.content)).issubset(stamps(current)):
            raise CheckpointError(f"{self.name} changed while it was being read. Try again once it is written.")


def locate(location: str, *, accept_hugging_face: bool = False) -> CheckpointSource:
    """Find the checkpoint at a local path, at an address in a bucket, or on the Hub, from which it is downloaded.

    The location may be the checkpoint itself, a part of it, or a folder that holds it.
    """
    if hub_path := hub.parse_hub_path(location):
        location = str(hub.fetch(hub_path, lambda names: _files_to_fetch(names, accept_hugging_face)))
    store, path = store_of(location)
    parent, name = posixpath.split(path)
    if blob := store.file(path):
        if name not in _FILES_OF_A_CHECKPOINT:
            return CheckpointSource(path, blob, _tokenizer_files_near(store, parent))
        path = parent
    elif name in _FOLDERS_OF_A_CHECKPOINT and _readable_files(store, parent, CONFIG_FILES):
        path = parent
    tree = store.tree(path, MAX_FOLDER_DEPTH)
    if not tree:
        raise store.missing(path)
    if accept_hugging_face and is_hugging_face(tree):
        return CheckpointSource(path, tree, hugging_face=True)
    return locate_in_tree(path, tree)


def locate_in_tree(name: str, tree: Tree) -> CheckpointSource:
    """Find the one checkpoint, at whatever depth, among the files of the folder or archive that is called `name`."""
    paths = checkpoint_paths(tree)
    if not paths:
        if is_hugging_face(tree):
            raise UnsupportedError(
                f"{name} is already a Hugging Face model. It needs no conversion: serve it as it is."
            )
        raise CheckpointError(
            f"{name} holds no NeMo checkpoint: there is no .nemo file, no {', '.join(CONFIG_FILES)}, and no folder "
            "of weights. Check the path."
        )
    path = paths[0] if len(paths) == 1 else _latest_iteration(tree, paths)
    if path is None:
        listing = "".join(f"\n  {name}/{candidate}" for candidate in paths[:_MAX_PATHS_IN_MESSAGE])
        raise ConfigError(f"{name} holds {len(paths)} checkpoints. Choose one of them:{listing}")
    parent_folder = subtree(tree, posixpath.dirname(path))
    return CheckpointSource(
        name=f"{name}/{path}" if path else name,
        content=tree.get(path) or subtree(tree, path),
        beside=_tokenizer_files(tree) | _tokenizer_files(parent_folder),
    )


def location_without_download(location: str) -> str | None:
    """Where a model that is to be served can be read now, or None if it has yet to come from the Hub."""
    hub_path = hub.parse_hub_path(location)
    if hub_path is None:
        return location
    cached = hub.cached_copy(hub_path, lambda names: _files_to_fetch(names, accept_hugging_face=True))
    return None if cached is None else str(cached)


def _latest_iteration(tree: Tree, paths: list[str]) -> str | None:
    """If `paths` are the iterations of one training run, the one that the run records as its latest."""
    parents = {posixpath.dirname(path) for path in paths}
    if len(parents) > 1:
        return None
    (run_folder,) = parents
    tracker = tree.get(posixpath.join(run_folder, _LATEST_ITERATION_FILE))
    if tracker is None:
        return None
    iteration = tracker.text().strip()  # A number, or the word `release`.
    folder_name = f"iter_{iteration:0>7}" if iteration.isdigit() else iteration
    latest = posixpath.join(run_folder, folder_name)
    return latest if latest in paths else None


def _tokenizer_files_near(store: Store, folder: str) -> Tree:
    """The files that may hold the tokenizer of a single-file checkpoint in `folder`."""
    files = _tokenizer_files_in(store, folder)
    if posixpath.basename(folder) == "nemo":  # Some repositories have the .nemo file there, and the tokenizer above.
        return _tokenizer_files_in(store, posixpath.dirname(folder)) | files
    return files


def _tokenizer_files_in(store: Store, folder: str) -> Tree:
    try:
        listing = store.listing(folder)
    except AccessRefusedError:  # Credentials may allow reading objects, and yet not listing them.
        return _readable_files(store, folder, _USUAL_TOKENIZER_FILES)
    if unreadable := hub.tokenizer_file_names(listing.faults):
        raise listing.faults[unreadable[0]]
    return _tokenizer_files(listing.files)


def _tokenizer_files(tree: Tree) -> Tree:
    return {name: tree[name] for name in hub.tokenizer_file_names(tree)}


def _readable_files(store: Store, folder: str, names: Collection[str]) -> Tree:
    """Those of `names` that can be read in `folder`, found without listing it."""
    files = {}
    for name in names:
        # To credentials that may not list, S3 answers for an absent object as it does for a forbidden one.
        with suppress(AccessRefusedError):
            if blob := store.file(f"{folder}/{name}"):
                files[name] = blob
    return files


def _files_to_fetch(names: list[str], accept_hugging_face: bool) -> list[str]:
    """Of the files in a Hub repository, those that are needed to convert or serve its model."""
    tokenizer_files = hub.tokenizer_file_names(names)
    if accept_hugging_face and is_hugging_face(names):
        code_files = [name for name in names if _CUSTOM_CODE_FILE.fullmatch(name)]
        module_files = [name for name in names if MODULE_FILE.fullmatch(name)]
        return [*tokenizer_files, *code_files, *module_files, *hugging_face_weights(names)]

    paths = checkpoint_paths(names)
    if not paths:
        if is_hugging_face(names):
            raise UnsupportedError("That is already a Hugging Face model. It needs no conversion: serve it as it is.")
        return []
    tracker_files = [name for name in names if name == _LATEST_ITERATION_FILE]
    if len(paths) > 1 and not tracker_files:
        listing = "".join(f"\n  {path}" for path in paths[:_MAX_PATHS_IN_MESSAGE])
        raise ConfigError(f"The repository holds {len(paths)} checkpoints. Choose one, as hf://org/name/PATH:{listing}")
    checkpoint_files = [name for name in names if any(_is_at_or_under(name, path) for path in paths)]
    return [*tokenizer_files, *checkpoint_files, *tracker_files]


def _is_at_or_under(name: str, path: str) -> bool:
    return not path or name == path or name.startswith(f"{path}/")
