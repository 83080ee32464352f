"""Requests as NVIDIA's tritonclient builds them."""

import numpy as np
from tritonclient.utils import np_to_triton_dtype


def array_of(value):
    """A flat list is a column, as NeMo's clients send one value for each prompt."""
    if isinstance(value, np.ndarray):
        return value
    array = np.array(value if isinstance(value, list) else [value])
    if array.dtype.kind == "U":
        array = np.char.encode(array, "utf-8").astype(object)
    return (array.astype(np.float32) if array.dtype.kind == "f" else array).reshape(len(array), -1)


def inputs_for(client_module, binary=True, **values):
    inputs = []
    for name, value in values.items():
        array = array_of(value)
        inputs.append(client_module.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array, **{} if binary else {"binary_data": False})
    return inputs


def texts(array):
    return [each.decode() if isinstance(each, bytes) else each for each in array[:, 0].tolist()]
