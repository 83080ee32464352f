"""Find the files of one checkpoint from what a user typed. Nothing here opens an archive or reads a weight."""

import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import TypeVar

from nemoserve.checkpoint.file_layouts import (
    CONFIG_FILES,
    SINGLE_WEIGHTS_FILE,
    checkpoint_paths,
    is_hugging_face,
)
from nemoserve.checkpoint.hub_files import files_to_fetch
from nemoserve.checkpoint.nearby_files import readable_files, tokenizer_files_among, tokenizer_files_near
from nemoserve.checkpoint.runs import (
    RANK_FOLDER,
    Save,
    finished_saves,
    position_of,
    step_in_name,
    unfinished_marker,
)
from nemoserve.errors import CheckpointError, ConfigError, NemoserveError, UnsupportedError
from nemoserve.storage import hub
from nemoserve.storage.blobs import Blob, Tree, stamps, subtree
from nemoserve.storage.locations import store_of
from nemoserve.storage.store import Listing, Store

MAX_FOLDER_DEPTH = 6  # How many levels of a folder are searched for a checkpoint's files.
_MAX_PATHS_IN_MESSAGE = 50
_MAX_DELETED_SAVES = 5  # How many in a row a trainer may delete under one command.
_SAVES_FOLDER = "checkpoints"  # Where each stack puts the saves, in an experiment's folder.
# A user who names one of these means the checkpoint that it is part of.
_FILES_OF_A_CHECKPOINT = ("model_config.yaml", "run_config.yaml", SINGLE_WEIGHTS_FILE)
_FOLDERS_OF_A_CHECKPOINT = ("weights", "model_weights", "context")

T = TypeVar("T")


class NoCheckpointError(CheckpointError):
    """A folder or an archive holds files, but no checkpoint."""


class NoFinishedSaveError(CheckpointError):
    """Training has not finished a save yet, or not the one that was named."""


@dataclass(frozen=True)
class CheckpointSource:
    """A checkpoint that has been found, but not yet opened."""

    name: str  # Its full path or address.
    content: Tree | Blob  # The files of its folder, or its single file.
    beside: Tree = field(default_factory=dict)  # Files that lie next to it, among which its tokenizer may be.
    hugging_face: bool = False  # Whether it is a Hugging Face model, which is served as it is.
    from_run: bool = False  # Whether it was chosen among the saves of a run.

    def has_changed(self) -> bool:
        store, path = store_of(self.name)
        return not set(stamps(self.content)).issubset(stamps(_content_at(store, path)))

    def refuse_if_changed(self) -> None:
        """Raise an error if a file has changed since the checkpoint was found.

        Slices read before and after a rewrite would add up to a model that nobody trained.
        """
        if self.has_changed():
            raise CheckpointError(f"{self.name} changed while it was being read. Try again once it is written.")


def locate(location: str, *, accept_hugging_face: bool = False) -> CheckpointSource:
    """Find the checkpoint at a local path, at an address in a bucket, or on the Hub, from which it is downloaded.

    The location may be the checkpoint itself, a part of it, or a folder that holds it. The folder of a training run
    means its newest finished save.
    """
    return next(locate_newest_first(location, accept_hugging_face=accept_hugging_face))


def locate_newest_first(location: str, *, accept_hugging_face: bool = False) -> Iterator[CheckpointSource]:
    """Yield what `locate` finds and then, if the location is a run's folder, each earlier save."""
    if hub_path := hub.parse_hub_path(location):
        location = str(hub.fetch(hub_path, lambda names: files_to_fetch(names, accept_hugging_face)))
    store, path = store_of(location)
    parent, name = posixpath.split(path)
    if position_of(name) and readable_files(store, parent, [unfinished_marker(name)]):
        raise NoFinishedSaveError(f"{path} is marked as unfinished. Wait for training, or name another checkpoint.")
    if blob := store.file(path):
        if name not in _FILES_OF_A_CHECKPOINT:
            yield CheckpointSource(path, blob, tokenizer_files_near(store, parent))
            return
        path = parent
    elif name in _FOLDERS_OF_A_CHECKPOINT and readable_files(store, parent, CONFIG_FILES):
        path = parent
    if run := _Run.at(store, path):
        yield from run.sources()
        return
    tree = _folder_at(store, path)
    if not tree:
        raise store.missing(path)
    if accept_hugging_face and is_hugging_face(tree):
        yield CheckpointSource(path, tree, hugging_face=True)
    else:
        yield locate_in_tree(path, tree)


def passing_over_deleted(find: Callable[[], CheckpointSource], read: Callable[[CheckpointSource], T]) -> T:
    """Read a checkpoint. If it is a run's save and the trainer deletes it meanwhile, read the next one found."""
    for _ in range(_MAX_DELETED_SAVES):
        source = find()
        try:
            return read(source)
        except NemoserveError:
            if not source.from_run or not source.has_changed():
                raise
    return read(find())


