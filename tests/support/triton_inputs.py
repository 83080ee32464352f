"""Build the inputs of a request for NVIDIA's tritonclient from plain values, and read the texts of its replies."""

import numpy as np
from tritonclient.utils import np_to_triton_dtype


def array_of(value):
    """Make a two-dimensional array. A flat list becomes a column, as NeMo's clients send one value for each prompt."""
    if isinstance(value, np.ndarray):
        return value
    array = np.array(value if isinstance(value, list) else [value])
    if np.issubdtype(array.dtype, np.str_):
        array = np.char.encode(array, "utf-8").astype(object)
    elif np.issubdtype(array.dtype, np.floating):
        array = array.astype(np.float32)
    return array.reshape(len(array), -1)


def inputs_for(client_module, binary=True, **values):
    """Make an input of each keyword. `client_module` is `tritonclient.http` or `tritonclient.grpc`."""
    inputs = []
    for name, value in values.items():
        array = array_of(value)
        tensor = client_module.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
        if binary:
            tensor.set_data_from_numpy(array)
        else:  # Only the HTTP client has this choice.
            tensor.set_data_from_numpy(array, binary_data=False)
        inputs.append(tensor)
    return inputs


def texts(array):
    """Return the first column of an output as strings."""
    return [text.decode() if isinstance(text, bytes) else text for text in array[:, 0].tolist()]
