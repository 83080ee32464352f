"""The wire format against tritonclient's, and what each input comes to mean."""

import json
import struct
import tracemalloc

import numpy as np
import pytest
import tritonclient.grpc as grpcclient
import tritonclient.http as httpclient
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tritonclient.grpc._utils import _get_inference_request

from nemoserve.errors import ArgumentError
from nemoserve.protocol.triton import grpc_codec, http_codec
from nemoserve.protocol.triton.rows import read_rows
from nemoserve.protocol.triton.tensors import InferRequest, TritonTensor
from tests.support.triton_inputs import inputs_for

SHAPES = arrays.array_shapes(max_dims=3, max_side=4)
NUMBERS = st.sampled_from(["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]).flatmap(
    lambda code: arrays.arrays(
        code, SHAPES, elements={"allow_nan": False, "allow_infinity": False} if "f" in code else None
    )
)
BYTES = arrays.arrays(object, SHAPES, elements=st.binary(max_size=9))
TEXTS = arrays.arrays(object, SHAPES, elements=st.text(max_size=9).map(str.encode))


def read_http(body, json_length):
    text, tensors = http_codec.split_body(body, json_length)
    return http_codec.read_infer(json.loads(text), tensors)


def over_http(binary=True, outputs=(), parameters=None, **values):
    asked = [httpclient.InferRequestedOutput(name, binary) for name in outputs] or None
    body, length = httpclient.InferenceServerClient.generate_request_body(
        inputs_for(httpclient, binary, **values), asked, parameters=parameters
    )
    return read_http(body, length and str(length))


def over_grpc(**values):
    message = _get_inference_request(
        "m", inputs_for(grpcclient, **values), "", "7", None, 0, False, False, 0, None, None
    )
    return grpc_codec.read_infer(message)


def rows(outputs=(), parameters=None, **values):
    return read_rows(over_http(True, outputs, parameters, **values), ["first", "second"], ["first", "second", "other"])


@given(NUMBERS | BYTES, NUMBERS | TEXTS)
def test_what_tritonclient_sends_is_read(first, second):
    def plain(request):
        return [(tensor.shape, list(tensor.values)) for tensor in request.inputs]

    expected = [(array.shape, array.reshape(-1).tolist()) for array in (first, second)]
    assert plain(over_http(a=first, b=second)) == plain(over_grpc(a=first, b=second)) == expected
    assert plain(over_http(binary=False, b=second)) == expected[1:]


@given(TEXTS, TEXTS)
def test_tritonclient_reads_what_is_sent(first, second):
    tensors = [
        TritonTensor(name, "BYTES", each.shape, each.reshape(-1).tolist())
        for name, each in (("a", first), ("b", second))
    ]
    body, length = http_codec.infer_reply(InferRequest([], {"b": {"binary_data": True}}), "m", 1, tensors)
    reply = httpclient.InferenceServerClient.parse_response_body(body, header_length=length)
    assert reply.get_output("a")["data"] == [each.decode() for each in first.reshape(-1)]
    assert np.array_equal(reply.as_numpy("b"), second)
    assert np.array_equal(grpcclient.InferResult(grpc_codec.infer_reply("", "m", 1, tensors)).as_numpy("a"), first)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2**62) | st.floats(-1, 9) | st.sampled_from(["prompts", "BYTES", "x"]),
    lambda each: st.lists(each, max_size=3) | st.dictionaries(st.sampled_from(["binary_data_size", "top_k"]), each),
    max_leaves=5,
)


@given(st.sampled_from(["name", "datatype", "shape", "data", "parameters"]), JSON, JSON, st.binary(max_size=9))
def test_a_damaged_request_is_read_or_refused(key, value, parameters, tail):
    entry = {"name": "prompts", "datatype": "BYTES", "shape": [1, 1], "data": ["x"]}
    for document in (
        {"inputs": [entry | {key: value}]},
        {"inputs": [entry], "parameters": parameters, "outputs": value},
    ):
        for extra in (b"", tail):
            head = json.dumps(document).encode()
            try:
                read = read_rows(read_http(head + extra, str(len(head))), [], [])
            except ArgumentError:
                continue
            assert all(isinstance(row.prompt, str) for row in read)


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
    head = json.dumps({"inputs": [entry | {"parameters": {"binary_data_size": len(raw)}}]}).encode()
    body, message = head + raw, grpcclient.service_pb2.ModelInferRequest(inputs=[entry], raw_input_contents=[raw])
    tracemalloc.start()
    try:
        with pytest.raises(ArgumentError, match=cause):
            read_http(body, str(len(head)))
        with pytest.raises(ArgumentError, match=cause):
            grpc_codec.read_infer(message)
        assert tracemalloc.get_traced_memory()[1] < len(body) + 100_000
    finally:
        tracemalloc.stop()


