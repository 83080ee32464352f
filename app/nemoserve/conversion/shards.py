"""Lay out and read safetensors files.

Such a file is the length of its header, the header as JSON, and then the bytes of each tensor. The safetensors library
wants whole tensors in memory, so the header is handled here.
"""

import struct
from dataclasses import dataclass
from typing import NamedTuple

import orjson

from nemoserve.checkpoint.weights.tensors import Shape
from nemoserve.conversion.hf_files import to_json
from nemoserve.conversion.mapping import TargetTensor
from nemoserve.storage.blobs import Blob

INDEX_FILE = "model.safetensors.index.json"
MAX_SHARD_BYTES = 2 * 10**9
DTYPE_CODES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
_HEADER_LENGTH = struct.Struct("<Q")
_HEADER_ALIGNMENT = 8


@dataclass(frozen=True)
class Shard:
    """A safetensors file that is to be written, and the tensors that go into it."""

    name: str
    targets: list[TargetTensor]

    @property
    def weight_bytes(self) -> int:
        return sum(target.nbytes for target in self.targets)

    def header(self) -> bytes:
        """All of the file that comes before the first tensor."""
        entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
        offset = 0
        for target in self.targets:
            entries[target.name] = {
                "dtype": DTYPE_CODES[target.dtype],
                "shape": target.shape,
                "data_offsets": [offset, offset + target.nbytes],
            }
            offset += target.nbytes
        text = orjson.dumps(entries)
        text += b" " * (-len(text) % _HEADER_ALIGNMENT)
        return _HEADER_LENGTH.pack(len(text)) + text


class StoredTensor(NamedTuple):
    """A tensor in a safetensors file, which has not been read yet."""

    dtype_code: str  # Such as "BF16".
    shape: Shape
    data: Blob


def split_into_shards(targets: list[TargetTensor]) -> list[Shard]:
    """Fill one file after another, in order. A tensor larger than `MAX_SHARD_BYTES` gets a file to itself."""
    groups: list[list[TargetTensor]] = []
    bytes_left = 0
    for target in targets:
        if target.nbytes > bytes_left:
            groups.append([])
            bytes_left = MAX_SHARD_BYTES
        groups[-1].append(target)
        bytes_left -= target.nbytes
    return [
        Shard(f"model-{number:05}-of-{len(groups):05}.safetensors", group) for number, group in enumerate(groups, 1)
    ]


def shard_index(shards: list[Shard]) -> bytes:
    """The content of `INDEX_FILE`, which tells a loader the file that each tensor is in."""
    total_size = sum(shard.weight_bytes for shard in shards)
    weight_map = {target.name: shard.name for shard in shards for target in shard.targets}
    return to_json({"metadata": {"total_size": total_size}, "weight_map": weight_map})


def read_shard(file: Blob) -> dict[str, StoredTensor]:
    """The tensors of a safetensors file, by name. Only its header is read."""
    (header_length,) = _HEADER_LENGTH.unpack(file.part(0, _HEADER_LENGTH.size).read())
    entries = file.part(_HEADER_LENGTH.size, header_length).json()
    entries.pop("__metadata__", None)
    data_start = _HEADER_LENGTH.size + header_length
    tensors = {}
    for name, entry in entries.items():
        start, end = entry["data_offsets"]
        tensors[name] = StoredTensor(entry["dtype"], tuple(entry["shape"]), file.part(data_start + start, end - start))
    return tensors
