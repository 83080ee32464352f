"""Tensors as PyTriton hands them to a model and takes them back: NumPy arrays."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nemoserve.protocol.triton.schema import INPUTS
from nemoserve.protocol.triton.tensors import InferRequest, TritonTensor

_NUMPY_TYPES = {"BYTES": bytes, "INT64": np.int64, "FP32": np.float32, "BOOL": np.bool_}


class TensorSpec(NamedTuple):
    """All that PyTriton reads of its own `TritonTensor`."""

    name: str
    shape: tuple[int, ...]
    dtype: type
    optional: bool


def specs(tensors: Mapping[str, str]) -> tuple[TensorSpec, ...]:
    return tuple(
        TensorSpec(name, (-1,), _NUMPY_TYPES[datatype], optional=name in INPUTS and name != "prompts")
        for name, datatype in tensors.items()
    )


def read_arrays(arrays: Mapping[str, Any]) -> InferRequest:
    def tensor(name: str, array: np.ndarray) -> TritonTensor:
        values = [each.encode() if isinstance(each, str) else each for each in array.reshape(-1).tolist()]
        return TritonTensor(name, INPUTS.get(name, ""), array.shape, values)

    return InferRequest([tensor(name, np.asarray(array)) for name, array in arrays.items()])


def to_arrays(tensors: Sequence[TritonTensor]) -> dict[str, np.ndarray]:
    return {tensor.name: np.array(tensor.values, np.bytes_).reshape(tensor.shape) for tensor in tensors}