def test_typed_contents_over_grpc():
    entry = {"name": "prompts", "datatype": "BYTES", "shape": [1, 1], "contents": {"bytes_contents": ["é".encode()]}}
    message = grpcclient.service_pb2.ModelInferRequest(inputs=[entry], parameters={"seed": {"int64_param": 0}})
    (row,) = read_rows(grpc_codec.read_infer(message), [], [])
    assert (row.prompt, row.sampling.seed) == ("é", 0)


def test_each_row_has_its_own_parameters():
    first, second = (
        row.sampling.request_fields()
        for row in rows(
            prompts=["a", "b"],
            max_output_len=[3, 9],
            top_k=[1, 5],
            top_p=[0.0, 0.5],
            random_seed=[1.0, 2.0],
            no_repeat_ngram_size=[0.0, 2.0],
            parameters={"temperature": 0.25},
        )
    )
    assert {"max_tokens": 3, "temperature": 0, "top_p": 1, "seed": 1}.items() <= first.items()
    assert {"max_tokens": 9, "temperature": 0.25, "top_k": 5, "top_p": 0.5, "seed": 2}.items() <= second.items()
    assert [each["vllm_xargs"].get("no_repeat_ngram_size") for each in (first, second)] == [None, 2]


def test_each_generation_of_clients_keeps_its_defaults():
    every = ("outputs", "sentences", "log_probs", "prompt_log_probs")
    (older,), (newer,) = rows(every, prompts="a", output_context_logits=False), rows(every, prompts="a")
    assert (older.sampling.max_tokens, older.sampling.top_p) == (64, 0)
    assert (newer.sampling.max_tokens, newer.sampling.top_p) == (16, 0.1)


@pytest.mark.parametrize(
    ("words", "more", "expected"),
    [
        (["x", "y", "z"], {}, [("x", "y", "z")] * 2),
        (["x", "y"], {"output_context_logits": [False] * 2}, [("x", "y")] * 2),
        (["x", "y"], {}, [("x",), ("y",)]),
        ([["x", "y"], ["z", "w"]], {"end_strings": "e"}, [("x", "y", "e"), ("z", "w", "e")]),
    ],
)
def test_word_lists(words, more, expected):
    assert [row.sampling.stop for row in rows(prompts=["a", "b"], stop_words_list=words, **more)] == expected


@pytest.mark.parametrize(
    ("uids", "expected"),
    [
        ([["1"], ["1"]], ["second"] * 2),
        ([["0", "-1"], ["0", "-1"]], ["first", None]),
        ([["other"], ["0"]], ["other", "first"]),
        ([["other"]], ["other"] * 2),
    ],
)
def test_lora_uids(uids, expected):
    assert [row.adapter for row in rows(prompts=["a", "b"], lora_uids=uids)] == expected


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"lora_uids": "2"}, "'2' names no adapter.* 0 to 1"),
        ({"lora_uids": "-2"}, "names no adapter"),
        ({"lora_uids": "frist"}, "Did you mean 'first'"),
        ({"lora_uids": [["0", "1", "0"]] * 2}, "3 ids for 2 prompts"),
        ({"lora_uids": [["0", "1"], ["1", "0"]]}, "4 ids for 2 prompts"),
        ({"top_k": [1, 2, 3]}, "3 values for 2 prompts"),
        ({"task_id": "t"}, "task_id cannot be honoured"),
        ({"output_context_logits": True}, "output_context_logits cannot be honoured"),
        ({"all_probs": True}, "all_probs cannot be honoured"),
        ({"temprature": 1.0}, "Did you mean 'temperature'"),
        ({"parameters": {"beam_width": 2}}, "no input 'beam_width'"),
        ({"outputs": ["logits"]}, "no output 'logits'"),
        ({"temperature": float("nan")}, "temperature must be a finite number"),
        ({"max_output_len": 0}, "max_output_len must be greater than or equal to 1"),
        ({"no_repeat_ngram_size": 2.5}, "no_repeat_ngram_size must be a valid integer"),
        ({"max_output_len": 3, "max_tokens": 4}, "mean the same, but differ"),
        ({"top_k": "1"}, "must be of the type INT64"),
        ({"prompts": np.array([[b"\xff"]], object)}, "must be UTF-8"),
        ({"prompts": [["a", "b"]]}, r"shape \[N, 1\]"),
    ],
)
def test_what_cannot_be_honoured_is_refused(values, cause):
    with pytest.raises(ArgumentError, match=cause):
        rows(**{"prompts": ["a", "b"]} | values)
