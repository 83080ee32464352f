"""What `grpc_options` names, so that Serve carries Triton's gRPC service to the ingress."""

import copyreg
from typing import Any

from tritonclient.grpc import service_pb2, service_pb2_grpc

SERVICE = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]


def add_to_server(servicer: Any, server: Any) -> None:
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(servicer, server)


def _pickled(message: Any) -> tuple[Any, tuple[str, bytes]]:
    return _unpickled, (message.DESCRIPTOR.name, message.SerializeToString())


def _unpickled(name: str, serialized: bytes) -> Any:
    return getattr(service_pb2, name).FromString(serialized)


# Serve's Python proxy pickles requests, which fails by default: their classes name a module that does not exist.
for _name in service_pb2.DESCRIPTOR.message_types_by_name:
    copyreg.pickle(getattr(service_pb2, _name), _pickled)
