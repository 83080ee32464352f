"""Read checkpoints that have a file for each rank: NeMo 1's `model_weights.ckpt`, Megatron-LM's `model_optim_rng.pt`.

Each file holds that rank's shards of its stage's layers, and numbers its layers and its experts from 0. The files do
not say how the shards fit together, so this module knows how Megatron splits each kind of tensor.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from nemoserve.checkpoint.weights.inventory import Inventory, canonical_name
from nemoserve.checkpoint.weights.pickles import Record, Unpickled
from nemoserve.checkpoint.weights.tensors import LazyTensor, concatenate
from nemoserve.checkpoint.weights.torch_save import TorchFile
from nemoserve.errors import CheckpointError, ConfigError, UnsupportedError
from nemoserve.storage.blobs import Blob, Tree
from nemoserve.storage.damage import reporting_damage

_NEMO_RANK_FILE = re.compile(
    r"(?:mp_rank_(?P<mp_rank>\d+)/|tp_rank_(?P<tp_rank>\d+)_pp_rank_(?P<pp_rank>\d+)/)?[^/]+\.ckpt", re.IGNORECASE
)
# The rank, then the stage if there are several, then the expert-parallel rank if there are several.
MEGATRON_RANK_FILE = re.compile(r"mp_rank_(?P<numbers>\d{2,9}(?:_\d{3,9}){0,2})/model_optim_rng\.pt")
_EMBEDDING = "embedding.word_embeddings.weight"
_OUTPUT_LAYER = "output_layer.weight"
_LAYER_NUMBER = re.compile(r"(?<=coder\.layers\.)\d+(?=\.)")
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+(?=\.)")
# What tensor parallelism splits, and along which axis. All else is the same on every rank.
_GATED = re.compile(r"(linear_fc1|lora_hto4h_adapter\.linear_out)\.(weight|bias)$")
_SPLIT_BY_COLUMNS = re.compile(
    r"(linear_proj|linear_fc2|lora_(dense_attention|4htoh)_adapter\.linear_in|ptuning_adapter\.second)\.weight$"
)
# For the other adapters' `linear_in`, the rows are the LoRA rank.
_SPLIT_BY_ROWS = re.compile(
    r"(word_embeddings|output_layer|linear_(qkv|fc1|up|in|out|q_proj|q_up_proj|kv_up_proj))\.(weight|bias)$"
    r"|ptuning_adapter\.first\.(weight|bias)$|softmax_offset$"
)
_STATE_SPACE_TENSOR = re.compile(r"\.in_proj\.weight$")


@dataclass(frozen=True)
class RankLayout:
    """What must be known from the training config to put the ranks' files together."""

    layers: int  # In the whole model.
    gated: bool  # Whether the MLP's first linear layer is a gate and an up projection in one.
    min_ranks_and_stages: tuple[int, int] = (1, 1)  # There must be files for at least this many.
    has_expert_ranks: bool = False  # Whether the experts are dealt out over several ranks.
    splits_experts_as_the_rest: bool = True  # Whether an expert has a shard on each tensor-parallel rank.


class RankPosition(NamedTuple):
    """Which part of the model a file holds."""

    rank: int  # The tensor-parallel rank.
    stage: int  # The pipeline stage.
    expert_rank: int = 0


class _Run(NamedTuple):
    """A run of consecutive layers. With an interleaved pipeline, the runs are dealt out to the stages in turn."""

    virtual_stage: int
    stage: int


# The shards of each tensor, in the order of the ranks.
_Shards = dict[str, list[LazyTensor]]


def rank_files(folder: Tree, layout: RankLayout) -> dict[RankPosition, Blob]:
    """Find the file of each rank and stage. The result is empty if the checkpoint has another format."""
    files: dict[RankPosition, Blob] = {}
    for path, blob in folder.items():
        position = _position_of(path, layout)
        if position is None:
            continue
        if position in files:
            raise ConfigError(
                f"{files[position].name} and {blob.name} are two saves of one rank. Keep one save in the folder."
            )
        files[position] = blob
    return files


def _position_of(path: str, layout: RankLayout) -> RankPosition | None:
    if match := _NEMO_RANK_FILE.fullmatch(path):
        return RankPosition(rank=int(match["mp_rank"] or match["tp_rank"] or 0), stage=int(match["pp_rank"] or 0))
    if match := MEGATRON_RANK_FILE.fullmatch(path):
        rank, *others = map(int, match["numbers"].split("_"))
        expert_rank = others.pop() if others and layout.has_expert_ranks else 0
        return RankPosition(rank, others[0] if others else 0, expert_rank)
    return None


def read_per_rank(files: dict[RankPosition, Blob], layout: RankLayout) -> Inventory:
    """List the model's tensors, each joined from the shards of all ranks."""
    inventory = Inventory("per-rank files")
    recorded_ranks, recorded_stages = layout.min_ranks_and_stages
    ranks = max(recorded_ranks, 1 + max(position.rank for position in files))
    stages = max(recorded_stages, 1 + max(position.stage for position in files))
    expert_ranks = 1 + max(position.expert_rank for position in files)

    shards_by_run: dict[_Run, _Shards] = defaultdict(lambda: defaultdict(list))
    for stage in range(stages):
        for expert_rank in range(expert_ranks):
            for rank in range(ranks):
                position = RankPosition(rank, stage, expert_rank)
                if position not in files:
                    raise CheckpointError(
                        f"The shard of tensor-parallel rank {rank}, pipeline stage {stage} is missing. "
                        "Copy the whole checkpoint again."
                    )
                _collect_shards(files[position], position, inventory, shards_by_run)

    for run, first_layer in _first_layers(shards_by_run, layout.layers, stages).items():
        _add_run(inventory, shards_by_run[run], first_layer, layout, ranks, is_first_run=run == _Run(0, 0))
    return inventory


