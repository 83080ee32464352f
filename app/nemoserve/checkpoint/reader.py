"""Open a checkpoint that has been located, to get at its files, its training config and its weights."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nemoserve.checkpoint.file_layouts import CONFIG_FILES, PEFT_CONFIG_FILE, SINGLE_WEIGHTS_FILE
from nemoserve.checkpoint.megatron_args import read_args
from nemoserve.checkpoint.source import CheckpointSource, locate_in_tree
from nemoserve.checkpoint.training_config import MAX_CONFIG_BYTES
from nemoserve.checkpoint.weights.inventory import Inventory, reason_to_drop
from nemoserve.checkpoint.weights.per_rank import RankLayout, rank_files, read_per_rank
from nemoserve.checkpoint.weights.torch_dist import is_torch_dist, read_torch_dist
from nemoserve.checkpoint.weights.zarr import is_zarr, read_zarr
from nemoserve.errors import CheckpointError, ConfigError, UnsupportedError
from nemoserve.storage.archives import is_archive, open_archive
from nemoserve.storage.blobs import Blob, Tree, subtree

_MAX_NESTED_ARCHIVES = 3
_WEIGHTS_FOLDERS = ("model_weights", "weights", "")  # In NeMo 1, NeMo 2 and Megatron-Bridge.
_TENSOR_DATA_FILE = re.compile(r"\.distcp$|/\d+(\.\d+)*$")  # A shard of torch_dist, or a chunk of zarr such as `0.1`.


class ConfigFile(NamedTuple):
    """A training config that has been read, but not parsed."""

    text: str
    name: str


@dataclass(frozen=True)
class OpenCheckpoint:
    """The files of one checkpoint, with any archives around them opened."""

    name: str
    files: Tree
    beside: Tree  # Files that lie next to it, among which its tokenizer may be.

    def training_config(self) -> ConfigFile:
        """Read the training config. If there is none, the error says what the checkpoint seems to be."""
        for path in CONFIG_FILES:
            if file := self.files.get(path):
                return ConfigFile(config_text(file), file.name)
        if PEFT_CONFIG_FILE in self.files:
            raise adapter_error(self.name)
        if args := read_args(self.files):
            return ConfigFile(*args)
        raise ConfigError(
            f"{self.name} holds weights but no training config. Give the run's model_config.yaml, hparams.yaml or "
            "model.yaml by `--training-config` (in the serve config, `training_config`)."
        )

    def weights(self, layout: RankLayout) -> Inventory:
        """List the tensors, in whichever format they are stored. Only per-rank files need the `layout`."""
        for path in _WEIGHTS_FOLDERS:
            folder = subtree(self.files, path)
            if is_torch_dist(folder):
                return read_torch_dist(folder)
            if is_zarr(folder):
                return read_zarr(folder)
        if files := rank_files(self.files, layout):
            return read_per_rank(files, layout)
        raise CheckpointError(
            f"The weights of {self.name} are missing: it has no .metadata, .zarray, .ckpt or .pt file. Copy the whole "
            "checkpoint again, hidden files included."
        )


def open_checkpoint(
    source: CheckpointSource, scratch: Path | None = None, *, for_listing: bool = False
) -> OpenCheckpoint:
    """Open the archives that a checkpoint is packed in, if any. A gzipped one is inflated into the folder `scratch`.

    `for_listing` promises that no weight will be read, so that those in a gzipped archive need not be kept.
    """

    def will_be_read(path: str) -> bool:
        if not _TENSOR_DATA_FILE.search(path):
            return True
        is_training_state = any(reason_to_drop(part) for part in path.split("/"))
        return not for_listing and not is_training_state

    beside = source.beside
    for _ in range(_MAX_NESTED_ARCHIVES):
        if not isinstance(source.content, Blob):
            return OpenCheckpoint(source.name, source.content, beside)
        if source.name.lower().endswith(".ckpt") and not is_archive(source.content):
            return OpenCheckpoint(source.name, {SINGLE_WEIGHTS_FILE: source.content}, beside)
        members = open_archive(source.content, scratch, will_be_read)
        source = locate_in_tree(source.name, members)
        beside = beside | source.beside
    raise CheckpointError(f"{source.name} is an archive within archives. Unpack it first.")


def config_text(blob: Blob) -> str:
    """Read the file of a training config, which must be small and in UTF-8."""
    return blob.text(MAX_CONFIG_BYTES)


def adapter_error(name: str) -> UnsupportedError:
    """The error for an adapter that was given where a whole model is needed."""
    return UnsupportedError(
        f"{name} is an adapter, not a whole model. Name its base by `--base`, or list it under the base's `adapters`."
    )
