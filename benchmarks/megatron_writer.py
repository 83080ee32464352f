"""Write checkpoints as Megatron does, at any size and parallel layout, for benchmarks and tests.

It uses torch and nothing of nemoserve, so that what it writes is an independent check on the readers. `tp` and `pp`
are the tensor- and pipeline-parallel sizes, and `gated` says whether `linear_fc1` holds both gate and up.
"""

import itertools
import json
import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

NamedTensors = Iterable[tuple[str, torch.Tensor]]
"""Whole tensors by their keys, with layers and experts stacked on the leading axes."""

StateDict = dict[str, torch.Tensor]
ZARR_DTYPES = {torch.bfloat16: "bfloat16", torch.float16: "<f2", torch.float32: "<f4"}


class Writer(Protocol):
    """Any of the `write_` functions here."""

    def __call__(self, folder: Path, tensors: NamedTensors, tp: int = 1, gated: bool = True) -> None: ...


class Cut(NamedTuple):
    axis: int  # Counted from the end.
    pieces: int


def tensor_parallel_cut(key: str, tp: int, gated: bool = True) -> Cut:
    """How tensor parallelism cuts this tensor. A replicated one is a single piece."""
    rows = -1 if key.endswith(("bias", "magnitude")) else -2
    if "layer_norm" in key:
        return Cut(-1, pieces=1)
    if "linear_fc1" in key:
        return Cut(rows, pieces=2 * tp if gated else tp)
    if any(name in key for name in ("linear_qkv", "word_embeddings", "output_layer")):
        return Cut(rows, pieces=tp)
    if key.endswith(("linear_proj.weight", "linear_fc2.weight")):
        return Cut(-1, pieces=tp)
    return Cut(-1, pieces=1)


