"""Read Zarr 2 as Megatron writes it.

Each tensor is a folder. It has a JSON header, `.zarray`, and a file of raw bytes for each chunk. The chunks form a
regular grid, and a chunk's file is named after its position in that grid, such as `0.1`.
"""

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
from nemoserve.json_types import JsonObject
from nemoserve.storage.blobs import Blob, Tree
from nemoserve.storage.damage import reporting_damage

_HEADER_FILE = ".zarray"
# By NumPy's codes. bfloat16 has none, and is written by its name.
_DTYPES = {"<f2": "float16", "<f4": "float32", "|u1": "uint8", "|i1": "int8", "<f8": "double", "<i8": "long"}


def is_zarr(folder: Tree) -> bool:
    return any(path.count("/") == 1 and path.endswith(f"/{_HEADER_FILE}") for path in folder)


def read_zarr(folder: Tree) -> Inventory:
    """List the tensors in a folder of weights. Only their headers are read."""
    inventory = Inventory("zarr")
    subfolders = {path.split("/")[0] for path in folder if "/" in path}
    for key in sorted(subfolders):
        if inventory.drop_if_training_state(key):
            continue
        if header_file := folder.get(f"{key}/{_HEADER_FILE}"):
            with reporting_damage(header_file.name):
                inventory.add(key, _tensor(folder, key, header_file.json()))
    return inventory


def _tensor(folder: Tree, key: str, header: JsonObject) -> LazyTensor:
    if header.get("compressor") or header.get("filters") or header.get("order", "C") != "C":
        raise UnsupportedError(f"{key} is a compressed or reordered zarr array. Use the checkpoint as NeMo saved it.")
    dtype_code: str = header["dtype"]
    dtype = _DTYPES.get(dtype_code, dtype_code)
    shape = checked_shape(key, header["shape"])
    chunk_shape = checked_shape(key, header["chunks"])
    chunk_bytes = math.prod(chunk_shape) * item_size(key, dtype)
    separator = header.get("dimension_separator", ".")
    chunks_per_axis = [(length + step - 1) // step for length, step in zip(shape, chunk_shape, strict=True)]
    chunks = []
    for position in _grid_positions(chunks_per_axis):
        data = _chunk_file(folder, f"{key}/{separator.join(map(str, position))}", chunk_bytes)
        offsets = tuple(index * step for index, step in zip(position, chunk_shape, strict=True))
        # A chunk at the edge is stored at full size, but only the part within the tensor counts.
        sizes = tuple(
            min(step, length - offset) for step, length, offset in zip(chunk_shape, shape, offsets, strict=True)
        )
        chunks.append(Chunk.of_whole_block(offsets, sizes, partial(Block, data, dense_strides(chunk_shape))))
    return LazyTensor(key, dtype, shape, chunks)


def _chunk_file(folder: Tree, path: str, expected_bytes: int) -> Blob:
    # Zarr itself reads a missing chunk as zeros, but Megatron writes every one.
    if path not in folder:
        raise CheckpointError(f"The chunk {path} is missing. Copy the whole checkpoint again.")
    file = folder[path]
    data = file.part(0, expected_bytes)  # This reports a file that is too short as truncated.
    if file.size != expected_bytes:
        raise ValueError(f"{path} has {file.size:,} bytes instead of {expected_bytes:,}")
    return data


def _grid_positions(counts: list[int]) -> Iterator[Shape]:
    """Yield each position in a grid, in row-major order.

    `itertools.product` would first list each range in memory, however long a header claims it is.
    """
    if not counts:
        yield ()
        return
    for index in range(counts[0]):
        for rest in _grid_positions(counts[1:]):
            yield (index, *rest)
