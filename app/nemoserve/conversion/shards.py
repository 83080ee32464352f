"""The safetensors format. Its library wants whole tensors in memory, so the header is handled here."""

import struct
from dataclasses import dataclass

import orjson

from nemoserve.checkpoint.weights.tensors import Shape
from nemoserve.conversion.hf_files import to_json
from nemoserve.conversion.mapping import TargetTensor
from nemoserve.storage.blobs import Blob

INDEX_FILE = "model.safetensors.index.json"
MAX_SHARD_BYTES = 2 * 10**9
DTYPE_CODES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
_HEADER_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Shard:
    name: str
    targets: list[TargetTensor]

    def header(self) -> bytes:
        entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
        end = 0
        for target in self.targets:
            start, end = end, end + target.nbytes
            entries[target.name] = {
                "dtype": DTYPE_CODES[target.dtype],
                "shape": target.shape,
                "data_offsets": [start, end],
            }
        text = orjson.dumps(entries)
        text += b" " * (-len(text) % 8)
        return _HEADER_LENGTH.pack(len(text)) + text


def lay_out(targets: list[TargetTensor]) -> list[Shard]:
    groups: list[list[TargetTensor]] = []
    room = 0
    for target in targets:
        if target.nbytes > room:
            groups.append([])
            room = MAX_SHARD_BYTES
        groups[-1].append(target)
        room -= target.nbytes
    return [Shard(f"model-{n:05}-of-{len(groups):05}.safetensors", group) for n, group in enumerate(groups, 1)]


def index_document(shards: list[Shard]) -> bytes:
    total = sum(target.nbytes for shard in shards for target in shard.targets)
    places = {target.name: shard.name for shard in shards for target in shard.targets}
    return to_json({"metadata": {"total_size": total}, "weight_map": places})


def read_shard(file: Blob) -> dict[str, tuple[str, Shape, Blob]]:
    """Each tensor's dtype code, shape and bytes."""
    (length,) = _HEADER_LENGTH.unpack(file.part(0, _HEADER_LENGTH.size).read())
    entries = file.part(_HEADER_LENGTH.size, length).json()
    entries.pop("__metadata__", None)
    tensors = {}
    for name, entry in entries.items():
        start, end = entry["data_offsets"]
        tensors[name] = (
            entry["dtype"],
            tuple(entry["shape"]),
            file.part(_HEADER_LENGTH.size + length + start, end - start),
        )
    return tensors
