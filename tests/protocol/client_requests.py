"""Requests as NVIDIA's tritonclient writes them, and as our codecs then read them. Keywords are the inputs."""

import json

import tritonclient.grpc as grpcclient
import tritonclient.http as httpclient
from tritonclient.grpc._utils import _get_inference_request

from nemoserve.protocol.triton import grpc_codec, http_codec
from tests.support.triton_inputs import inputs_for


def read_http(body, json_length):
    json_text, binary_data = http_codec.split_body(body, json_length)
    return http_codec.read_infer(json.loads(json_text), binary_data)


def over_http(binary=True, outputs=(), parameters=None, **values):
    requested_outputs = [httpclient.InferRequestedOutput(name, binary) for name in outputs]
    body, json_length = httpclient.InferenceServerClient.generate_request_body(
        inputs_for(httpclient, binary, **values), requested_outputs or None, parameters=parameters
    )
    return read_http(body, None if json_length is None else str(json_length))


def over_grpc(**values):
    message = _get_inference_request(
        model_name="m",
        inputs=inputs_for(grpcclient, **values),
        model_version="",
        request_id="7",
        outputs=None,
        sequence_id=0,
        sequence_start=False,
        sequence_end=False,
        priority=0,
        timeout=None,
        parameters=None,
    )
    return grpc_codec.read_infer(message)
