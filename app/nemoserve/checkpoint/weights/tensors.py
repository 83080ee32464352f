"""Lazy tensors. Slicing and joining only rearrange a list of chunks; bytes move when `read` is called."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from nemoserve.errors import CheckpointError, UnsupportedError
from nemoserve.storage.blobs import Blob

if TYPE_CHECKING:
    import numpy as np

Shape = tuple[int, ...]
ITEM_SIZES = {"bfloat16": 2, "float16": 2, "float32": 4}
_MAX_AXES = 6


class Block(NamedTuple):
    """A stored piece of a tensor. Strides count elements."""

    data: Blob
    strides: Shape


class Chunk(NamedTuple):
    offsets: Shape  # Where it lies in the tensor.
    sizes: Shape
    block: Callable[[], Block]  # Finding the bytes can take a read, so it waits until they are wanted.
    origin: Shape  # Where it starts in the block, which may have more leading axes than the tensor.

    def rows(self, start: int, stop: int) -> "Chunk":
        """The part in rows [start, stop) of the tensor, which it must overlap, counted from `start`."""
        first, last = max(start, self.offsets[0]), min(stop, self.offsets[0] + self.sizes[0])
        origin = _shifted(self.origin, len(self.origin) - len(self.sizes), first - self.offsets[0])
        return Chunk((first - start, *self.offsets[1:]), (last - first, *self.sizes[1:]), self.block, origin)


@dataclass(frozen=True)
class LazyTensor:
    key: str  # Its name in the checkpoint.
    dtype: str
    shape: Shape
    chunks: Sequence[Chunk]

    def rows(self, start: int, stop: int) -> "LazyTensor":
        chunks = [c.rows(start, stop) for c in self.chunks if c.offsets[0] < stop and start < c.offsets[0] + c.sizes[0]]
        return LazyTensor(self.key, self.dtype, (stop - start, *self.shape[1:]), chunks)

    def unstack(self) -> list["LazyTensor"]:
        """One tensor for each index of the first axis."""
        parts: list[list[Chunk]] = [[] for _ in range(self.shape[0])]
        for chunk in self.chunks:
            for index in range(chunk.offsets[0], chunk.offsets[0] + chunk.sizes[0]):
                row = chunk.rows(index, index + 1)
                parts[index].append(Chunk(row.offsets[1:], row.sizes[1:], row.block, row.origin))
        return [LazyTensor(self.key, self.dtype, self.shape[1:], chunks) for chunks in parts]

    def read(self) -> "np.ndarray":
        """The elements' bits, as unsigned integers: NumPy has no bfloat16, and copying needs none."""
        import numpy as np

        words = np.empty(self.shape, f"<u{ITEM_SIZES[self.dtype]}")
        for chunk in self.chunks:
            data, strides = chunk.block()
            start = words.itemsize * sum(index * stride for index, stride in zip(chunk.origin, strides, strict=True))
            strides = strides[len(strides) - len(chunk.sizes) :]
            target = words[tuple(slice(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))]
            if target.flags.c_contiguous and strides == dense_strides(chunk.sizes):
                data.read_into(start, target.data.cast("B"))
            else:
                stored = np.empty(span(chunk.sizes, strides), words.dtype)
                data.read_into(start, stored.data.cast("B"))
                target[...] = np.ndarray(
                    chunk.sizes, words.dtype, stored, strides=[s * words.itemsize for s in strides]
                )
        return words


def concatenate(parts: Sequence[LazyTensor], axis: int = 0) -> LazyTensor:
    first = parts[0]
    chunks: list[Chunk] = []
    length = 0
    for part in parts:
        if axis >= len(part.shape) or (part.dtype, _without(part.shape, axis)) != (
            first.dtype,
            _without(first.shape, axis),
        ):
            raise CheckpointError(
                f"The pieces of {first.key} do not fit together: {first.dtype} {list(first.shape)} and "
                f"{part.dtype} {list(part.shape)}. Check that all files come from one save."
            )
        chunks += [chunk._replace(offsets=_shifted(chunk.offsets, axis, length)) for chunk in part.chunks]
        length += part.shape[axis]
    return LazyTensor(first.key, first.dtype, (*first.shape[:axis], length, *first.shape[axis + 1 :]), chunks)


def dense_tensor(key: str, dtype: str, shape: Shape, data: Blob) -> LazyTensor:
    shape = checked_shape(key, shape)
    return strided_tensor(
        key, dtype, shape, Block(data.part(0, math.prod(shape) * item_size(key, dtype)), dense_strides(shape))
    )


def zeros(dtype: str, shape: Shape) -> LazyTensor:
    def fill(offset: int, buffer: memoryview) -> None:
        buffer[:] = bytes(len(buffer))

    return dense_tensor("zeros", dtype, shape, Blob("zeros", math.prod(shape) * ITEM_SIZES[dtype], fill))


def strided_tensor(key: str, dtype: str, shape: Shape, block: Block) -> LazyTensor:
    origin = (0,) * len(shape)
    return LazyTensor(key, dtype, shape, [Chunk(origin, shape, lambda: block, origin)])


def stored_tensor(key: str, dtype: str, shape: Shape, chunks: Sequence[Chunk]) -> LazyTensor:
    """A tensor as a checkpoint describes it, once its chunks are seen to cover it exactly once."""
    # Boxes tile a box if and only if their corners, signed by inclusion and exclusion, cancel to its corners.
    corners: Counter[Shape] = Counter()
    for sign, offsets, sizes in [(-1, (0,) * len(shape), shape), *((1, c.offsets, c.sizes) for c in chunks)]:
        for far in itertools.product((0, 1), repeat=len(shape)):
            corner = tuple(at + size * end for at, size, end in zip(offsets, sizes, far, strict=True))
            corners[corner] += sign * (-1) ** sum(far)
    if any(corners.values()):
        raise CheckpointError(
            f"The chunks of {key} do not cover its shape {list(shape)} exactly: one is missing or they overlap. "
            "Copy the checkpoint again, or use an earlier save."
        )
    return LazyTensor(key, dtype, shape, chunks)


def checked_shape(key: str, sizes: Sequence[int]) -> Shape:
    if not 1 <= len(sizes) <= _MAX_AXES or not all(type(size) is int and size > 0 for size in sizes):
        raise CheckpointError(
            f"{key} has a shape that no weight has. Check that this is a language model's checkpoint."
        )
    return tuple(sizes)


def item_size(key: str, dtype: str) -> int:
    if dtype in ITEM_SIZES:
        return ITEM_SIZES[dtype]
    kind = "FP8 or another quantized form" if "8" in dtype else "an unsupported type"
    raise UnsupportedError(
        f"{key} is stored in {kind} ({dtype}); only {', '.join(ITEM_SIZES)} weights convert. "
        "Save the model with 16-bit weights, and serve it with `quantization: fp8` if you want FP8."
    )


def dense_strides(sizes: Shape) -> Shape:
    return tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))


def span(sizes: Shape, strides: Shape) -> int:
    """How many elements lie from the first of a strided box to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def _shifted(position: Shape, axis: int, by: int) -> Shape:
    return (*position[:axis], position[axis] + by, *position[axis + 1 :])


def _without(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], *shape[axis + 1 :])
