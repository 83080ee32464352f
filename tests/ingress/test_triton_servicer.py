"""What Serve's proxy needs in order to carry Triton's gRPC messages."""

import pickle

from nemoserve_ray import triton_servicer


def test_a_grpc_request_survives_the_pickling_of_serves_python_proxy():
    request = triton_servicer.service_pb2.ModelInferRequest(model_name="m", inputs=[{"name": "prompts"}])
    assert pickle.loads(pickle.dumps(request)) == request
