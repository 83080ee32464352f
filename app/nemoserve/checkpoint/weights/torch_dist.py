"""PyTorch's distributed checkpoint: `.metadata` says where in the `.distcp` files each chunk was saved."""

import math
import posixpath
from functools import cache, partial
from typing import Any

from nemoserve.checkpoint.weights.inventory import Inventory
from nemoserve.checkpoint.weights.pickles import Record, load_pickle
from nemoserve.checkpoint.weights.tensors import Block, Chunk, Shape, checked_shape, item_size, stored_tensor
from nemoserve.checkpoint.weights.torch_save import TorchFile
from nemoserve.errors import CheckpointError, UnsupportedError
from nemoserve.storage.blobs import Blob, Tree
from nemoserve.storage.damage import reporting_damage


def read_torch_dist(folder: Tree) -> Inventory:
    inventory = Inventory("torch_dist")
    source = folder[".metadata"]
    with reporting_damage(source.name):
        metadata = load_pickle(source.read(), source.name).state
        places = {
            (index.state["fqn"], _sizes(index.state["offset"])): place.state
            for index, place in metadata["storage_data"].items()
            if index.state.get("offset") is not None
        }
        for key, entry in metadata["state_dict_metadata"].items():
            if not inventory.wants(key):
                continue
            if not entry.name.endswith(".TensorStorageMetadata"):
                inventory.dropped[key.split("/")[0]] = "not a tensor"
                continue
            properties = entry.state["properties"].state
            dtype = (properties["dtype"] if isinstance(properties, dict) else properties[0]).name.removeprefix("torch.")
            width = item_size(key, dtype)
            chunks = []
            for chunk in entry.state["chunks"]:
                offsets, sizes = _sizes(chunk.state["offsets"]), _sizes(chunk.state["sizes"])
                if 0 in sizes:
                    continue
                if (key, offsets) not in places:
                    raise ValueError(f"the chunk of {key} at {list(offsets)} is missing")
                saved = _saved_bytes(folder, places[key, offsets], key)
                if math.prod(checked_shape(key, sizes)) * width > saved.size:
                    raise ValueError(f"a chunk of {key} claims the shape {list(sizes)} in {saved.size:,} bytes")
                chunks.append(
                    Chunk(offsets, sizes, cache(partial(_block, saved, key, dtype, sizes)), (0,) * len(sizes))
                )
            inventory.add(key, stored_tensor(key, dtype, checked_shape(key, _sizes(entry.state["size"])), chunks))
    return inventory


def _sizes(size: Record) -> Shape:
    return tuple(size.args[0])


def _saved_bytes(folder: Tree, place: dict[str, Any], key: str) -> Blob:
    path = posixpath.normpath(place["relative_path"])
    if path.startswith(("/", "../")):
        raise CheckpointError(
            f"The relative_path of {key}, {path!r}, leads outside the checkpoint's folder. "
            "Do not trust this checkpoint; get it again from its author."
        )
    if path not in folder:
        raise CheckpointError(
            f"The shard {path}, which holds part of {key}, is missing. Copy the whole checkpoint again."
        )
    if place.get("transform_descriptors"):
        raise UnsupportedError(f"{key} is stored compressed, which is not supported. Save it without compression.")
    return folder[path].part(place["offset"], place["length"])


def _block(saved: Blob, key: str, dtype: str, sizes: Shape) -> Block:
    file = TorchFile(saved)
    tensor = file.tensor(key, file.content)
    if (tensor.dtype, tensor.shape) != (dtype, sizes):
        raise CheckpointError(
            f"{saved.name} holds {tensor.dtype} {list(tensor.shape)} where .metadata expects {dtype} {list(sizes)} "
            f"of {key}. Check that all files come from one save."
        )
    return tensor.chunks[0].block()
