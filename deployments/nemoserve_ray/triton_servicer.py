"""What a serve config's `grpc_options` names, so that Serve carries Triton's gRPC service to the ingress."""

import copyreg
from collections.abc import Callable

import grpc
from google.protobuf.message import Message
from tritonclient.grpc import service_pb2, service_pb2_grpc

SERVICE = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]


def add_to_server(servicer: object, server: grpc.Server) -> None:
    """Serve calls this, to register Triton's RPCs with its gRPC server."""
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(servicer, server)


def _pickled(message: Message) -> tuple[Callable[[str, bytes], Message], tuple[str, bytes]]:
    """Tell pickle how to rebuild a message: by which function, and from which arguments."""
    return _unpickled, (message.DESCRIPTOR.name, message.SerializeToString())


def _unpickled(class_name: str, serialized: bytes) -> Message:
    return getattr(service_pb2, class_name).FromString(serialized)


# Serve's Python proxy pickles requests, which fails by default: their classes name a module that does not exist.
for _class_name in service_pb2.DESCRIPTOR.message_types_by_name:
    copyreg.pickle(getattr(service_pb2, _class_name), _pickled)
