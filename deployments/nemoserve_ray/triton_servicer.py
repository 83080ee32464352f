"""What `grpc_options` names, so that Serve carries Triton's gRPC service to the ingress."""

import sys
from typing import Any

from tritonclient.grpc import model_config_pb2, service_pb2, service_pb2_grpc

# Serve's Python proxy pickles requests, and these classes claim to live in modules that do not exist.
sys.modules.setdefault("grpc_service_pb2", service_pb2)
sys.modules.setdefault("model_config_pb2", model_config_pb2)


def add_to_server(servicer: Any, server: Any) -> None:
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(servicer, server)
