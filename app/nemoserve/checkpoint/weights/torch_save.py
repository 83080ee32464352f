"""Files written by `torch.save`, read without torch: a zip of one pickle and the raw bytes of each storage."""

import math
import struct
import zipfile
from typing import Any

from nemoserve.checkpoint.weights.pickles import Record, load_pickle
from nemoserve.checkpoint.weights.tensors import Block, LazyTensor, checked_shape, item_size, span, strided_tensor
from nemoserve.errors import CheckpointError
from nemoserve.storage.blobs import Blob
from nemoserve.storage.damage import reporting_damage

_STORAGE_TYPES = {"BFloat16": "bfloat16", "Half": "float16", "Float": "float32", "Byte": "uint8", "Char": "int8"}
_LOCAL_HEADER = struct.Struct("<26xHH")


class TorchFile:
    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        try:
            with zipfile.ZipFile(blob.open()) as archive:
                # Entries lie under one folder, whose name varies.
                self._entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError) as error:
            blob.refuse_lfs_pointer()
            raise CheckpointError(
                f"{blob.name} is truncated, damaged or not written by torch.save ({error}). Copy or download it again."
            ) from None
        with reporting_damage(blob.name):
            self.content: Any = load_pickle(self._entry("data.pkl").read(), blob.name)

    def tensor(self, key: str, record: Record) -> LazyTensor:
        with reporting_damage(self._blob.name):
            if record.name.endswith("._rebuild_parameter"):
                record = record.args[0]
            if not record.name.endswith(("._rebuild_tensor_v2", "._rebuild_tensor_v3")):
                item_size(key, record.name)  # A tensor subclass, such as Transformer Engine's Float8Tensor.
            (_, storage_type, storage, *_), start, sizes, strides = record.args[:4]
            kind = storage_type.name.removeprefix("torch.").removesuffix("Storage")
            v3 = record.name.endswith("v3")
            dtype = record.args[6].name.removeprefix("torch.") if v3 else _STORAGE_TYPES.get(kind, kind)
            width, shape = item_size(key, dtype), checked_shape(key, sizes)
            if min(strides) < 0 or span(shape, strides) < math.prod(shape):
                raise ValueError(f"{key} claims more elements than it stores")
            block = Block(self._entry(f"data/{storage}").part(start * width, span(shape, strides) * width), strides)
            return strided_tensor(key, dtype, shape, block)

    def _entry(self, name: str) -> Blob:
        entry = self._entries[name]
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"{name} is compressed, which torch.save never does")
        header = self._blob.part(entry.header_offset, _LOCAL_HEADER.size).head(_LOCAL_HEADER.size)
        return self._blob.part(entry.header_offset + len(header) + sum(_LOCAL_HEADER.unpack(header)), entry.file_size)