def chunks(
    key: str, tensor: torch.Tensor, tp: int, gated: bool = True
) -> Iterator[tuple[tuple[int, ...], torch.Tensor]]:
    """Each chunk's grid position and content. Stacked layers and experts are one to a chunk."""
    cut = tensor_parallel_cut(key, tp, gated)
    stacked_axes = sum(part in key for part in ("decoder.layers.", "experts.experts."))
    chunk_shape = [1] * stacked_axes + list(tensor.shape[stacked_axes:])
    chunk_shape[cut.axis] //= cut.pieces
    grid = [range(whole // size) for whole, size in zip(tensor.shape, chunk_shape, strict=True)]
    for position in itertools.product(*grid):
        box = tuple(slice(index * size, (index + 1) * size) for index, size in zip(position, chunk_shape, strict=True))
        yield position, tensor[box].clone(memory_format=torch.contiguous_format)


def write_zarr(folder: Path, tensors: NamedTensors, tp: int = 1, gated: bool = True) -> None:
    """A folder for each tensor, with a file for each chunk."""
    for key, tensor in tensors:
        (folder / key).mkdir(parents=True)
        for position, chunk in chunks(key, tensor, tp, gated):
            file_name = ".".join(map(str, position))
            chunk.view(torch.uint8).numpy().tofile(folder / key / file_name)
        header = {"shape": tensor.shape, "chunks": chunk.shape, "dtype": ZARR_DTYPES[tensor.dtype], "order": "C"}
        (folder / key / ".zarray").write_text(json.dumps(header | {"compressor": None, "zarr_format": 2}))
    (folder / "metadata.json").write_text('{"sharded_backend": "zarr"}')


def write_torch_dist(folder: Path, tensors: NamedTensors, tp: int = 1, gated: bool = True) -> None:
    """The chunks are dealt out to two files for each rank, and `.metadata` says where each one went."""
    folder.mkdir(parents=True)
    entries, storage_data = {}, {}
    with ExitStack() as stack:
        file_names = [f"__{rank}_{thread}.distcp" for rank in range(tp) for thread in range(2)]
        files = {name: stack.enter_context(open(folder / name, "wb")) for name in file_names}
        files_in_turn = itertools.cycle(files.items())
        for key, tensor in tensors:
            saved_chunks = []
            for position, chunk in chunks(key, tensor, tp, gated):
                file_name, file = next(files_in_turn)
                start = file.tell()
                torch.save(chunk, file)
                offsets = torch.Size(index * size for index, size in zip(position, chunk.shape, strict=True))
                saved_chunks.append(ChunkStorageMetadata(offsets, chunk.shape))
                storage_data[MetadataIndex(key, offsets)] = _StorageInfo(file_name, start, file.tell() - start)
            saved_chunks.reverse()  # A reader must not rely on their order.
            entries[key] = TensorStorageMetadata(TensorProperties(tensor.dtype), tensor.shape, saved_chunks)
    (folder / ".metadata").write_bytes(pickle.dumps(Metadata(entries, storage_data=storage_data)))
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')


def write_per_rank(
    folder: Path, tensors: NamedTensors, tp: int = 1, gated: bool = True, pp: int = 1, virtual: int = 1
) -> None:
    """A `torch.save` file for each rank. `virtual` is the number of virtual pipeline stages on each."""
    whole_model = dict(tensors)
    if pp > 1:  # The last stage has its own copy of a tied embedding.
        whole_model.setdefault("model.output_layer.weight", whole_model["model.embedding.word_embeddings.weight"])

    # By tensor- and pipeline-parallel rank, and then by virtual stage.
    states: dict[tuple[int, int], dict[str, StateDict]] = defaultdict(lambda: defaultdict(dict))
    for key, tensor in whole_model.items():
        cut = tensor_parallel_cut(key, tp, gated)
        for stage, layer_key, layer_tensor in _by_stage(key, tensor, stages=pp * virtual):
            virtual_stage, pp_rank = divmod(stage, pp)
            for tp_rank in range(tp):
                state = states[tp_rank, pp_rank][f"model{virtual_stage}"]
                for local_key, weight in _by_expert(layer_key, layer_tensor):
                    state[local_key] = _shard(weight, cut, tp_rank, tp)

    for (tp_rank, pp_rank), virtual_stages in states.items():
        rank_folder = folder / _rank_folder_name(tp_rank, pp_rank, tp, pp)
        rank_folder.mkdir(parents=True, exist_ok=True)
        content = dict(virtual_stages) if virtual > 1 else virtual_stages["model0"]
        torch.save(content, rank_folder / "model_weights.ckpt")


def _by_stage(key: str, tensor: torch.Tensor, stages: int) -> Iterator[tuple[int, str, torch.Tensor]]:
    """Unstack the layers, and give each its pipeline stage. Every stage numbers its own layers from zero."""
    if "decoder.layers." not in key:
        yield (0 if "embedding" in key else stages - 1), key, tensor
        return
    layers_per_stage = len(tensor) // stages
    for layer, weight in enumerate(tensor):
        stage, local_layer = divmod(layer, layers_per_stage)
        yield stage, key.replace("layers.", f"layers.{local_layer}."), weight


def _by_expert(key: str, tensor: torch.Tensor) -> NamedTensors:
    """Unstack the experts, if the tensor has any."""
    if "experts.experts." not in key:
        yield key, tensor
        return
    for expert, weight in enumerate(tensor):
        yield key.replace("experts.experts.", f"experts.local_experts.{expert}."), weight


def _shard(weight: torch.Tensor, cut: Cut, tp_rank: int, tp: int) -> torch.Tensor:
    """A rank has every `tp`-th piece: one of most weights, and of a gated one a piece of gate and a piece of up."""
    pieces = weight.chunk(cut.pieces, cut.axis)
    first = tp_rank % cut.pieces
    return torch.cat(pieces[first::tp], cut.axis)


def _rank_folder_name(tp_rank: int, pp_rank: int, tp: int, pp: int) -> str:
    if pp > 1:
        return f"tp_rank_{tp_rank:02}_pp_rank_{pp_rank:03}"
    return f"mp_rank_{tp_rank:02}" if tp > 1 else ""