def _collect_shards(blob: Blob, position: RankPosition, inventory: Inventory, into: dict[_Run, _Shards]) -> None:
    """Add the shards of one file. All else in it is noted in `inventory` as dropped."""
    file = TorchFile(blob)
    with reporting_damage(blob.name):
        for virtual_stage, state_dict in _state_dicts_by_virtual_stage(file.content).items():
            shards = into[_Run(virtual_stage, position.stage)]
            tensors = {}
            for key, value in state_dict.items():
                if inventory.drop_if_training_state(key):
                    continue
                if _is_tensor(value):
                    tensors[canonical_name(key)] = file.tensor(key, value)
                else:
                    inventory.dropped[key] = "not a tensor"
            first_expert = position.expert_rank * _count_numbers(_EXPERT_NUMBER, tensors)
            for name, tensor in tensors.items():
                # Each expert-parallel rank has its own experts, and a copy of all else.
                if position.expert_rank == 0 or _EXPERT_NUMBER.search(name):
                    shards[_shift_number(_EXPERT_NUMBER, name, first_expert)].append(tensor)


def _first_layers(shards_by_run: dict[_Run, _Shards], layers: int, stages: int) -> dict[_Run, int]:
    """Find the number that each run's first layer has in the whole model."""
    runs = sorted(shards_by_run)
    lengths = [_count_numbers(_LAYER_NUMBER, shards_by_run[run]) for run in runs]
    if sum(lengths) == layers:
        return {run: sum(lengths[:index]) for index, run in enumerate(runs)}
    # An adapter may leave layers out. Then the files do not show where the cuts were, and equal runs are the usual.
    return {run: (run.virtual_stage * stages + run.stage) * layers // len(runs) for run in runs}


def _add_run(
    inventory: Inventory, run_shards: _Shards, first_layer: int, layout: RankLayout, ranks: int, *, is_first_run: bool
) -> None:
    # Without `fast-`, NeMo's older GPT keeps the up projection of a gated MLP apart from its gate.
    has_separate_up = any(".linear_up." in name for name in run_shards)
    joined = {}
    for name, shards in run_shards.items():
        _require_joinable(name, shards, layout, ranks)
        tensor = _join_shards(name, shards, layout.gated and not has_separate_up)
        joined[name] = replace(tensor, key=_shift_number(_LAYER_NUMBER, tensor.key, first_layer))

    if not is_first_run and _EMBEDDING in joined:  # The last stage's copy, for tied weights or for predicting ahead.
        copy = joined.pop(_EMBEDDING)
        joined.setdefault(_OUTPUT_LAYER, copy)
    for up_name in [name for name in joined if ".linear_up." in name]:
        gate_name = up_name.replace(".linear_up.", ".linear_fc1.")
        if gate_name in joined:
            up = joined.pop(up_name)
            inventory.dropped[up.key] = f"joined to {joined[gate_name].key}"
            joined[gate_name] = concatenate([joined[gate_name], up])
    for name, tensor in joined.items():
        inventory.add(_shift_number(_LAYER_NUMBER, name, first_layer), tensor)


def _require_joinable(name: str, shards: list[LazyTensor], layout: RankLayout, ranks: int) -> None:
    if len(shards) != ranks:
        raise CheckpointError(f"{shards[0].key} is missing from some ranks. Check that all come from one save.")
    is_expert_split_otherwise = not layout.splits_experts_as_the_rest and _EXPERT_NUMBER.search(name)
    if is_expert_split_otherwise or (ranks > 1 and _STATE_SPACE_TENSOR.search(name)):
        raise UnsupportedError(
            f"The per-rank files do not show how the shards of {shards[0].key} fit together. Load the checkpoint in "
            "the stack that trained it, and save it as torch_dist."
        )


def _state_dicts_by_virtual_stage(content: Unpickled) -> dict[int, Unpickled]:
    """With an interleaved pipeline, a file has a state dict for each virtual stage: `model0`, `model1` and so on."""
    state_dicts = {}
    for key in content:
        if match := re.fullmatch(r"model_?(\d+)", key):
            state_dicts[int(match[1])] = content[key]
    if state_dicts:
        return state_dicts
    # A training run's file keeps the weights beside the trainer's own state.
    return {0: content.get("state_dict", content.get("model", content))}


def _is_tensor(value: object) -> bool:
    """torch pickles a tensor as a call to one of its `_rebuild_*` functions."""
    return isinstance(value, Record) and "._rebuild_" in value.name


def _count_numbers(pattern: re.Pattern[str], names: Iterable[str]) -> int:
    """Count the layers or the experts that these names go up to."""
    matches = (pattern.search(name) for name in names)
    return max((int(match[0]) + 1 for match in matches if match), default=0)


def _shift_number(pattern: re.Pattern[str], name: str, by: int) -> str:
    return pattern.sub(lambda match: str(int(match[0]) + by), name, count=1)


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
