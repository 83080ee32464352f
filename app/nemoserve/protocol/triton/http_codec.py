"""Read and write Triton's inference bodies for HTTP.

The `infer` route takes JSON that describes tensors, whose data is in that JSON or follows it as raw bytes. The
`generate` route takes plain JSON, with a key for each input.
"""

from collections.abc import Sequence
from typing import TypeVar, cast

import orjson

from nemoserve.errors import ArgumentError
from nemoserve.json_types import JsonObject
from nemoserve.protocol.triton.tensors import (
    InferRequest,
    TritonTensor,
    byte_strings,
    from_raw,
    from_values,
    malformed,
    require_few_tensors,
    to_raw,
)

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
_MAX_LENGTH_DIGITS = 19
# The keys of a `generate` request that have another name as inputs.
_INPUT_BY_GENERATE_KEY = {"text_input": "prompts", "stop_words": "stop_words_list", "bad_words": "bad_words_list"}
_JSON_TYPE_NAMES: dict[type, str] = {str: "a string", list: "an array", dict: "an object"}

_FieldT = TypeVar("_FieldT")


def split_body(body: bytes, json_length: str | None) -> tuple[bytes, memoryview]:
    """Split a body into its JSON and the binary tensors after that. `json_length` is the JSON_LENGTH_HEADER."""
    length = 0
    if json_length is not None:
        if not json_length.isdecimal() or len(json_length) > _MAX_LENGTH_DIGITS:
            raise ArgumentError(f"{JSON_LENGTH_HEADER} must be the length in bytes of the JSON that starts the body.")
        length = int(json_length)
    if length == 0:  # The body is all JSON.
        length = len(body)
    if length > len(body):
        raise ArgumentError(f"{JSON_LENGTH_HEADER} is {length}, but the body has {len(body)} bytes.")
    return body[:length], memoryview(body)[length:]


def read_infer(document: JsonObject, binary_data: memoryview) -> InferRequest:
    """Read an `infer` request from its parsed JSON and the bytes that followed that."""
    inputs = []
    unread = binary_data
    for entry in _tensor_entries(document, "inputs"):
        tensor, bytes_read = _read_input(entry, unread)
        inputs.append(tensor)
        unread = unread[bytes_read:]
    if unread:
        raise ArgumentError(
            f"The last {len(unread)} bytes of the body belong to no input. Check each binary_data_size."
        )
    outputs = {
        _field(entry, "name", str): _field(entry, "parameters", dict) for entry in _tensor_entries(document, "outputs")
    }
    return InferRequest(inputs, outputs, _field(document, "parameters", dict), _field(document, "id", str))


def _read_input(entry: JsonObject, unread: memoryview) -> tuple[TritonTensor, int]:
    """Return one input, and the number of bytes that it takes from the start of `unread`."""
    name = _field(entry, "name", str)
    datatype = _field(entry, "datatype", str)
    shape = _field(entry, "shape", list)
    parameters = _field(entry, "parameters", dict)
    if "shared_memory_region" in parameters:
        raise malformed(name, "is in shared memory, which is not supported. Send its data")
    size = parameters.get("binary_data_size")
    if size is None:
        return from_values(name, datatype, shape, _flatten(_field(entry, "data", list))), 0
    if type(size) is not int or not 0 <= size <= len(unread):
        raise malformed(name, f"has a binary_data_size that does not fit the {len(unread)} bytes left of the body")
    return from_raw(name, datatype, shape, unread[:size]), size


def infer_reply(
    request: InferRequest, model: str, version: int, tensors: Sequence[TritonTensor]
) -> tuple[bytes, int | None]:
    """Return the body of the reply to `infer`, and the length of its JSON if binary tensors follow that."""
    binary_by_default = request.parameters.get("binary_data_output")
    entries = []
    binary_tensors = []
    for tensor in tensors:
        entry: JsonObject = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}
        output_parameters = request.outputs.get(tensor.name, {})
        if output_parameters.get("binary_data", binary_by_default):
            raw = to_raw(tensor)
            binary_tensors.append(raw)
            entry["parameters"] = {"binary_data_size": len(raw)}
        else:
            entry["data"] = _decode(tensor)
        entries.append(entry)
    json_text = orjson.dumps(_reply_header(request, model, version) | {"outputs": entries})
    if not binary_tensors:
        return json_text, None
    return b"".join([json_text, *binary_tensors]), len(json_text)


def read_generate(document: JsonObject) -> InferRequest:
    """Read a `generate` request. Its inputs may stand at the top or under `parameters`, and all become parameters."""
    parameters: JsonObject = {}
    for key, value in [*_field(document, "parameters", dict).items(), *document.items()]:
        if key in ("id", "parameters"):
            continue
        name = _INPUT_BY_GENERATE_KEY.get(key, key)
        first_value = parameters.setdefault(name, value)
        if first_value != value:
            raise malformed(key, "is given twice")
    return InferRequest(inputs=[], parameters=parameters, id=_field(document, "id", str))


def generate_reply(request: InferRequest, model: str, version: int, tensors: Sequence[TritonTensor]) -> bytes:
    """Return the JSON of the reply to `generate`. An output of one string is written as such, and not as a list."""
    outputs = {}
    for tensor in tensors:
        texts = _decode(tensor)
        outputs[tensor.name] = texts[0] if len(texts) == 1 else texts
    return orjson.dumps(_reply_header(request, model, version) | {"text_output": outputs["outputs"]} | outputs)


def _reply_header(request: InferRequest, model: str, version: int) -> JsonObject:
    """Return the keys that every reply starts with."""
    header = {"model_name": model, "model_version": str(version)}
    if request.id:
        header["id"] = request.id
    return header


def _decode(tensor: TritonTensor) -> list[str]:
    return [value.decode() for value in byte_strings(tensor)]


def _field(document: JsonObject, key: str, expected_type: type[_FieldT]) -> _FieldT:
    """Return a field after checking its type. One that is left out or null counts as empty."""
    value = document.get(key)
    if value is None:
        return expected_type()
    if type(value) is not expected_type:
        raise ArgumentError(f"`{key}` must be {_JSON_TYPE_NAMES[expected_type]}.")
    return value


def _tensor_entries(document: JsonObject, key: str) -> list[JsonObject]:
    """Return the objects under `inputs` or `outputs`."""
    entries = _field(document, key, list)
    require_few_tensors(entries)
    if not all(isinstance(entry, dict) for entry in entries):
        raise ArgumentError(f"`{key}` must be an array of objects.")
    return entries


def _flatten(data: list[object]) -> list[object]:
    """A tensor's `data` may be nested as its shape is, or be flat already."""
    while data and all(type(item) is list for item in data):
        data = [value for inner_list in cast("list[list[object]]", data) for value in inner_list]
    return data
