"""Read NeMo 1's `model_weights.ckpt` files, of which there is one for each tensor-parallel rank and pipeline stage.

Each file holds that rank's shards of its stage's layers, and numbers those layers from 0. The files do not say how the
shards fit together, so this module knows how Megatron splits each kind of tensor.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from nemoserve.checkpoint.weights.inventory import Inventory, canonical_name
from nemoserve.checkpoint.weights.pickles import Record, Unpickled
from nemoserve.checkpoint.weights.tensors import LazyTensor, concatenate
from nemoserve.checkpoint.weights.torch_save import TorchFile
from nemoserve.errors import CheckpointError, ConfigError
from nemoserve.storage.blobs import Blob, Tree
from nemoserve.storage.damage import reporting_damage

_RANK_FILE = re.compile(
    r"(?:mp_rank_(?P<mp_rank>\d+)/|tp_rank_(?P<tp_rank>\d+)_pp_rank_(?P<pp_rank>\d+)/)?[^/]+\.ckpt", re.IGNORECASE
)
# What tensor parallelism splits, and along which axis. All else is the same on every rank.
_GATED = re.compile(r"(linear_fc1|lora_hto4h_adapter\.linear_out)\.(weight|bias)$")
_SPLIT_BY_COLUMNS = re.compile(r"(linear_proj|linear_fc2|lora_(dense_attention|4htoh)_adapter\.linear_in)\.weight$")
# For the other adapters' `linear_in`, the rows are the LoRA rank.
_SPLIT_BY_ROWS = re.compile(r"(word_embeddings|output_layer|linear_(qkv|fc1|in|out))\.(weight|bias)$")


@dataclass(frozen=True)
class RankLayout:
    """What must be known from the training config to put the ranks' files together."""

    layers: int  # In the whole model.
    gated: bool  # Whether the MLP's first linear layer is a gate and an up projection in one.
    min_ranks_and_stages: tuple[int, int] = (1, 1)  # There must be files for at least this many.


class RankPosition(NamedTuple):
    """Which part of the model a file holds."""

    rank: int  # The tensor-parallel rank.
    stage: int  # The pipeline stage.


def rank_files(folder: Tree) -> dict[RankPosition, Blob]:
    """Find the file of each rank and stage. The result is empty if the checkpoint has another format."""
    files: dict[RankPosition, Blob] = {}
    for path, blob in folder.items():
        match = _RANK_FILE.fullmatch(path)
        if match is None:
            continue
        position = RankPosition(rank=int(match["mp_rank"] or match["tp_rank"] or 0), stage=int(match["pp_rank"] or 0))
        if position in files:
            raise ConfigError(
                f"{files[position].name} and {blob.name} are two saves of one rank. Keep one save in the folder."
            )
        files[position] = blob
    return files


def read_per_rank(files: dict[RankPosition, Blob], layout: RankLayout) -> Inventory:
    """List the model's tensors, each joined from the shards of all ranks."""
    inventory = Inventory("per-rank files")
    recorded_ranks, recorded_stages = layout.min_ranks_and_stages
    ranks = max(recorded_ranks, 1 + max(position.rank for position in files))
    stages = max(recorded_stages, 1 + max(position.stage for position in files))
    for stage in range(stages):
        shards_by_name: dict[str, list[LazyTensor]] = defaultdict(list)
        for rank in range(ranks):
            file = files.get(RankPosition(rank, stage))
            if file is None:
                raise CheckpointError(
                    f"The shard of tensor-parallel rank {rank}, pipeline stage {stage} is missing. "
                    "Copy the whole checkpoint again."
                )
            for name, shard in _shards_in(file, inventory, layers=layout.layers, stage=stage, stages=stages):
                shards_by_name[name].append(shard)
        for name, shards in shards_by_name.items():
            if len(shards) != ranks:
                raise CheckpointError(f"{shards[0].key} is missing from some ranks. Check that all come from one save.")
            if stage > 0 and name == "embedding.word_embeddings.weight":  # The last stage's copy of tied weights.
                name = "output_layer.weight"
            inventory.add(name, _join_shards(name, shards, layout.gated))
    return inventory


def _shards_in(
    blob: Blob, inventory: Inventory, *, layers: int, stage: int, stages: int
) -> Iterator[tuple[str, LazyTensor]]:
    """Yield each shard in one file, with its name in the whole model. All else is noted in `inventory` as dropped."""
    file = TorchFile(blob)
    with reporting_damage(blob.name):
        state_dicts = _state_dicts_by_virtual_stage(file.content)
        for virtual_stage, state_dict in state_dicts.items():
            # The layers are cut into equal runs, which are dealt out to the stages in turn.
            run_index = virtual_stage * stages + stage
            run_count = stages * len(state_dicts)
            first_layer = run_index * layers // run_count
            for key, value in state_dict.items():
                if inventory.drop_if_training_state(key):
                    continue
                if not _is_tensor(value):
                    inventory.dropped[key] = "not a tensor"
                    continue
                key_in_model = _shift_layer_number(key, first_layer)
                yield canonical_name(key_in_model), file.tensor(key_in_model, value)


def _state_dicts_by_virtual_stage(content: Unpickled) -> dict[int, Unpickled]:
    """With an interleaved pipeline, a file has a state dict for each virtual stage: `model0`, `model1` and so on."""
    state_dicts = {}
    for key in content:
        if match := re.fullmatch(r"model_?(\d+)", key):
            state_dicts[int(match[1])] = content[key]
    if state_dicts:
        return state_dicts
    # A training run's file keeps the weights under `state_dict`, beside the trainer's own state.
    return {0: content.get("state_dict", content)}


def _is_tensor(value: object) -> bool:
    """torch pickles a tensor as a call to one of its `_rebuild_*` functions."""
    return isinstance(value, Record) and "._rebuild_" in value.name


def _shift_layer_number(key: str, first_layer: int) -> str:
    match = re.search(r"\.layers\.(\d+)\.", f".{key}")
    if match is None:
        return key
    return key.replace(f"layers.{match[1]}.", f"layers.{int(match[1]) + first_layer}.", 1)


def _join_shards(name: str, shards: list[LazyTensor], gated: bool) -> LazyTensor:
    if gated and _GATED.search(name):  # Each rank holds its gate rows, then its up rows.
        gates = [shard.rows(0, shard.shape[0] // 2) for shard in shards]
        ups = [shard.rows(shard.shape[0] // 2, shard.shape[0]) for shard in shards]
        return concatenate(gates + ups)
    if _SPLIT_BY_COLUMNS.search(name):
        return concatenate(shards, axis=1)
    if _SPLIT_BY_ROWS.search(name):
        return concatenate(shards, axis=0)
    return shards[0]
