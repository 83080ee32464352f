"""Read PyTorch's distributed checkpoints, the format that Megatron calls `torch_dist`.

The pickle `.metadata` lists each tensor's chunks, and says where in the `.distcp` files each chunk was saved. What lies
there is a small `torch.save` file of that one chunk.
"""

import math
import posixpath
import threading
from typing import NotRequired, TypedDict

from nemoserve.checkpoint.weights.inventory import Inventory, without_shard_suffix
from nemoserve.checkpoint.weights.pickles import Record, load_pickle
from nemoserve.checkpoint.weights.tensors import (
    Block,
    Chunk,
    LazyTensor,
    Shape,
    checked_shape,
    chunked_tensor,
    item_size,
)
from nemoserve.checkpoint.weights.torch_save import TorchFile
from nemoserve.errors import CheckpointError, UnsupportedError
from nemoserve.storage.blobs import Blob, Tree, with_ends_in_memory
from nemoserve.storage.damage import reporting_damage

_ZIP_END_BYTES = 4096  # All of a saved chunk but its elements lies this near one of its ends.
_FINDING_LOCKS = [threading.Lock() for _ in range(256)]  # Chunks share them, since a lock cannot be sent.
_METADATA_FILE = ".metadata"


class _StorageInfo(TypedDict):
    """Where one chunk was saved. These are the fields of PyTorch's class of this name."""

    relative_path: str
    offset: int
    length: int
    transform_descriptors: NotRequired[list[str] | None]


_StorageIndex = dict[tuple[str, Shape], _StorageInfo]
"""Where each chunk was saved, by its tensor's key and its offsets in that tensor."""


def is_torch_dist(folder: Tree) -> bool:
    return _METADATA_FILE in folder


def read_torch_dist(folder: Tree) -> Inventory:
    """List the tensors in a folder of weights. Only `.metadata` is read."""
    inventory = Inventory("torch_dist")
    metadata_file = folder[_METADATA_FILE]
    with reporting_damage(metadata_file.name):
        metadata = load_pickle(metadata_file.read(), metadata_file.name).state
        storage_index: _StorageIndex = {
            (index.state["fqn"], _shape_of(index.state["offset"])): storage_info.state
            for index, storage_info in metadata["storage_data"].items()
            if index.state.get("offset") is not None  # What is not a tensor has no offset.
        }
        for key, entry in metadata["state_dict_metadata"].items():
            if inventory.drop_if_training_state(key):
                continue
            if entry.name.endswith(".TensorStorageMetadata"):
                inventory.add(key, _tensor(folder, storage_index, key, entry))
            else:
                inventory.dropped[without_shard_suffix(key)] = "not a tensor"
    return inventory


def saved_object(folder: Tree, key: str) -> Blob | None:
    """Find the `torch.save` file of an entry that is not a tensor."""
    metadata_file = folder[_METADATA_FILE]
    with reporting_damage(metadata_file.name):
        metadata = load_pickle(metadata_file.read(), metadata_file.name).state
        for index, storage_info in metadata["storage_data"].items():
            if index.state["fqn"] == key:
                return _saved_chunk(folder, storage_info.state, key)
    return None


def _tensor(folder: Tree, storage_index: _StorageIndex, key: str, entry: Record) -> LazyTensor:
    """The tensor that a `TensorStorageMetadata` describes."""
    dtype = _dtype_of(entry.state["properties"])
    item_bytes = item_size(key, dtype)
    chunks = []
    for chunk in entry.state["chunks"]:
        offsets = _shape_of(chunk.state["offsets"])
        sizes = _shape_of(chunk.state["sizes"])
        if 0 in sizes:
            continue
        if (key, offsets) not in storage_index:
            raise ValueError(f"the chunk of {key} at {list(offsets)} is missing")
        saved = _saved_chunk(folder, storage_index[key, offsets], key)
        if math.prod(checked_shape(key, sizes)) * item_bytes > saved.size:
            raise ValueError(f"a chunk of {key} claims the shape {list(sizes)} in {saved.size:,} bytes")
        find_block = _SavedChunk(saved, key, dtype, sizes)
        chunks.append(Chunk.of_whole_block(offsets, sizes, find_block))
    shape = checked_shape(key, _shape_of(entry.state["size"]))
    return chunked_tensor(key, dtype, shape, chunks)


def _dtype_of(properties: Record) -> str:
    """PyTorch pickles a `TensorProperties` as a dict or as a tuple, depending on its version."""
    state = properties.state
    dtype: Record = state["dtype"] if isinstance(state, dict) else state[0]
    return dtype.name.removeprefix("torch.")


def _shape_of(torch_size: Record) -> Shape:
    return tuple(torch_size.args[0])


def _saved_chunk(folder: Tree, storage_info: _StorageInfo, key: str) -> Blob:
    """The part of a `.distcp` file that holds one chunk."""
    path = posixpath.normpath(storage_info["relative_path"])
    if path.startswith(("/", "../")):
        raise CheckpointError(
            f"The relative_path of {key}, {path!r}, leads outside the checkpoint's folder. "
            "Do not trust this checkpoint; get it again from its author."
        )
    if path not in folder:
        raise CheckpointError(
            f"The shard {path}, which holds part of {key}, is missing. Copy the whole checkpoint again."
        )
    if storage_info.get("transform_descriptors"):
        raise UnsupportedError(f"{key} is stored compressed, which is not supported. Save it without compression.")
    return folder[path].part(storage_info["offset"], storage_info["length"])


class _SavedChunk:
    """Finds a chunk's elements once, however many threads ask. Unlike a cached function, it can go to another node."""

    def __init__(self, saved: Blob, key: str, dtype: str, sizes: Shape) -> None:
        self._arguments = (saved, key, dtype, sizes)
        self._block: Block | None = None

    def __call__(self) -> Block:
        with _FINDING_LOCKS[hash((self._arguments[0].name, self._arguments[0].start)) % len(_FINDING_LOCKS)]:
            if self._block is None:
                self._block = _find_block(*self._arguments)
        return self._block


def _find_block(saved: Blob, key: str, dtype: str, sizes: Shape) -> Block:
    """Find the elements within a saved chunk, and check that it is the chunk that `.metadata` promised."""
    file = TorchFile(with_ends_in_memory(saved, _ZIP_END_BYTES) if saved.remote else saved)
    tensor = file.tensor(key, file.content)
    if tensor.dtype != dtype or tensor.shape != sizes:
        raise CheckpointError(
            f"{saved.name} holds {tensor.dtype} {list(tensor.shape)} where .metadata expects {dtype} {list(sizes)} "
            f"of {key}. Check that all files come from one save."
        )
    return tensor.chunks[0].find_block()
