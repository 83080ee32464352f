"""Inference over gRPC, in tritonclient's message classes. Classes of our own would clash with those by name."""

from collections.abc import Sequence
from typing import Any

from tritonclient.grpc import service_pb2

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


def read_infer(message: Any) -> InferRequest:
    require_few(message.inputs)
    require_few(message.outputs)
    raws = message.raw_input_contents
    if raws and len(raws) != len(message.inputs):
        raise ArgumentError(f"raw_input_contents has {len(raws)} entries for {len(message.inputs)} inputs.")
    inputs = []
    for index, entry in enumerate(message.inputs):
        if "shared_memory_region" in entry.parameters:
            raise malformed(entry.name, "is in shared memory, which is not supported. Send its data")
        head = entry.name, entry.datatype, entry.shape
        typed = [values for _, values in entry.contents.ListFields()]
        if len(typed) + bool(raws) > 1:
            raise malformed(entry.name, "has its data in two places")
        inputs.append(from_raw(*head, raws[index]) if raws else from_values(*head, typed[0] if typed else []))
    outputs = {entry.name: _parameters(entry.parameters) for entry in message.outputs}
    return InferRequest(inputs, outputs, _parameters(message.parameters), message.id)


def infer_reply(request_id: str, model: str, version: int | str, tensors: Sequence[TritonTensor]) -> Any:
    return service_pb2.ModelInferResponse(
        model_name=model,
        model_version=str(version),
        id=request_id,
        outputs=[{"name": each.name, "datatype": each.datatype, "shape": each.shape} for each in tensors],
        raw_output_contents=[to_raw(tensor) for tensor in tensors],
    )


def stream_reply(reply: Any, *, final: bool, error: str = "") -> Any:
    reply.parameters["triton_final_response"].bool_param = final
    return service_pb2.ModelStreamInferResponse(infer_response=reply, error_message=error)


def _parameters(parameters: Any) -> dict[str, Any]:
    return {key: value for key, parameter in parameters.items() for _, value in parameter.ListFields()}
