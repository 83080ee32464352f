"""Our codecs against NVIDIA's tritonclient, and against damaged requests."""

import json
import struct
import tracemalloc

import numpy as np
import pytest
import tritonclient.grpc as grpcclient
import tritonclient.http as httpclient
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from nemoserve.errors import ArgumentError
from nemoserve.protocol.triton import grpc_codec, http_codec
from nemoserve.protocol.triton.rows import read_rows
from nemoserve.protocol.triton.tensors import InferRequest, TritonTensor
from tests.protocol.client_requests import over_grpc, over_http, read_http


def number_arrays(dtype):
    finite = {"allow_nan": False, "allow_infinity": False}
    return numpy_strategies.arrays(dtype, SHAPES, elements=finite if dtype.startswith("f") else None)


SHAPES = numpy_strategies.array_shapes(max_dims=3, max_side=4)
DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]
NUMBERS = st.sampled_from(DTYPES).flatmap(number_arrays)
BYTES = numpy_strategies.arrays(object, SHAPES, elements=st.binary(max_size=9))
TEXTS = numpy_strategies.arrays(object, SHAPES, elements=st.text(max_size=9).map(str.encode))
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2**62) | st.floats(-1, 9) | st.sampled_from(["prompts", "BYTES", "x"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["binary_data_size", "top_k"]), inner),
    max_leaves=5,
)


def assert_inputs_are(request, arrays):
    assert [tensor.shape for tensor in request.inputs] == [array.shape for array in arrays]
    assert [list(tensor.values) for tensor in request.inputs] == [array.reshape(-1).tolist() for array in arrays]


def output_tensors(**arrays):
    return [TritonTensor(name, "BYTES", array.shape, array.reshape(-1).tolist()) for name, array in arrays.items()]


@given(NUMBERS | BYTES, NUMBERS | TEXTS)
def test_binary_tensors_from_tritonclient_are_read(first, second):
    assert_inputs_are(over_http(a=first, b=second), [first, second])
    assert_inputs_are(over_grpc(a=first, b=second), [first, second])


@given(NUMBERS | TEXTS)
def test_json_tensors_from_tritonclient_are_read(array):
    assert_inputs_are(over_http(binary=False, a=array), [array])


def test_typed_contents_and_parameters_are_read_over_grpc():
    entry = {"name": "prompts", "datatype": "BYTES", "shape": [1, 1], "contents": {"bytes_contents": ["é".encode()]}}
    message = grpcclient.service_pb2.ModelInferRequest(inputs=[entry], parameters={"seed": {"int64_param": 0}})
    (row,) = read_rows(grpc_codec.read_infer(message), [], [])
    assert row.prompt == "é"
    assert row.sampling.seed == 0


@given(TEXTS, TEXTS)
def test_tritonclient_reads_our_replies(first, second):
    tensors = output_tensors(a=first, b=second)

    request = InferRequest(inputs=[], outputs={"b": {"binary_data": True}})
    body, json_length = http_codec.infer_reply(request, "m", 1, tensors)
    http_reply = httpclient.InferenceServerClient.parse_response_body(body, header_length=json_length)
    assert http_reply.get_output("a")["data"] == [text.decode() for text in first.reshape(-1)]
    assert np.array_equal(http_reply.as_numpy("b"), second)

    grpc_reply = grpcclient.InferResult(grpc_codec.infer_reply("", "m", 1, tensors))
    assert np.array_equal(grpc_reply.as_numpy("a"), first)


@given(
    st.sampled_from(["name", "datatype", "shape", "data", "parameters"]),
    JSON_VALUES,
    JSON_VALUES,
    st.binary(max_size=9),
)
def test_a_damaged_request_is_read_or_refused(key, value, parameters, stray_bytes):
    entry = {"name": "prompts", "datatype": "BYTES", "shape": [1, 1], "data": ["x"]}
    damaged_input = {"inputs": [entry | {key: value}]}
    damaged_around_input = {"inputs": [entry], "parameters": parameters, "outputs": value}
    for document in (damaged_input, damaged_around_input):
        json_text = json.dumps(document).encode()
        for body in (json_text, json_text + stray_bytes):
            try:
                rows = read_rows(read_http(body, str(len(json_text))), [], [])
            except ArgumentError:
                continue
            assert all(isinstance(row.prompt, str) for row in rows)


@pytest.mark.parametrize(
    ("datatype", "shape", "raw", "cause"),
    [
        ("BYTES", [2**40, 1], b"", "above the limit"),
        ("BYTES", [0, 2**40], b"", "above the limit"),
        ("BYTES", [2**18, 1], bytes(2**20), "above the limit"),
        ("BYTES", [1, 1], struct.pack("<I", 2**32 - 1) + b"x", "does not hold"),
        ("BYTES", [2, 1], struct.pack("<I", 1) + b"x", "does not hold"),
        ("INT64", [60_000], bytes(8), "call for 480000"),
        ("INT64", [-1], bytes(8), "each 0 or more"),
        ("STRING", [1], b"", "is not BYTES"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_malformed_tensor_takes_no_memory(datatype, shape, raw, cause):
    entry = {"name": "prompts", "datatype": datatype, "shape": shape}
    json_text = json.dumps({"inputs": [entry | {"parameters": {"binary_data_size": len(raw)}}]}).encode()
    body = json_text + raw
    message = grpcclient.service_pb2.ModelInferRequest(inputs=[entry], raw_input_contents=[raw])
    tracemalloc.start()
    try:
        with pytest.raises(ArgumentError, match=cause):
            read_http(body, str(len(json_text)))
        with pytest.raises(ArgumentError, match=cause):
            grpc_codec.read_infer(message)
        _, peak_bytes = tracemalloc.get_traced_memory()
        assert peak_bytes < len(body) + 100_000
    finally:
        tracemalloc.stop()
