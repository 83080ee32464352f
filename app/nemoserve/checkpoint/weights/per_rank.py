"""NeMo 1's `model_weights.ckpt` files: each holds one rank's shards, with its layers numbered from 0."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from nemoserve.checkpoint.weights.inventory import Inventory, canonical_name
from nemoserve.checkpoint.weights.pickles import Record
from nemoserve.checkpoint.weights.tensors import LazyTensor, concatenate
from nemoserve.checkpoint.weights.torch_save import TorchFile
from nemoserve.errors import CheckpointError, ConfigError
from nemoserve.storage.blobs import Blob, Tree
from nemoserve.storage.damage import reporting_damage

_RANK_FILE = re.compile(r"(?:mp_rank_(\d+)/|tp_rank_(\d+)_pp_rank_(\d+)/)?[^/]+\.ckpt", re.IGNORECASE)
# What tensor parallelism splits, and along which axis. All else is the same on every rank.
_GATED = re.compile(r"(linear_fc1|lora_hto4h_adapter\.linear_out)\.(weight|bias)$")
_BY_COLUMNS = re.compile(r"(linear_proj|linear_fc2|lora_(dense_attention|4htoh)_adapter\.linear_in)\.weight$")
# For the other adapters' `linear_in`, the rows are the LoRA rank.
_BY_ROWS = re.compile(r"(word_embeddings|output_layer|linear_(qkv|fc1|in|out))\.(weight|bias)$")


@dataclass(frozen=True)
class RankLayout:
    """What the files do not say about themselves."""

    layers: int
    gated: bool
    recorded: tuple[int, int] = (1, 1)  # The fewest ranks and stages that there must be files for.


def rank_files(folder: Tree) -> dict[tuple[int, int], Blob]:
    """The files by tensor-parallel rank and pipeline stage."""
    files: dict[tuple[int, int], Blob] = {}
    for path, blob in folder.items():
        if match := _RANK_FILE.fullmatch(path):
            place = int(match[1] or match[2] or 0), int(match[3] or 0)
            if place in files:
                raise ConfigError(
                    f"{files[place].name} and {blob.name} are two saves of one rank. Keep one save in the folder."
                )
            files[place] = blob
    return files


def read_per_rank(files: dict[tuple[int, int], Blob], layout: RankLayout) -> Inventory:
    inventory = Inventory("per-rank files")
    ranks, stages = (max(layout.recorded[axis], *(1 + place[axis] for place in files)) for axis in (0, 1))
    for stage in range(stages):
        shards: dict[str, list[LazyTensor]] = defaultdict(list)
        for rank in range(ranks):
            if (rank, stage) not in files:
                raise CheckpointError(
                    f"The shard of tensor-parallel rank {rank}, pipeline stage {stage} is missing. "
                    "Copy the whole checkpoint again."
                )
            for name, tensor in _shards(files[rank, stage], inventory, layout.layers, stage, stages):
                shards[name].append(tensor)
        for name, parts in shards.items():
            if len(parts) != ranks:
                raise CheckpointError(f"{parts[0].key} is missing from some ranks. Check that all come from one save.")
            if stage and name == "embedding.word_embeddings.weight":  # The last stage's copy of tied weights.
                name = "output_layer.weight"
            inventory.add(name, _joined(name, parts, layout.gated))
    return inventory


def _shards(blob: Blob, inventory: Inventory, layers: int, stage: int, stages: int) -> Iterator[tuple[str, LazyTensor]]:
    file = TorchFile(blob)
    with reporting_damage(blob.name):
        content = file.content
        virtual = {int(match[1]): content[key] for key in content if (match := re.fullmatch(r"model_?(\d+)", key))}
        # A training run's file keeps the weights under `state_dict`, beside the trainer's own state.
        parts = virtual or {0: content.get("state_dict", content)}
        for index, state in parts.items():
            first_layer = (index * stages + stage) * layers // (stages * len(parts))
            for key, value in state.items():
                if not inventory.wants(key):
                    continue
                if not (isinstance(value, Record) and "._rebuild_" in value.name):
                    inventory.dropped[key] = "not a tensor"
                    continue
                if match := re.search(r"\.layers\.(\d+)\.", f".{key}"):
                    key = key.replace(f"layers.{match[1]}.", f"layers.{int(match[1]) + first_layer}.", 1)
                yield canonical_name(key), file.tensor(key, value)


def _joined(name: str, parts: list[LazyTensor], gated: bool) -> LazyTensor:
    if gated and _GATED.search(name):  # Each rank holds its gate rows, then its up rows.
        gates = [part.rows(0, part.shape[0] // 2) for part in parts]
        ups = [part.rows(part.shape[0] // 2, part.shape[0]) for part in parts]
        return concatenate(gates + ups)
    if _BY_COLUMNS.search(name):
        return concatenate(parts, axis=1)
    return concatenate(parts) if _BY_ROWS.search(name) else parts[0]