@dataclass(frozen=True)
class _Run:
    """The folder that holds a run's saves. Only the save that is asked for is listed, since a run has many files."""

    store: Store
    path: str
    beside: Tree
    saves: list[Save]

    @classmethod
    def at(cls, store: Store, path: str, beside: Tree | None = None) -> "_Run | None":
        listing = store.listing(path)
        if checkpoint_paths(listing.files) == [""] or is_hugging_face(listing.files):
            return None
        beside = (beside or {}) | tokenizer_files_among(listing.files)
        saves = finished_saves(listing, lambda name: store.listing(f"{path}/{name}"))
        if saves is not None:
            return cls(store, path, beside, saves)
        if _SAVES_FOLDER in listing.folders and not checkpoint_paths(listing.files):
            return cls.at(store, f"{path}/{_SAVES_FOLDER}", beside)
        return None

    def sources(self) -> Iterator[CheckpointSource]:
        is_empty = True
        for _, saves in groupby(self.saves, key=lambda save: save.position):
            for source in self._at_one_position(list(saves)):
                is_empty = False
                yield source
        if is_empty:
            raise _no_finished_save_error(self.path)

    def _at_one_position(self, saves: list[Save]) -> Iterator[CheckpointSource]:
        sources = filter(None, map(self._source_of, saves))
        if len(saves) == 1 or step_in_name(saves[0].name) is not None:
            return sources
        from nemoserve.checkpoint.steps import step_of  # It needs the readers of weights, which `--help` does without.

        # Names that have only an epoch do not tell which came last.
        return iter(sorted(sources, key=lambda source: step_of(source.name, source.content) or 0, reverse=True))

    def _source_of(self, save: Save) -> CheckpointSource | None:
        """None if the trainer has begun to delete it, so that its listing may lack files."""
        path = f"{self.path}/{save.name}"
        content = _content_at(self.store, path)
        if not content or readable_files(self.store, self.path, [unfinished_marker(save.name)]):
            return None
        return CheckpointSource(path, content, self.beside, from_run=True)


def _no_finished_save_error(path: str) -> NoFinishedSaveError:
    return NoFinishedSaveError(f"The run in {path} has no finished checkpoint. Wait for training to save one.")


def _content_at(store: Store, path: str) -> Tree | Blob:
    return store.file(path) or _folder_at(store, path)


def _folder_at(store: Store, path: str) -> Tree:
    """As for NeMo 1 itself, `RUN/NAME.ckpt` may stand for the file of that name in the folder of each rank."""
    tree = store.tree(path, MAX_FOLDER_DEPTH)
    parent, name = posixpath.split(path)
    if tree or not name.endswith(".ckpt"):
        return tree
    rank_paths = [f"{folder}/{name}" for folder in store.listing(parent).folders if RANK_FOLDER.fullmatch(folder)]
    return readable_files(store, parent, rank_paths)


def locate_in_tree(name: str, tree: Tree) -> CheckpointSource:
    """Find the one checkpoint, at whatever depth, among the files of the folder or archive that is called `name`."""
    paths = checkpoint_paths(tree)
    if not paths:
        if is_hugging_face(tree):
            raise UnsupportedError(
                f"{name} is already a Hugging Face model. It needs no conversion: serve it as it is."
            )
        raise NoCheckpointError(
            f"{name} holds no NeMo checkpoint: there is no .nemo file, no {', '.join(CONFIG_FILES)}, and no folder "
            "of weights. Check the path."
        )
    newest_save = _newest_save(name, tree, paths)
    if newest_save is None and len(paths) > 1:
        listing = "".join(f"\n  {name}/{candidate}" for candidate in paths[:_MAX_PATHS_IN_MESSAGE])
        raise ConfigError(f"{name} holds {len(paths)} checkpoints. Choose one of them:{listing}")
    path = newest_save or paths[0]
    parent_folder = subtree(tree, posixpath.dirname(path))
    return CheckpointSource(
        name=f"{name}/{path}" if path else name,
        content=tree.get(path) or subtree(tree, path),
        beside=tokenizer_files_among(tree) | tokenizer_files_among(parent_folder),
        from_run=newest_save is not None,
    )


def location_without_download(location: str) -> str | None:
    """Where a model that is to be served can be read now, or None if it has yet to come from the Hub."""
    hub_path = hub.parse_hub_path(location)
    if hub_path is None:
        return location
    cached = hub.cached_copy(hub_path, lambda names: files_to_fetch(names, accept_hugging_face=True))
    return None if cached is None else str(cached)


def _newest_save(name: str, tree: Tree, paths: list[str]) -> str | None:
    """If `paths` are the saves of one training run, the newest that is finished."""
    parents = {posixpath.dirname(path) for path in paths}
    if len(parents) > 1 or paths == [""]:
        return None
    (run_folder,) = parents
    files = {path: file for path, file in subtree(tree, run_folder).items() if "/" not in path}
    folders = [posixpath.basename(path) for path in paths if path not in tree]
    saves = finished_saves(Listing(files, folders), lambda _: Listing())
    if saves == []:
        raise _no_finished_save_error(posixpath.join(name, run_folder).rstrip("/"))
    return posixpath.join(run_folder, saves[0].name) if saves else None
