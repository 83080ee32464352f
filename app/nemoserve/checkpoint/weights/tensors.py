"""Tensors that are not in memory, so that a model of any size can be rearranged before any of it is read.

A `LazyTensor` is a list of chunks. Each `Chunk` is a box within the tensor, and points into a `Block` of stored bytes.
Slicing and joining only rearrange that list. Bytes move when `read` is called.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from nemoserve.errors import CheckpointError, UnsupportedError
from nemoserve.storage.blobs import Blob

if TYPE_CHECKING:
    import numpy as np

Shape = tuple[int, ...]
"""One number for each axis: a shape, a position or strides."""

ITEM_SIZES = {"bfloat16": 2, "float16": 2, "float32": 4}  # The bytes of one element, for each supported dtype.
_MAX_AXES = 6
_BAND_BYTES = 8 * 2**20


class Block(NamedTuple):
    """An array as it lies in a file."""

    data: Blob
    strides: Shape  # In elements, not bytes.


class Chunk(NamedTuple):
    """A box within a tensor, and where its elements are stored."""

    offsets: Shape  # Where the box starts in the tensor.
    sizes: Shape
    find_block: Callable[[], Block]  # Finding the bytes can take a read, so it waits until they are wanted.
    offsets_in_block: Shape  # Where the box starts in the block, which may have more leading axes than the tensor.

    @classmethod
    def of_whole_block(cls, offsets: Shape, sizes: Shape, find_block: Callable[[], Block]) -> "Chunk":
        """A chunk that starts at its block's first element."""
        return cls(offsets, sizes, find_block, offsets_in_block=(0,) * len(sizes))

    def overlaps_rows(self, start: int, stop: int) -> bool:
        return self.offsets[0] < stop and start < self.offsets[0] + self.sizes[0]

    def rows(self, start: int, stop: int) -> "Chunk":
        """The part of this chunk in the tensor's rows [start, stop), with rows counted from `start`.

        The chunk must overlap those rows.
        """
        first_row = max(start, self.offsets[0])
        end_row = min(stop, self.offsets[0] + self.sizes[0])
        row_axis_in_block = len(self.offsets_in_block) - len(self.sizes)
        return Chunk(
            offsets=(first_row - start, *self.offsets[1:]),
            sizes=(end_row - first_row, *self.sizes[1:]),
            find_block=self.find_block,
            offsets_in_block=_shifted(self.offsets_in_block, row_axis_in_block, by=first_row - self.offsets[0]),
        )


@dataclass(frozen=True)
class LazyTensor:
    """A tensor whose elements are still in the checkpoint's files."""

    key: str  # Its name in the checkpoint.
    dtype: str
    shape: Shape
    chunks: Sequence[Chunk]  # Together they cover the tensor exactly once.

    def rows(self, start: int, stop: int) -> "LazyTensor":
        """The slice `[start:stop]` of the first axis."""
        chunks = [chunk.rows(start, stop) for chunk in self.chunks if chunk.overlaps_rows(start, stop)]
        return LazyTensor(self.key, self.dtype, (stop - start, *self.shape[1:]), chunks)

    def unstack(self) -> list["LazyTensor"]:
        """One tensor for each index of the first axis, without that axis."""
        chunks_by_index: list[list[Chunk]] = [[] for _ in range(self.shape[0])]
        for chunk in self.chunks:
            for index in range(chunk.offsets[0], chunk.offsets[0] + chunk.sizes[0]):
                row = chunk.rows(index, index + 1)
                without_first_axis = Chunk(row.offsets[1:], row.sizes[1:], row.find_block, row.offsets_in_block)
                chunks_by_index[index].append(without_first_axis)
        return [LazyTensor(self.key, self.dtype, self.shape[1:], chunks) for chunks in chunks_by_index]

    def with_axes(self, *axes: int | None) -> "LazyTensor":
        """The same elements with the axes in another order. None stands for a new axis of length 1."""

        def reordered(values: Shape, on_new_axis: int) -> Shape:
            return tuple(on_new_axis if axis is None else values[axis] for axis in axes)

        chunks = [
            Chunk.of_whole_block(
                offsets=reordered(chunk.offsets, 0),
                sizes=reordered(chunk.sizes, 1),
                find_block=partial(_reordered_block, chunk, ITEM_SIZES[self.dtype], axes),
            )
            for chunk in self.chunks
        ]
        return LazyTensor(self.key, self.dtype, reordered(self.shape, 1), chunks)

    def transposed(self) -> "LazyTensor":
        return self.with_axes(1, 0)

    def read(self) -> "np.ndarray":
        """Read the elements' bits, as unsigned integers: NumPy has no bfloat16, and copying needs none."""
        import numpy as np

        result = np.empty(self.shape, f"<u{ITEM_SIZES[self.dtype]}")
        for chunk in self.chunks:
            box = tuple(slice(offset, offset + size) for offset, size in zip(chunk.offsets, chunk.sizes, strict=True))
            _read_chunk(chunk, into=result[box])
        return result


