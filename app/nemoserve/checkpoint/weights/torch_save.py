"""Read the files that `torch.save` writes, without torch.

Such a file is an uncompressed zip. Its entry `data.pkl` is a pickle of what was saved, in which each tensor refers to a
storage: an entry under `data/` that holds raw bytes.
"""

import math
import struct
import zipfile

from nemoserve.checkpoint.weights.pickles import Record, Unpickled, load_pickle
from nemoserve.checkpoint.weights.tensors import (
    Block,
    LazyTensor,
    checked_shape,
    item_size,
    span,
    strided_tensor,
    unsupported_dtype_error,
)
from nemoserve.errors import CheckpointError
from nemoserve.storage.blobs import Blob
from nemoserve.storage.damage import reporting_damage

_STORAGE_DTYPES = {"BFloat16": "bfloat16", "Half": "float16", "Float": "float32", "Byte": "uint8", "Char": "int8"}
_V3_DTYPE_ARGUMENT = 6  # Its position among the arguments of `_rebuild_tensor_v3`.
# The fixed part of the header before each zip entry. It ends with the lengths of two fields that follow it.
_LOCAL_HEADER = struct.Struct("<26xHH")


class TorchFile:
    """A file written by `torch.save`. `content` is what was saved, with a `Record` in place of each tensor."""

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
            self.content: Unpickled = load_pickle(self._entry("data.pkl").read(), blob.name)

    def tensor(self, key: str, record: Record) -> LazyTensor:
        """The tensor that a record in `content` stands for."""
        with reporting_damage(self._blob.name):
            if record.name.endswith("._rebuild_parameter"):  # A parameter wraps a tensor.
                record = record.args[0]
            if not record.name.endswith(("._rebuild_tensor_v2", "._rebuild_tensor_v3")):
                # A tensor subclass, such as Transformer Engine's Float8Tensor.
                raise unsupported_dtype_error(key, record.name)
            persistent_id, first_element, sizes, strides = record.args[:4]
            _, storage_class, storage_name, *_ = persistent_id
            dtype = _dtype_of(record, storage_class)
            item_bytes = item_size(key, dtype)
            shape = checked_shape(key, sizes)
            if min(strides) < 0 or span(shape, strides) < math.prod(shape):
                raise ValueError(f"{key} claims more elements than it stores")
            storage = self._entry(f"data/{storage_name}")
            data = storage.part(first_element * item_bytes, span(shape, strides) * item_bytes)
            return strided_tensor(key, dtype, shape, Block(data, strides))

    def _entry(self, name: str) -> Blob:
        """The bytes of one entry of the zip, in place."""
        entry = self._entries[name]
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"{name} is compressed, which torch.save never does")
        header = self._blob.part(entry.header_offset, _LOCAL_HEADER.size).head(_LOCAL_HEADER.size)
        name_length, extra_length = _LOCAL_HEADER.unpack(header)
        data_offset = entry.header_offset + _LOCAL_HEADER.size + name_length + extra_length
        return self._blob.part(data_offset, entry.file_size)


def _dtype_of(tensor: Record, storage_class: Record) -> str:
    """The storage's class, such as `torch.HalfStorage`, tells the dtype, unless `_rebuild_tensor_v3` names one."""
    storage_kind = storage_class.name.removeprefix("torch.").removesuffix("Storage")
    if tensor.name.endswith("v3"):
        dtype: Record = tensor.args[_V3_DTYPE_ARGUMENT]
        return dtype.name.removeprefix("torch.")
    return _STORAGE_DTYPES.get(storage_kind, storage_kind)
