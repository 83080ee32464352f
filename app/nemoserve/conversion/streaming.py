"""Produce the bytes of a plan's tensors in order, a slice of rows at a time, while the next slices are being read.

This is why a conversion needs little memory, however large the model is.
"""

import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from nemoserve.checkpoint.weights.tensors import ITEM_SIZES, LazyTensor
from nemoserve.conversion.mapping import LoraUpdate, TargetTensor
from nemoserve.conversion.plan import ConversionPlan
from nemoserve.errors import CheckpointError, UnsupportedError

# Local slices stay in the processor's cache between read, hash and write.
_LOCAL_SLICE_BYTES = 4 * 2**20
_LOCAL_READERS = 2
# Remote ones must outweigh a round trip.
_REMOTE_SLICE_BYTES = 4 * 2**20
_REMOTE_READERS = 24
# Each slice of a transposed matrix takes a pass over all of its source.
_TRANSPOSED_SLICE_BYTES = 16 * 2**20
# All of them are set in a NaN and in an infinity, and in no other value.
_EXPONENT_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F80_0000}


class TensorSlice(NamedTuple):
    """The bytes of some consecutive rows of an output tensor."""

    target: TargetTensor
    data: memoryview


def stream_weights(plan: ConversionPlan) -> Generator[TensorSlice, None, None]:
    """Yield every slice of every tensor of the plan. Close the generator to stop its reading threads."""
    require_equal_copies(plan)
    yield from stream_targets(plan.weights.targets, plan.remote)


def require_equal_copies(plan: ConversionPlan) -> None:
    """Check each tensor that the plan drops as a copy of another."""
    for copy, original in plan.weights.must_be_equal:
        if not _have_equal_values(copy, original, plan.remote):
            raise CheckpointError(
                f"The training config ties the output layer to the embedding, but {copy.key} differs from it. "
                "If they were not tied, use `--set share_embeddings_and_output_weights=false`."
            )


def take_tensor(slices: Iterator[TensorSlice], target: TargetTensor) -> Iterator[memoryview]:
    """Take the slices of `target`, and no more, from a stream in which that tensor comes next."""
    bytes_left = target.nbytes
    while bytes_left > 0:
        data = next(slices).data
        bytes_left -= len(data)
        yield data


def _have_equal_values(first: LazyTensor, second: LazyTensor, remote: bool) -> bool:
    first_slices = stream_targets([TargetTensor(first.key, first, "float32")], remote)
    second_slices = stream_targets([TargetTensor(second.key, second, "float32")], remote)
    pairs = zip(first_slices, second_slices, strict=True)
    return all(left.data.tobytes() == right.data.tobytes() for left, right in pairs)


def stream_targets(targets: Iterable[TargetTensor], remote: bool) -> Generator[TensorSlice, None, None]:
    slice_bytes = _REMOTE_SLICE_BYTES if remote else _LOCAL_SLICE_BYTES
    readers = _REMOTE_READERS if remote else _LOCAL_READERS
    read_ahead: deque[Future[TensorSlice]] = deque()
    with ThreadPoolExecutor(readers) as pool:
        for target in targets:
            row_count = target.shape[0]
            row_bytes = math.prod(target.shape[1:]) * ITEM_SIZES[target.dtype]
            rows_per_slice = max(1, (_TRANSPOSED_SLICE_BYTES if target.is_transposed else slice_bytes) // row_bytes)
            for start in range(0, row_count, rows_per_slice):
                stop = min(start + rows_per_slice, row_count)
                read_ahead.append(pool.submit(_read_slice, target, start, stop))
                if len(read_ahead) > readers + 1:
                    yield read_ahead.popleft().result()
        while read_ahead:
            yield read_ahead.popleft().result()


def _read_slice(target: TargetTensor, start: int, stop: int) -> TensorSlice:
    rows = target.source if target.row_weights else target.source.rows(start, stop)
    needs_arithmetic = target.row_weights or target.shift or target.update or target.divisor != 1
    if needs_arithmetic or target.dtype != rows.dtype:
        values = _apply_arithmetic(target, read_as_float32(rows), start, stop)
        elements = _cast(target, values)
    else:
        elements = rows.read()
    if target.must_be_finite and not _is_finite(elements, target.dtype):
        raise CheckpointError(f"{target.source.key} holds a NaN or an infinity, so training may have diverged.")
    return TensorSlice(target, elements.reshape(-1).view(np.uint8).data)


def _is_finite(elements: np.ndarray, dtype: str) -> bool:
    """It reads the exponent's bits, since NumPy's own test is slow for floats of 16 bits."""
    if dtype not in _EXPONENT_BITS:
        return True
    mask = _EXPONENT_BITS[dtype]
    bits = elements.reshape(-1).view(f"u{ITEM_SIZES[dtype]}")
    return bool((bits & mask).max() != mask)


def _apply_arithmetic(target: TargetTensor, values: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Turn the source's rows from `start` to `stop` into the target's, in float32. It may overwrite `values`."""
    if target.row_weights:  # In 64 bits, so that the result does not depend on the order in which a BLAS sums.
        values = (np.array([target.row_weights], np.float64) @ values).astype(np.float32)
    if target.shift:
        values += target.shift
    if target.update:
        values = _add_lora_update(values, target.update, start, stop)
    if target.divisor != 1:
        values /= target.divisor
    return values


def _add_lora_update(values: np.ndarray, update: LoraUpdate, start: int, stop: int) -> np.ndarray:
    # In 64 bits, so that the result does not depend on the order in which a BLAS sums.
    a = read_as_float32(update.a).astype(np.float64)
    b = read_as_float32(update.b.rows(start, stop)).astype(np.float64)
    with np.errstate(over="ignore"):
        merged: np.ndarray = values + update.scale * (b @ a)
        return merged.astype(np.float32)


def _cast(target: TargetTensor, values: np.ndarray) -> np.ndarray:
    """Round float32 values to the target's dtype, and refuse those that it cannot hold."""
    with np.errstate(over="ignore"):
        elements = values.astype(numpy_dtype(target.dtype))
    if target.dtype == "float16":
        overflowed = np.isinf(elements) & np.isfinite(values)
        if overflowed.any():
            raise UnsupportedError(f"{target.source.key} has values too large for float16. Use bfloat16 or float32.")
    if target.update and not np.isfinite(elements).all():
        raise UnsupportedError(
            f"Merging {target.update.b.key} leaves {target.name} with values that are not finite in "
            f"{target.dtype}. Use an earlier save of the adapter."
        )
    return elements


def read_as_float32(tensor: LazyTensor) -> np.ndarray:
    """Read a tensor's values into a new array."""
    return np.array(tensor.read().view(numpy_dtype(tensor.dtype)), np.float32)


def numpy_dtype(name: str) -> np.dtype:
    """NumPy's dtype of this name. NumPy has no bfloat16 of its own."""
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes  # It takes a second to import, which a plain copy does without.

    bfloat16: np.dtype = np.dtype(ml_dtypes.bfloat16)
    return bfloat16
