"""Inference over HTTP: JSON with or without binary tensors after it, and the `generate` extension."""

from collections.abc import Sequence
from typing import Any

import orjson

from nemoserve.errors import ArgumentError
from nemoserve.protocol.triton.tensors import (
    InferRequest,
    TritonTensor,
    from_raw,
    from_values,
    malformed,
    require_few,
    to_raw,
)

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
_TEXT_INPUT, _TEXT_OUTPUT = "text_input", "text_output"
_GENERATE_SPELLINGS = {_TEXT_INPUT: "prompts", "stop_words": "stop_words_list", "bad_words": "bad_words_list"}


def split_body(body: bytes, json_length: str | None) -> tuple[bytes, memoryview]:
    """Its JSON, and the binary tensors after that."""
    if json_length is not None and not (json_length.isdecimal() and len(json_length) < 20):
        raise ArgumentError(f"{JSON_LENGTH_HEADER} must be the length in bytes of the JSON that starts the body.")
    if (length := int(json_length or 0) or len(body)) > len(body):
        raise ArgumentError(f"{JSON_LENGTH_HEADER} is {length}, but the body has {len(body)} bytes.")
    return body[:length], memoryview(body)[length:]


def read_infer(document: dict[str, Any], rest: memoryview) -> InferRequest:
    inputs = []
    for entry in _entries(document, "inputs"):
        name = _field(entry, "name", str)
        head = name, _field(entry, "datatype", str), _field(entry, "shape", list)
        parameters = _field(entry, "parameters", dict)
        if "shared_memory_region" in parameters:
            raise malformed(name, "is in shared memory, which is not supported. Send its data")
        if (size := parameters.get("binary_data_size")) is None:
            inputs.append(from_values(*head, _flattened(_field(entry, "data", list))))
        elif type(size) is int and 0 <= size <= len(rest):
            inputs.append(from_raw(*head, rest[:size]))
            rest = rest[size:]
        else:
            raise malformed(name, f"has a binary_data_size that does not fit the {len(rest)} bytes left of the body")
    if rest:
        raise ArgumentError(f"The last {len(rest)} bytes of the body belong to no input. Check each binary_data_size.")
    outputs = {_field(each, "name", str): _field(each, "parameters", dict) for each in _entries(document, "outputs")}
    return InferRequest(inputs, outputs, _field(document, "parameters", dict), _field(document, "id", str))


def infer_reply(
    request: InferRequest, model: str, version: int, tensors: Sequence[TritonTensor]
) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if tensors follow that."""
    entries: list[dict[str, Any]] = []
    raws = []
    for tensor in tensors:
        entries.append({"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape})
        if request.outputs.get(tensor.name, {}).get("binary_data", request.parameters.get("binary_data_output")):
            raws.append(to_raw(tensor))
            entries[-1]["parameters"] = {"binary_data_size": len(raws[-1])}
        else:
            entries[-1]["data"] = [value.decode() for value in tensor.values]
    text = orjson.dumps(_identity(request, model, version) | {"outputs": entries})
    return b"".join([text, *raws]), len(text) if raws else None


def read_generate(document: dict[str, Any]) -> InferRequest:
    given = [*_field(document, "parameters", dict).items(), *document.items()]
    parameters: dict[str, Any] = {}
    for key, value in given:
        if key not in ("id", "parameters") and parameters.setdefault(_GENERATE_SPELLINGS.get(key, key), value) != value:
            raise malformed(key, "is given twice")
    return InferRequest([], {}, parameters, _field(document, "id", str))


def generate_reply(request: InferRequest, model: str, version: int, tensors: Sequence[TritonTensor]) -> bytes:
    texts = {tensor.name: [value.decode() for value in tensor.values] for tensor in tensors}
    fields = {name: values[0] if len(values) == 1 else values for name, values in texts.items()}
    return orjson.dumps(_identity(request, model, version) | {_TEXT_OUTPUT: fields["outputs"]} | fields)


def _identity(request: InferRequest, model: str, version: int) -> dict[str, Any]:
    return {"model_name": model, "model_version": str(version)} | ({"id": request.id} if request.id else {})


def _field(document: dict[str, Any], key: str, kind: type) -> Any:
    """One that is left out counts as empty."""
    if (value := document.get(key)) is not None and type(value) is not kind:
        names: dict[type, str] = {str: "a string", list: "an array", dict: "an object"}
        raise ArgumentError(f"`{key}` must be {names[kind]}.")
    return value or kind()


def _entries(document: dict[str, Any], key: str) -> list[dict[str, Any]]:
    require_few(entries := _field(document, key, list))
    if not all(isinstance(entry, dict) for entry in entries):
        raise ArgumentError(f"`{key}` must be an array of objects.")
    return list(entries)


def _flattened(data: list[Any]) -> list[Any]:
    while data and all(type(each) is list for each in data):
        data = [value for each in data for value in each]
    return data
