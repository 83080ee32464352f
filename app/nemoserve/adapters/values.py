"""An adapter's numbers must be finite in the engine. A NaN there reaches the requests that share its batch."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from nemoserve.adapters.lora import Lora
from nemoserve.checkpoint.weights.tensors import LazyTensor
from nemoserve.conversion.streaming import number_type, values_of
from nemoserve.errors import UnsupportedError

_READERS = 8  # An adapter is many small tensors, so in an object store the round trips are what takes time.


def require_finite(lora: Lora, dtype: str) -> None:
    """vLLM casts both matrices to `dtype`, and then multiplies the second by the adapter's scale in place."""
    scaled = [(tensor, scale) for a, b in lora.stored for tensor, scale in ((a, 1.0), (b, lora.scale))]
    with ThreadPoolExecutor(_READERS) as pool:
        peaks = list(pool.map(_largest_magnitude, [tensor for tensor, _ in scaled]))
    for (tensor, scale), peak in zip(scaled, peaks, strict=True):
        if not math.isfinite(peak):
            raise UnsupportedError(
                f"{tensor.key} holds {'a NaN' if math.isnan(peak) else 'an infinity'}, so the training probably "
                "diverged. Use an earlier save of the adapter."
            )
        if _overflows(peak, scale, dtype):
            when_scaled = "" if _overflows(peak, 1.0, dtype) else f" once it is scaled by alpha / rank = {scale:g}"
            wider = ", or set `dtype` to bfloat16 or float32" if dtype == "float16" else ""
            raise UnsupportedError(
                f"{tensor.key} holds a value of size {peak:g}, which is too large for {dtype}{when_scaled}. "
                f"Use an earlier save of the adapter{wider}."
            )


def _largest_magnitude(tensor: LazyTensor) -> float:
    """NaN if there is one."""
    return float(np.abs(values_of(tensor)).max())


def _overflows(value: float, scale: float, dtype: str) -> bool:
    def rounded(number: np.ndarray) -> np.ndarray:
        return number.astype(number_type(dtype)).astype(np.float32)

    with np.errstate(over="ignore", invalid="ignore"):
        return not np.isfinite(rounded(rounded(np.array([value])) * np.float32(scale))).all()
