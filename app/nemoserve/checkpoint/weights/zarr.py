"""Zarr 2 as Megatron writes it: a folder for each tensor, with one file of raw bytes for each chunk."""

import math
from collections.abc import Iterator
from functools import partial

from nemoserve.checkpoint.weights.inventory import Inventory
from nemoserve.checkpoint.weights.tensors import (
    Block,
    Chunk,
    LazyTensor,
    Shape,
    checked_shape,
    dense_strides,
    item_size,
)
from nemoserve.errors import CheckpointError, UnsupportedError
from nemoserve.storage.blobs import Tree
from nemoserve.storage.damage import reporting_damage

_DTYPES = {"<f2": "float16", "<f4": "float32", "|u1": "uint8", "|i1": "int8", "<f8": "double", "<i8": "long"}


def read_zarr(folder: Tree) -> Inventory:
    inventory = Inventory("zarr")
    for key in sorted({path.split("/")[0] for path in folder if "/" in path}):
        if inventory.wants(key) and (header := folder.get(f"{key}/.zarray")):
            with reporting_damage(header.name):
                inventory.add(key, _tensor(folder, key))
    return inventory


def _tensor(folder: Tree, key: str) -> LazyTensor:
    header = folder[f"{key}/.zarray"].json()
    if header.get("compressor") or header.get("filters") or header.get("order", "C") != "C":
        raise UnsupportedError(f"{key} is a compressed or reordered zarr array. Use the checkpoint as NeMo saved it.")
    dtype = _DTYPES.get(header["dtype"], header["dtype"])
    shape, full = checked_shape(key, header["shape"]), checked_shape(key, header["chunks"])
    chunk_bytes = math.prod(full) * item_size(key, dtype)
    chunks = []
    for position in _grid([-(-length // step) for length, step in zip(shape, full, strict=True)]):
        path = f"{key}/{header.get('dimension_separator', '.').join(map(str, position))}"
        # Zarr itself reads a missing chunk as zeros, but Megatron writes every one.
        if path not in folder:
            raise CheckpointError(f"The chunk {path} is missing. Copy the whole checkpoint again.")
        data = folder[path].part(0, chunk_bytes)
        if folder[path].size != chunk_bytes:
            raise ValueError(f"{path} has {folder[path].size:,} bytes instead of {chunk_bytes:,}")
        offsets = tuple(index * step for index, step in zip(position, full, strict=True))
        sizes = tuple(min(step, length - at) for step, length, at in zip(full, shape, offsets, strict=True))
        chunks.append(Chunk(offsets, sizes, partial(Block, data, dense_strides(full)), (0,) * len(shape)))
    return LazyTensor(key, dtype, shape, chunks)


def _grid(counts: list[int]) -> Iterator[Shape]:
    """`itertools.product` would first list each range, however long a header claims it is."""
    if not counts:
        yield ()
        return
    for index in range(counts[0]):
        for rest in _grid(counts[1:]):
            yield (index, *rest)
