"""Read and write Triton's inference messages for gRPC.

The message classes are tritonclient's. Classes of our own would clash with those by name.
"""

from collections.abc import Mapping, Sequence

from tritonclient.grpc import service_pb2

from nemoserve.errors import ArgumentError
from nemoserve.json_types import JsonObject
from nemoserve.protocol.triton.tensors import (
    InferRequest,
    TritonTensor,
    from_raw,
    from_values,
    malformed,
    require_few_tensors,
    to_raw,
)


def read_infer(message: service_pb2.ModelInferRequest) -> InferRequest:
    """Read a request. Its inputs have their data either all in `raw_input_contents`, or each in its own `contents`."""
    require_few_tensors(message.inputs)
    require_few_tensors(message.outputs)
    raw_contents = message.raw_input_contents
    if raw_contents and len(raw_contents) != len(message.inputs):
        raise ArgumentError(f"raw_input_contents has {len(raw_contents)} entries for {len(message.inputs)} inputs.")
    inputs = []
    for index, entry in enumerate(message.inputs):
        raw = raw_contents[index] if raw_contents else None
        inputs.append(_read_input(entry, raw))
    outputs = {entry.name: _read_parameters(entry.parameters) for entry in message.outputs}
    return InferRequest(inputs, outputs, _read_parameters(message.parameters), message.id)


def _read_input(entry: service_pb2.ModelInferRequest.InferInputTensor, raw: bytes | None) -> TritonTensor:
    if "shared_memory_region" in entry.parameters:
        raise malformed(entry.name, "is in shared memory, which is not supported. Send its data")
    # `contents` has a list for each datatype, and `ListFields` gives those that are not empty.
    filled_lists = [values for _, values in entry.contents.ListFields()]
    if len(filled_lists) > 1 or (filled_lists and raw is not None):
        raise malformed(entry.name, "has its data in two places")
    if raw is not None:
        return from_raw(entry.name, entry.datatype, entry.shape, raw)
    values = filled_lists[0] if filled_lists else []
    return from_values(entry.name, entry.datatype, entry.shape, values)


def _read_parameters(parameters: Mapping[str, service_pb2.InferParameter]) -> JsonObject:
    """A parameter has a field for each type, of which one at most is set."""
    return {key: value for key, parameter in parameters.items() for _, value in parameter.ListFields()}


def infer_reply(
    request_id: str, model: str, version: int | str, tensors: Sequence[TritonTensor]
) -> service_pb2.ModelInferResponse:
    return service_pb2.ModelInferResponse(
        model_name=model,
        model_version=str(version),
        id=request_id,
        outputs=[{"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape} for tensor in tensors],
        raw_output_contents=[to_raw(tensor) for tensor in tensors],
    )


def stream_reply(
    reply: service_pb2.ModelInferResponse, *, final: bool, error: str = ""
) -> service_pb2.ModelStreamInferResponse:
    """Wrap a reply for a stream. `final` tells the client that its request gets no more replies."""
    reply.parameters["triton_final_response"].bool_param = final
    return service_pb2.ModelStreamInferResponse(infer_response=reply, error_message=error)
