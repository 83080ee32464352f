"""Write torch_dist weights as Megatron does with expert parallelism, with all the bookkeeping of a real save.

With many experts, the cost of `.metadata` matters. So besides the chunks it lists each module's `_extra_state`, and
it may hold each rank's save plan.
"""

import io
import itertools
import pickle
from collections.abc import Iterable, Iterator
from copy import copy
from pathlib import Path
from typing import NamedTuple

import torch
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from benchmarks.checkpoints.contents import Shape


class Weight(NamedTuple):
    key: str
    tensor: torch.Tensor
    stacked_axes: int = 0  # How many leading axes count layers or experts. The experts' axis is the last of them.
    has_extra_state: bool = False  # Whether its module saves an `_extra_state`, as Transformer Engine's do.

    @property
    def stack_shape(self) -> Shape:
        return tuple(self.tensor.shape[: self.stacked_axes])


class _Rank:
    """What one rank saves: the content of its `.distcp` file, and the plan that lists it."""

    def __init__(self, number: int) -> None:
        self.file_name = f"__{number}_0.distcp"
        self.parts: list[bytes] = []
        self.plan = SavePlan([])
        self._file_size = 0

    def add(self, item: WriteItem, content: bytes) -> _StorageInfo:
        place = _StorageInfo(self.file_name, self._file_size, len(content))
        self.plan.items.append(item)
        self.parts.append(content)
        self._file_size += len(content)
        return place


class _Save:
    """One save in progress. The ranks share the content of equal chunks, so little of it is in memory."""

    def __init__(self, ranks: int) -> None:
        self._ranks = [_Rank(number) for number in range(ranks)]
        self._metadata = Metadata({}, storage_data={})
        self._empty_state = _serialized([None])

    def add_tensor(self, weight: Weight) -> None:
        key, tensor = weight.key, weight.tensor
        entry = TensorStorageMetadata(TensorProperties(tensor.dtype), tensor.shape, chunks=[])
        self._metadata.state_dict_metadata[key] = entry
        # Every layer and expert gets the values of the first.
        first = tensor[(slice(0, 1),) * weight.stacked_axes]
        pieces = first.chunk(2, dim=-2) if key.endswith("linear_fc1.weight") else [first]  # Gate and up are apart.
        for piece_index, piece in enumerate(pieces):
            content = _serialized(piece.clone(memory_format=torch.contiguous_format))
            for position in _positions(weight.stack_shape):
                offsets = [*position] + [0] * (tensor.dim() - len(position))
                if piece_index:
                    offsets[-2] = piece.shape[-2]
                # Nothing is shared between these records, because a pickle would then hold it only once.
                chunk = ChunkStorageMetadata(torch.Size(offsets), piece.shape)
                entry.chunks.append(chunk)
                write_data = TensorWriteData(chunk, copy(entry.properties), tensor.shape)
                item = WriteItem(MetadataIndex(key, offsets), WriteItemType.SHARD, tensor_data=write_data)
                place = self._owner(weight, position).add(item, content)
                self._metadata.storage_data[MetadataIndex(key, offsets)] = place

    def add_extra_states(self, weight: Weight) -> None:
        """Each layer and expert has an entry, whose key ends in its position and the stack's shape."""
        module = weight.key.removesuffix(".weight")
        stack_shape = weight.stack_shape or (1,)
        for position in _positions(stack_shape):
            key = f"{module}._extra_state/shard_{_dotted(position)}_{_dotted(stack_shape)}"
            self._metadata.state_dict_metadata[key] = BytesStorageMetadata()
            item = WriteItem(MetadataIndex(key), WriteItemType.BYTE_IO)
            self._metadata.storage_data[MetadataIndex(key)] = self._owner(weight, position).add(item, self._empty_state)

    def write(self, folder: Path, save_plans: bool) -> None:
        folder.mkdir(parents=True)
        for rank in self._ranks:
            with open(folder / rank.file_name, "wb") as file:
                file.writelines(rank.parts)
        if save_plans:
            entries = self._metadata.state_dict_metadata.items()
            self._metadata.mcore_data = {key: {} for key, entry in entries if isinstance(entry, TensorStorageMetadata)}
            self._metadata.all_local_plans = [rank.plan for rank in self._ranks]
        (folder / ".metadata").write_bytes(pickle.dumps(self._metadata))
        (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist", "sharded_backend_version": 1}')

    def _owner(self, weight: Weight, position: Shape) -> _Rank:
        """Each rank has a run of the experts. The first rank saves all else."""
        if ".experts.experts." not in weight.key:
            return self._ranks[0]
        expert, experts = position[-1], weight.stack_shape[-1]
        return self._ranks[expert * len(self._ranks) // experts]


def write_expert_parallel(folder: Path, weights: Iterable[Weight], ranks: int, save_plans: bool) -> None:
    """NeMo 2 leaves the save plans in `.metadata`. Megatron-Bridge 0.8 does not."""
    save = _Save(ranks)
    for weight in weights:
        save.add_tensor(weight)
        if weight.has_extra_state:
            save.add_extra_states(weight)
    save.write(folder, save_plans)


def _positions(shape: Shape) -> Iterator[Shape]:
    return itertools.product(*map(range, shape))


def _dotted(numbers: Shape) -> str:
    return ".".join(map(str, numbers))


def _serialized(value: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()
