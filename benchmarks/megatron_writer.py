"""Write checkpoints as Megatron does, at any size and parallel layout, for benchmarks and tests.

It uses torch and nothing of nemoserve, so that what it writes is an independent check on the readers.
"""

import itertools
import json
import pickle
from collections import defaultdict
from contextlib import ExitStack

import torch
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

ZARR_DTYPES = {torch.bfloat16: "bfloat16", torch.float16: "<f2", torch.float32: "<f4"}


def tensor_parallel_cut(key, tp, gated=True):
    """The axis that tensor parallelism cuts, counted from the end, and into how many pieces."""
    rows = -1 if key.endswith("bias") else -2
    if "layer_norm" in key:
        return -1, 1
    if "linear_fc1" in key:
        return rows, 2 * tp if gated else tp
    if any(name in key for name in ("linear_qkv", "word_embeddings", "output_layer")):
        return rows, tp
    return -1, tp if key.endswith(("linear_proj.weight", "linear_fc2.weight")) else 1


def chunks(key, tensor, tp, gated=True):
    """Each chunk's grid position and content. Stacked layers and experts are one to a chunk."""
    axis, pieces = tensor_parallel_cut(key, tp, gated)
    sizes = list(tensor.shape)
    for stacked in range(("decoder.layers." in key) + ("experts.experts." in key)):
        sizes[stacked] = 1
    sizes[axis] //= pieces
    for position in itertools.product(*(range(whole // size) for whole, size in zip(tensor.shape, sizes, strict=True))):
        box = tuple(slice(index * size, (index + 1) * size) for index, size in zip(position, sizes, strict=True))
        yield position, tensor[box].clone(memory_format=torch.contiguous_format)


def write_zarr(folder, tensors, tp=1, gated=True):
    for key, tensor in tensors:
        (folder / key).mkdir(parents=True)
        for position, chunk in chunks(key, tensor, tp, gated):
            chunk.view(torch.uint8).numpy().tofile(folder / key / ".".join(map(str, position)))
        header = {"shape": tensor.shape, "chunks": chunk.shape, "dtype": ZARR_DTYPES[tensor.dtype], "order": "C"}
        (folder / key / ".zarray").write_text(json.dumps(header | {"compressor": None, "zarr_format": 2}))
    (folder / "metadata.json").write_text('{"sharded_backend": "zarr"}')


def write_torch_dist(folder, tensors, tp=1, gated=True):
    folder.mkdir(parents=True)
    described, places = {}, {}
    with ExitStack() as stack:
        names = [f"__{rank}_{thread}.distcp" for rank in range(tp) for thread in range(2)]
        files = itertools.cycle([(name, stack.enter_context(open(folder / name, "wb"))) for name in names])
        for key, tensor in tensors:
            boxes = []
            for position, chunk in chunks(key, tensor, tp, gated):
                name, file = next(files)
                start = file.tell()
                torch.save(chunk, file)
                offsets = torch.Size(index * size for index, size in zip(position, chunk.shape, strict=True))
                boxes.insert(0, ChunkStorageMetadata(offsets, chunk.shape))
                places[MetadataIndex(key, offsets)] = _StorageInfo(name, start, file.tell() - start)
            described[key] = TensorStorageMetadata(TensorProperties(tensor.dtype), tensor.shape, boxes)
    (folder / ".metadata").write_bytes(pickle.dumps(Metadata(described, storage_data=places)))
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')


def write_per_rank(folder, tensors, tp=1, gated=True, pp=1, virtual=1):
    states = defaultdict(lambda: defaultdict(dict))  # (rank, stage) -> virtual stage -> key -> shard
    tensors = dict(tensors)
    if pp > 1:  # The last stage has its own copy of a tied embedding.
        tensors.setdefault("model.output_layer.weight", tensors["model.embedding.word_embeddings.weight"])
    for key, tensor in tensors.items():
        if "decoder.layers." in key:
            each = len(tensor) // (pp * virtual)
            placed = [(n // each, key.replace("layers.", f"layers.{n % each}."), t) for n, t in enumerate(tensor)]
        else:
            placed = [(0 if "embedding" in key else pp * virtual - 1, key, tensor)]
        axis, pieces = tensor_parallel_cut(key, tp, gated)
        for (block, name, whole), rank in itertools.product(placed, range(tp)):
            parts = [(name, whole)]
            if "experts.experts." in name:
                parts = [
                    (name.replace("experts.experts.", f"experts.local_experts.{e}."), t) for e, t in enumerate(whole)
                ]
            for part_name, part in parts:
                shard = torch.cat(part.chunk(pieces, axis)[rank % pieces :: tp], axis)
                states[rank, block % pp][f"model{block // pp}"][part_name] = shard
    for (rank, stage), state in states.items():
        place = f"tp_rank_{rank:02}_pp_rank_{stage:03}" if pp > 1 else f"mp_rank_{rank:02}" if tp > 1 else ""
        (folder / place).mkdir(parents=True, exist_ok=True)
        torch.save(dict(state) if virtual > 1 else state["model0"], folder / place / "model_weights.ckpt")
