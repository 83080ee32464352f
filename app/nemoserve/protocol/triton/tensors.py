"""KServe v2's tensors and their raw layout. A size that a client claims is checked before memory is taken for it."""

import math
import reprlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nemoserve.errors import ArgumentError

MAX_ELEMENTS, MAX_TENSORS, _MAX_AXES = 2**16, 64, 8
_CODES = {
    "BOOL": "?",
    **{f"INT{bits}": code for bits, code in zip((8, 16, 32, 64), "bhiq", strict=True)},
    **{f"UINT{bits}": code for bits, code in zip((8, 16, 32, 64), "BHIQ", strict=True)},
    **{f"FP{bits}": code for bits, code in zip((16, 32, 64), "efd", strict=True)},
}
_LENGTH = struct.Struct("<I")


class TritonTensor(NamedTuple):
    name: str
    datatype: str
    shape: tuple[int, ...]
    values: Sequence[Any]  # Row by row. Those of BYTES are `bytes`.


@dataclass(frozen=True)
class InferRequest:
    inputs: list[TritonTensor]
    outputs: dict[str, dict[str, Any]] = field(default_factory=dict)  # Their parameters by name. Empty asks for all.
    parameters: dict[str, Any] = field(default_factory=dict)
    id: str = ""


def malformed(name: str, cause: str) -> ArgumentError:
    return ArgumentError(f"The input {reprlib.repr(name)} {cause}.")


def require_few(tensors: Sequence[Any]) -> None:
    if len(tensors) > MAX_TENSORS:
        raise ArgumentError(f"A request may name {MAX_TENSORS} inputs and as many outputs at most.")


def from_raw(name: str, datatype: str, shape: Sequence[int], raw: bytes | memoryview) -> TritonTensor:
    count = _count(name, datatype, shape)
    if datatype != "BYTES":
        layout = f"<{count}{_CODES[datatype]}"
        if len(raw) != (size := struct.calcsize(layout)):
            raise malformed(name, f"has {len(raw)} bytes, but its shape and type call for {size}")
        return TritonTensor(name, datatype, tuple(shape), struct.unpack(layout, raw))
    values, end = list[bytes](), 0
    while len(values) < count and end + _LENGTH.size <= len(raw):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(raw, end)[0]
        values.append(bytes(raw[start:end]))
    if len(values) != count or end != len(raw):
        raise malformed(
            name, f"does not hold the {count} strings of its shape, each a 4-byte length and then its bytes"
        )
    return TritonTensor(name, datatype, tuple(shape), values)


def from_values(name: str, datatype: str, shape: Sequence[int], values: Sequence[Any]) -> TritonTensor:
    if len(values) != (count := _count(name, datatype, shape)):
        raise malformed(name, f"has {len(values)} elements, but its shape calls for {count}")
    kinds = {"BYTES": (bytes, str), "BOOL": (bool,)}.get(datatype, (int, float) if "FP" in datatype else (int,))
    if not all(type(value) in kinds for value in values):
        raise malformed(name, f"has an element that is not of its type, {datatype}")
    return TritonTensor(name, datatype, tuple(shape), [each.encode() if type(each) is str else each for each in values])


def to_raw(tensor: TritonTensor) -> bytes:
    if tensor.datatype == "BYTES":
        return b"".join(_LENGTH.pack(len(value)) + value for value in tensor.values)
    return struct.pack(f"<{len(tensor.values)}{_CODES[tensor.datatype]}", *tensor.values)


def _count(name: str, datatype: str, shape: Sequence[int]) -> int:
    if datatype != "BYTES" and datatype not in _CODES:
        raise malformed(name, f"has the type {reprlib.repr(datatype)}, which is not BYTES, {', '.join(_CODES)}")
    if len(shape) > _MAX_AXES or not all(type(size) is int and size >= 0 for size in shape):
        raise malformed(name, f"must have a shape of at most {_MAX_AXES} sizes, each 0 or more")
    if math.prod(max(1, size) for size in shape) > MAX_ELEMENTS:
        raise malformed(name, f"has the shape {list(shape)}, above the limit of {MAX_ELEMENTS} elements")
    return math.prod(shape)
