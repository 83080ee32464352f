"""A located checkpoint, opened: its files, its training config and its weights."""

import re
from dataclasses import dataclass
from pathlib import Path

from nemoserve.checkpoint.source import CONFIG_FILES, CheckpointSource, choose
from nemoserve.checkpoint.training_config import MAX_CONFIG_BYTES
from nemoserve.checkpoint.weights.inventory import Inventory, reason_to_drop
from nemoserve.checkpoint.weights.per_rank import RankLayout, rank_files, read_per_rank
from nemoserve.checkpoint.weights.torch_dist import read_torch_dist
from nemoserve.checkpoint.weights.zarr import read_zarr
from nemoserve.errors import CheckpointError, ConfigError, UnsupportedError
from nemoserve.storage.archives import is_archive, open_archive
from nemoserve.storage.blobs import Blob, Tree, subtree

_MAX_NESTED_ARCHIVES = 3
_WEIGHT_BYTES = re.compile(r"\.distcp$|/\d+(\.\d+)*$")


@dataclass(frozen=True)
class OpenCheckpoint:
    name: str
    files: Tree
    beside: Tree

    def training_config(self) -> tuple[str, str]:
        """Its text, and the name of its file."""
        for path in CONFIG_FILES:
            if path in self.files:
                return config_text(self.files[path]), self.files[path].name
        if "adapter_config.json" in self.files:
            raise adapter_error(self.name)
        if re.search(r"(^|/)(iter_\d+|release)$", self.name) or any("model_optim_rng" in path for path in self.files):
            raise UnsupportedError(
                f"{self.name} has no run_config.yaml, so it is a plain Megatron-LM checkpoint, which is not "
                "supported. Import it with Megatron-Bridge first."
            )
        raise ConfigError(
            f"{self.name} holds weights but no training config. Give the run's model_config.yaml, hparams.yaml or "
            "model.yaml by `--training-config` (in the serve config, `training_config`)."
        )

    def weights(self, layout: RankLayout) -> Inventory:
        for path in ("model_weights", "weights", ""):
            folder = subtree(self.files, path)
            if ".metadata" in folder:
                return read_torch_dist(folder)
            if any(name.count("/") == 1 and name.endswith("/.zarray") for name in folder):
                return read_zarr(folder)
        if files := rank_files(self.files):
            return read_per_rank(files, layout)
        raise CheckpointError(
            f"The weights of {self.name} are missing: it has no .metadata, .zarray or .ckpt file. Copy the whole "
            "checkpoint again, hidden files included."
        )


def adapter_error(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} is an adapter, not a whole model. Name its base by `--base`, or list it under the base's `adapters`."
    )


def config_text(blob: Blob) -> str:
    return blob.text(MAX_CONFIG_BYTES)


def open_checkpoint(
    located: CheckpointSource, scratch: Path | None = None, *, for_listing: bool = False
) -> OpenCheckpoint:
    """`for_listing` promises that no weight will be read, so that those in a gzipped archive need not be kept."""

    def needed(path: str) -> bool:
        return not (_WEIGHT_BYTES.search(path) and (for_listing or any(map(reason_to_drop, path.split("/")))))

    beside = located.beside
    for _ in range(_MAX_NESTED_ARCHIVES):
        if not isinstance(located.content, Blob):
            return OpenCheckpoint(located.name, located.content, beside)
        if located.name.lower().endswith(".ckpt") and not is_archive(located.content):
            return OpenCheckpoint(located.name, {"model_weights.ckpt": located.content}, beside)
        located = choose(located.name, open_archive(located.content, scratch, needed))
        beside = beside | located.beside
    raise CheckpointError(f"{located.name} is an archive within archives. Unpack it first.")