def _block_from_chunks_start(chunk: Chunk, item_bytes: int) -> Block:
    """The part of a chunk's block that starts at the chunk's first element, with a stride for each of its axes."""
    data, strides = chunk.find_block()
    first_element = sum(offset * stride for offset, stride in zip(chunk.offsets_in_block, strides, strict=True))
    first_byte = first_element * item_bytes
    leading_axes = len(strides) - len(chunk.sizes)
    return Block(data.part(first_byte, data.size - first_byte), strides[leading_axes:])


def _reordered_block(chunk: Chunk, item_bytes: int, axes: Sequence[int | None]) -> Block:
    data, strides = _block_from_chunks_start(chunk, item_bytes)
    return Block(data, tuple(0 if axis is None else strides[axis] for axis in axes))


def _read_chunk(chunk: Chunk, into: "np.ndarray") -> None:
    import numpy as np

    data, strides = _block_from_chunks_start(chunk, into.itemsize)
    if into.flags.c_contiguous and strides == dense_strides(chunk.sizes):
        data.read_into(0, into.data.cast("B"))
        return
    # The elements lie differently in the file and in memory, so they go through a buffer, a band of the file at a time.
    byte_strides = [stride * into.itemsize for stride in strides]
    outer_axis = max(range(into.ndim), key=lambda axis: strides[axis] if into.shape[axis] > 1 else -1)
    band_length = max(1, _BAND_BYTES // max(1, byte_strides[outer_axis]))
    for start in range(0, into.shape[outer_axis], band_length):
        band = into[(slice(None),) * outer_axis + (slice(start, start + band_length),)]
        buffer = np.empty(span(band.shape, strides), into.dtype)
        data.read_into(start * byte_strides[outer_axis], buffer.data.cast("B"))
        band[...] = np.ndarray(band.shape, into.dtype, buffer, strides=byte_strides)


def stack(parts: Sequence[LazyTensor], axis: int) -> LazyTensor:
    """Join tensors of one shape along a new axis."""
    old_axes = range(len(parts[0].shape))
    return concatenate([part.with_axes(*old_axes[:axis], None, *old_axes[axis:]) for part in parts], axis)


def concatenate(parts: Sequence[LazyTensor], axis: int = 0) -> LazyTensor:
    """Join tensors along an axis that they have. The result takes the key of the first."""
    first = parts[0]
    chunks: list[Chunk] = []
    length = 0
    for part in parts:
        if not _can_join(first, part, axis):
            raise CheckpointError(
                f"The pieces of {first.key} do not fit together: {first.dtype} {list(first.shape)} and "
                f"{part.dtype} {list(part.shape)}. Check that all files come from one save."
            )
        chunks += [chunk._replace(offsets=_shifted(chunk.offsets, axis, by=length)) for chunk in part.chunks]
        length += part.shape[axis]
    shape = (*first.shape[:axis], length, *first.shape[axis + 1 :])
    return LazyTensor(first.key, first.dtype, shape, chunks)


def _can_join(first: LazyTensor, other: LazyTensor, axis: int) -> bool:
    if axis >= len(other.shape) or other.dtype != first.dtype:
        return False
    return _without_axis(other.shape, axis) == _without_axis(first.shape, axis)


def dense_tensor(key: str, dtype: str, shape: Shape, data: Blob) -> LazyTensor:
    """A tensor whose elements lie in row-major order at the start of `data`."""
    shape = checked_shape(key, shape)
    byte_count = math.prod(shape) * item_size(key, dtype)
    return strided_tensor(key, dtype, shape, Block(data.part(0, byte_count), dense_strides(shape)))


def zeros(dtype: str, shape: Shape) -> LazyTensor:
    """A tensor of zeros, which is stored nowhere."""

    def fill_with_zeros(offset: int, buffer: memoryview) -> None:
        buffer[:] = bytes(len(buffer))

    byte_count = math.prod(shape) * ITEM_SIZES[dtype]
    return dense_tensor("zeros", dtype, shape, Blob("zeros", byte_count, fill_with_zeros))


def strided_tensor(key: str, dtype: str, shape: Shape, block: Block) -> LazyTensor:
    """A tensor that is stored as one block."""
    only_chunk = Chunk.of_whole_block((0,) * len(shape), shape, lambda: block)
    return LazyTensor(key, dtype, shape, [only_chunk])


def chunked_tensor(key: str, dtype: str, shape: Shape, chunks: Sequence[Chunk]) -> LazyTensor:
    """A tensor from the chunks that a checkpoint lists for it. They are checked to cover it exactly once."""
    # Boxes tile a box if and only if their corners, signed by inclusion and exclusion, cancel to its corners.
    corners: Counter[Shape] = Counter()

    def count_corners(offsets: Shape, sizes: Shape, sign: int) -> None:
        for at_far_end in itertools.product((0, 1), repeat=len(shape)):  # For each axis, the near end or the far one.
            corner = tuple(offset + size * far for offset, size, far in zip(offsets, sizes, at_far_end, strict=True))
            corners[corner] += sign * (-1) ** sum(at_far_end)

    count_corners((0,) * len(shape), shape, sign=-1)
    for chunk in chunks:
        count_corners(chunk.offsets, chunk.sizes, sign=1)
    if any(corners.values()):
        raise CheckpointError(
            f"The chunks of {key} do not cover its shape {list(shape)} exactly: one is missing or they overlap. "
            "Copy the checkpoint again, or use an earlier save."
        )
    return LazyTensor(key, dtype, shape, chunks)


def checked_shape(key: str, sizes: Sequence[int]) -> Shape:
    """Make a shape from sizes that an untrusted file gave, and refuse one that no weight could have."""
    if not 1 <= len(sizes) <= _MAX_AXES or not all(type(size) is int and size > 0 for size in sizes):
        raise CheckpointError(
            f"{key} has a shape that no weight has. Check that this is a language model's checkpoint."
        )
    return tuple(sizes)


def item_size(key: str, dtype: str) -> int:
    """The bytes of one element of the tensor `key`. A dtype that cannot be converted is refused."""
    if dtype not in ITEM_SIZES:
        raise unsupported_dtype_error(key, dtype)
    return ITEM_SIZES[dtype]


def unsupported_dtype_error(key: str, dtype: str) -> UnsupportedError:
    kind = "FP8 or another quantized form" if "8" in dtype else "an unsupported type"
    return UnsupportedError(
        f"{key} is stored in {kind} ({dtype}); only {', '.join(ITEM_SIZES)} weights convert. "
        "Save the model with 16-bit weights, and serve it with `quantization: fp8` if you want FP8."
    )


def dense_strides(sizes: Shape) -> Shape:
    """The strides of a row-major array with no gaps."""
    return tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))


def span(sizes: Shape, strides: Shape) -> int:
    """How many stored elements lie from the first of a strided box to its last, gaps included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def _shifted(position: Shape, axis: int, by: int) -> Shape:
    return (*position[:axis], position[axis] + by, *position[axis + 1 :])


def _without_axis(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], *shape[axis + 1 :])
