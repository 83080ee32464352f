"""The tensors of a Triton request, whichever way they came, and their raw binary layout.

A size that a client claims is checked before memory is taken for it.
"""

import math
import reprlib
import struct
from collections.abc import Sequence, Sized
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from nemoserve.errors import ArgumentError
from nemoserve.json_types import JsonObject

MAX_ELEMENTS = 2**16  # In one tensor.
MAX_TENSORS = 64  # Among a request's inputs, and again among its outputs.
_MAX_AXES = 8

# The `struct` module's code for each of Triton's datatypes, but for BYTES, whose elements differ in size.
_STRUCT_CODES = {
    "BOOL": "?",
    "INT8": "b",
    "INT16": "h",
    "INT32": "i",
    "INT64": "q",
    "UINT8": "B",
    "UINT16": "H",
    "UINT32": "I",
    "UINT64": "Q",
    "FP16": "e",
    "FP32": "f",
    "FP64": "d",
}
_LENGTH_PREFIX = struct.Struct("<I")  # It comes before each element of a raw BYTES tensor.


class TritonTensor(NamedTuple):
    """One input or output of a request."""

    name: str
    datatype: str  # In Triton's words, such as INT64, FP32, or BYTES for strings.
    shape: tuple[int, ...]
    values: Sequence[object]  # Flattened row by row. Those of a BYTES tensor are `bytes`.


@dataclass(frozen=True)
class InferRequest:
    """An inference request, in the same form for HTTP, gRPC and PyTriton."""

    inputs: list[TritonTensor]
    # The outputs that the client asks for, each with its parameters. If it names none, it gets them all.
    outputs: dict[str, JsonObject] = field(default_factory=dict)
    parameters: JsonObject = field(default_factory=dict)
    id: str = ""


def malformed(name: str, cause: str) -> ArgumentError:
    """Make the error for a bad input. `cause` completes the sentence "The input NAME ..."."""
    return ArgumentError(f"The input {reprlib.repr(name)} {cause}.")


def require_few_tensors(tensors: Sized) -> None:
    if len(tensors) > MAX_TENSORS:
        raise ArgumentError(f"A request may name {MAX_TENSORS} inputs and as many outputs at most.")


def from_raw(name: str, datatype: str, shape: Sequence[int], raw: bytes | memoryview) -> TritonTensor:
    """Read a tensor that a client sent in the raw binary layout."""
    count = _checked_element_count(name, datatype, shape)
    if datatype == "BYTES":
        return TritonTensor(name, datatype, tuple(shape), _unpack_strings(name, count, raw))
    layout = f"<{count}{_STRUCT_CODES[datatype]}"
    expected_size = struct.calcsize(layout)
    if len(raw) != expected_size:
        raise malformed(name, f"has {len(raw)} bytes, but its shape and type call for {expected_size}")
    return TritonTensor(name, datatype, tuple(shape), struct.unpack(layout, raw))


def _unpack_strings(name: str, count: int, raw: bytes | memoryview) -> list[bytes]:
    strings: list[bytes] = []
    offset = 0
    while len(strings) < count and offset + _LENGTH_PREFIX.size <= len(raw):
        (length,) = _LENGTH_PREFIX.unpack_from(raw, offset)
        start = offset + _LENGTH_PREFIX.size
        offset = start + length
        strings.append(bytes(raw[start:offset]))
    if len(strings) != count or offset != len(raw):
        cause = f"does not hold the {count} strings of its shape, each a 4-byte length and then its bytes"
        raise malformed(name, cause)
    return strings


def from_values(name: str, datatype: str, shape: Sequence[int], values: Sequence[object]) -> TritonTensor:
    """Read a tensor that a client sent as a flat list, in JSON or in gRPC's typed contents."""
    count = _checked_element_count(name, datatype, shape)
    if len(values) != count:
        raise malformed(name, f"has {len(values)} elements, but its shape calls for {count}")
    allowed_types = _python_types(datatype)
    if not all(type(value) in allowed_types for value in values):
        raise malformed(name, f"has an element that is not of its type, {datatype}")
    return TritonTensor(name, datatype, tuple(shape), encode_strings(values))


def _python_types(datatype: str) -> tuple[type, ...]:
    if datatype == "BYTES":
        return (bytes, str)
    if datatype == "BOOL":
        return (bool,)
    if datatype.startswith("FP"):
        return (int, float)
    return (int,)


def encode_strings(values: Sequence[object]) -> list[object]:
    """Turn each `str` into `bytes`, which is how a tensor holds text, and leave the other values as they are."""
    return [value.encode() if isinstance(value, str) else value for value in values]


def byte_strings(tensor: TritonTensor) -> Sequence[bytes]:
    """Return the values of a tensor that is known to be of the datatype BYTES, as every output is."""
    return cast("Sequence[bytes]", tensor.values)


def to_raw(tensor: TritonTensor) -> bytes:
    """Write a tensor in the raw binary layout."""
    if tensor.datatype == "BYTES":
        return b"".join(_LENGTH_PREFIX.pack(len(value)) + value for value in byte_strings(tensor))
    return struct.pack(f"<{len(tensor.values)}{_STRUCT_CODES[tensor.datatype]}", *tensor.values)


def _checked_element_count(name: str, datatype: str, shape: Sequence[int]) -> int:
    """Check the datatype and the shape that a client claims, and return the number of elements."""
    if datatype != "BYTES" and datatype not in _STRUCT_CODES:
        raise malformed(name, f"has the type {reprlib.repr(datatype)}, which is not BYTES, {', '.join(_STRUCT_CODES)}")
    if len(shape) > _MAX_AXES or not all(type(size) is int and size >= 0 for size in shape):
        raise malformed(name, f"must have a shape of at most {_MAX_AXES} sizes, each 0 or more")
    if math.prod(max(1, size) for size in shape) > MAX_ELEMENTS:  # An axis of size 0 must not hide a huge one.
        raise malformed(name, f"has the shape {list(shape)}, above the limit of {MAX_ELEMENTS} elements")
    return math.prod(shape)
