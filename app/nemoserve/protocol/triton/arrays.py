"""Tensors as NumPy arrays, which is how PyTriton hands them to a model in its own process and takes them back."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nemoserve.protocol.triton.schema import INPUTS
from nemoserve.protocol.triton.tensors import InferRequest, TritonTensor, encode_strings

_NUMPY_TYPES = {"BYTES": bytes, "INT64": np.int64, "FP32": np.float32, "BOOL": np.bool_}


class TensorSpec(NamedTuple):
    """Describes an input or an output to PyTriton. It has all the fields that PyTriton reads of its own `Tensor`."""

    name: str
    shape: tuple[int, ...]
    dtype: type
    optional: bool


def specs(datatypes: Mapping[str, str]) -> tuple[TensorSpec, ...]:
    """Describe `schema.INPUTS` or `schema.OUTPUTS` to PyTriton."""
    return tuple(
        TensorSpec(name, (-1,), _NUMPY_TYPES[datatype], optional=name in INPUTS and name != "prompts")
        for name, datatype in datatypes.items()
    )


def read_arrays(arrays: Mapping[str, object]) -> InferRequest:
    """Make a request of arrays by their input's name. Names and types are checked later, as it is read into rows."""
    return InferRequest([_to_tensor(name, np.asarray(array)) for name, array in arrays.items()])


def _to_tensor(name: str, array: np.ndarray) -> TritonTensor:
    values = encode_strings(array.reshape(-1).tolist())
    return TritonTensor(name, INPUTS.get(name, ""), array.shape, values)


def to_arrays(tensors: Sequence[TritonTensor]) -> dict[str, np.ndarray]:
    """Turn output tensors, which all hold strings, into arrays by their name."""
    return {tensor.name: np.array(tensor.values, np.bytes_).reshape(tensor.shape) for tensor in tensors}
