"""Megatron's weights with an adapter folded in. The sums are made row by row, as the tensors are read.

This is for the adapters that can only be merged. The family's table then treats a sum as it would the weight itself.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from nemoserve.adapters.lora import WeightUpdate
from nemoserve.checkpoint.weights.inventory import Inventory
from nemoserve.checkpoint.weights.tensors import ITEM_SIZES, LazyTensor, dense_tensor
from nemoserve.conversion.streaming import read_as_float32
from nemoserve.errors import UnsupportedError
from nemoserve.storage.blobs import Blob

_BAND_ELEMENTS = 2**20
# Megatron adds this module's bias before DoRA rescales the output. It adds the others' afterwards.
_BIAS_IS_RESCALED = ".linear_qkv"

_RowsOf = Callable[[int, int], np.ndarray]


def with_updates(inventory: Inventory, updates: Mapping[str, WeightUpdate]) -> Inventory:
    """Return the inventory with each updated module's weight replaced by the sum. `updates` go by Megatron's names."""
    tensors = dict(inventory.tensors)
    for module, update in updates.items():
        weight = tensors.get(f"{module}.weight")
        if weight is None:
            raise UnsupportedError(
                f"{update.pair.a.key} adapts a weight that the checkpoint stores in pieces, which cannot be merged "
                "with DoRA. Merge it where it was trained."
            )
        tensors[f"{module}.weight"] = _computed(weight, partial(_merged_rows, weight, update), update)
        bias = tensors.get(f"{module}.bias")
        if bias and update.magnitudes and module.endswith(_BIAS_IS_RESCALED):
            tensors[f"{module}.bias"] = _computed(bias, partial(_rescaled_bias, bias, weight, update), update)
    return replace(inventory, tensors=tensors)


def _summed_rows(weight: LazyTensor, update: WeightUpdate, start: int, stop: int) -> np.ndarray:
    # In 64 bits, so that the result does not depend on the order in which a BLAS sums.
    a = read_as_float32(update.pair.a).astype(np.float64)
    b = read_as_float32(update.pair.b.rows(start, stop)).astype(np.float64)
    summed: np.ndarray = read_as_float32(weight.rows(start, stop)) + update.scale * (b @ a)
    return summed


def _row_factors(summed: np.ndarray, magnitudes: LazyTensor, start: int, stop: int) -> np.ndarray:
    """What DoRA multiplies each row by, so that it has the length that was trained."""
    factors: np.ndarray = read_as_float32(magnitudes.rows(start, stop)) / np.linalg.norm(summed, axis=1)
    return factors


def _merged_rows(weight: LazyTensor, update: WeightUpdate, start: int, stop: int) -> np.ndarray:
    summed = _summed_rows(weight, update, start, stop)
    if update.magnitudes:
        summed *= _row_factors(summed, update.magnitudes, start, stop)[:, None]
    return summed


def _rescaled_bias(bias: LazyTensor, weight: LazyTensor, update: WeightUpdate, start: int, stop: int) -> np.ndarray:
    assert update.magnitudes is not None
    values = read_as_float32(bias.rows(start, stop))
    band_rows = max(1, _BAND_ELEMENTS // weight.shape[1])
    for first in range(start, stop, band_rows):
        last = min(first + band_rows, stop)
        summed = _summed_rows(weight, update, first, last)
        values[first - start : last - start] *= _row_factors(summed, update.magnitudes, first, last)
    return values


def _computed(original: LazyTensor, rows_of: _RowsOf, update: WeightUpdate) -> LazyTensor:
    """A float32 tensor of the original's shape, whose rows are computed whenever they are read."""
    row_bytes = math.prod(original.shape[1:]) * ITEM_SIZES["float32"]

    def read_at(offset: int, buffer: memoryview) -> None:
        start, bytes_before = divmod(offset, row_bytes)
        stop = math.ceil((offset + len(buffer)) / row_bytes)
        with np.errstate(all="ignore"):
            values = rows_of(start, stop).astype(np.float32)
        if not np.isfinite(values).all():
            raise UnsupportedError(
                f"Merging {update.pair.b.key} leaves {original.key} with values that are not finite. "
                "Use an earlier save of the adapter."
            )
        buffer[:] = values.data.cast("B")[bytes_before : bytes_before + len(buffer)]

    data = Blob(original.key, original.shape[0] * row_bytes, read_at)
    return dense_tensor(original.key, "float32", original.shape, data)
