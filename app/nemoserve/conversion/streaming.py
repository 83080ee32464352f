"""The bytes of the output tensors, in order, a slice at a time, with the next slices already being read."""

import math
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from nemoserve.checkpoint.weights.tensors import ITEM_SIZES, LazyTensor
from nemoserve.conversion.mapping import TargetTensor
from nemoserve.conversion.plan import ConversionPlan
from nemoserve.errors import CheckpointError, UnsupportedError

# Local slices stay in the processor's cache between read, hash and write. Remote ones must outweigh a round trip.
_LOCAL_SLICE_BYTES, _LOCAL_READERS = 4 * 2**20, 2
_REMOTE_SLICE_BYTES, _REMOTE_READERS = 8 * 2**20, 8

Slices = Generator[tuple[TargetTensor, memoryview], None, None]


def stream_weights(plan: ConversionPlan) -> Slices:
    for copy, original in plan.weights.must_be_equal:
        streams = (_stream([TargetTensor(tensor.key, tensor, "float32")], plan.remote) for tensor in (copy, original))
        if any(left.tobytes() != right.tobytes() for (_, left), (_, right) in zip(*streams, strict=True)):
            raise CheckpointError(
                f"The training config ties the output layer to the embedding, but {copy.key} differs from it. "
                "If they were not tied, use `--set share_embeddings_and_output_weights=false`."
            )
    yield from _stream(plan.weights.targets, plan.remote)


def _stream(targets: Iterable[TargetTensor], remote: bool) -> Slices:
    slice_bytes, readers = (_REMOTE_SLICE_BYTES, _REMOTE_READERS) if remote else (_LOCAL_SLICE_BYTES, _LOCAL_READERS)
    ahead: deque[Future[tuple[TargetTensor, memoryview]]] = deque()
    with ThreadPoolExecutor(readers) as pool:
        for target in targets:
            rows = target.shape[0]
            step = max(1, slice_bytes // (math.prod(target.shape[1:]) * ITEM_SIZES[target.dtype]))
            for start in range(0, rows, step):
                ahead.append(pool.submit(_slice, target, start, min(start + step, rows)))
                if len(ahead) > readers + 1:
                    yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def _slice(target: TargetTensor, start: int, stop: int) -> tuple[TargetTensor, memoryview]:
    rows = target.source.rows(start, stop)
    if not (target.shift or target.update or target.divisor != 1 or target.dtype != rows.dtype):
        elements = rows.read()
    else:
        values = values_of(rows)
        if target.shift:
            values += target.shift
        if target.update:
            # In 64 bits, so that the result does not depend on the order in which a BLAS sums.
            a, b = (values_of(each).astype(np.float64) for each in (target.update.a, target.update.b.rows(start, stop)))
            with np.errstate(over="ignore"):
                values = (values + target.update.scale * (b @ a)).astype(np.float32)
        if target.divisor != 1:
            values /= target.divisor
        with np.errstate(over="ignore"):
            elements = values.astype(number_type(target.dtype))
        if target.dtype == "float16" and (np.isinf(elements) & np.isfinite(values)).any():
            raise UnsupportedError(f"{target.source.key} has values too large for float16. Use bfloat16 or float32.")
        if target.update and not np.isfinite(elements).all():
            raise UnsupportedError(
                f"Merging {target.update.b.key} leaves {target.name} with values that are not finite in "
                f"{target.dtype}. Use an earlier save of the adapter."
            )
    return target, elements.reshape(-1).view(np.uint8).data


def values_of(tensor: LazyTensor) -> np.ndarray:
    return np.array(tensor.read().view(number_type(tensor.dtype)), np.float32)


def number_type(dtype: str) -> Any:
    if dtype != "bfloat16":
        return np.dtype(dtype)
    import ml_dtypes  # A second to import, which a plain copy does without.

    return ml_dtypes.bfloat16
