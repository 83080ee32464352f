"""Check that an adapter's numbers stay finite in the engine. A NaN there reaches the requests that share its batch."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from nemoserve.adapters.lora import Lora
from nemoserve.adapters.virtual_tokens import VirtualTokens
from nemoserve.checkpoint.weights.tensors import LazyTensor
from nemoserve.conversion.streaming import numpy_dtype, read_as_float32
from nemoserve.errors import UnsupportedError

_READERS = 8  # An adapter is many small tensors, so in an object store the round trips are what takes time.


def require_finite(adapter: Lora | VirtualTokens, dtype: str) -> None:
    """Refuse an adapter that holds a NaN or an infinity, or would once vLLM has loaded it.

    vLLM casts both matrices to `dtype`, and then multiplies the second by the adapter's scale in place.
    """
    if isinstance(adapter, VirtualTokens):
        _require_in_range(adapter.table.key, _largest_magnitude(adapter.table), 1.0, dtype)
        return
    tensors: list[LazyTensor] = []
    scales: list[float] = []
    for pair in adapter.source_pairs:
        tensors += [pair.a, pair.b]
        scales += [1.0, adapter.scale]
    with ThreadPoolExecutor(_READERS) as pool:
        magnitudes = list(pool.map(_largest_magnitude, tensors))
    for tensor, magnitude, scale in zip(tensors, magnitudes, scales, strict=True):
        _require_in_range(tensor.key, magnitude, scale, dtype)


def _largest_magnitude(tensor: LazyTensor) -> float:
    """The largest absolute value in the tensor, or NaN if it holds one."""
    return float(np.abs(read_as_float32(tensor)).max())


def _require_in_range(key: str, magnitude: float, scale: float, dtype: str) -> None:
    if not math.isfinite(magnitude):
        bad_value = "a NaN" if math.isnan(magnitude) else "an infinity"
        raise UnsupportedError(
            f"{key} holds {bad_value}, so the training probably diverged. Use an earlier save of the adapter."
        )
    if _overflows(magnitude, scale, dtype):
        when_scaled = "" if _overflows(magnitude, 1.0, dtype) else f" once it is scaled by alpha / rank = {scale:g}"
        other_remedy = ", or set `dtype` to bfloat16 or float32" if dtype == "float16" else ""
        raise UnsupportedError(
            f"{key} holds a value of size {magnitude:g}, which is too large for {dtype}{when_scaled}. "
            f"Use an earlier save of the adapter{other_remedy}."
        )


def _overflows(value: float, scale: float, dtype: str) -> bool:
    """Round as vLLM does: once when it loads the value, and once more when it has scaled it."""
    with np.errstate(over="ignore", invalid="ignore"):
        loaded = _round_to(dtype, np.array([value]))
        scaled = _round_to(dtype, loaded * np.float32(scale))
    return not np.isfinite(scaled).all()


def _round_to(dtype: str, values: np.ndarray) -> np.ndarray:
    return values.astype(numpy_dtype(dtype)).astype(np.float32)
