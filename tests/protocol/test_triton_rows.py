"""What each input of a Triton request comes to mean for its prompts."""

import numpy as np
import pytest

from nemoserve.errors import ArgumentError
from nemoserve.protocol.triton.rows import read_rows
from tests.protocol.client_requests import over_http

ALL_OUTPUTS = ("outputs", "sentences", "log_probs", "prompt_log_probs")


def rows_for(outputs=(), parameters=None, **values):
    request = over_http(outputs=outputs, parameters=parameters, **values)
    return read_rows(request, lora_uids=["first", "second"], adapters=["first", "second", "other"])


def test_each_row_has_its_own_sampling_options():
    rows = rows_for(
        prompts=["a", "b"],
        max_output_len=[3, 9],
        top_k=[1, 5],
        top_p=[0.0, 0.5],
        random_seed=[1.0, 2.0],
        no_repeat_ngram_size=[0.0, 2.0],
        parameters={"temperature": 0.25},
    )
    first, second = (row.sampling.request_fields() for row in rows)

    assert first["max_tokens"] == 3
    assert first["temperature"] == 0  # A top_k of 1 is greedy, whatever the temperature.
    assert first["top_p"] == 1
    assert first["seed"] == 1
    assert "no_repeat_ngram_size" not in first["vllm_xargs"]

    assert second["max_tokens"] == 9
    assert second["temperature"] == 0.25
    assert second["top_k"] == 5
    assert second["top_p"] == 0.5
    assert second["seed"] == 2
    assert second["vllm_xargs"]["no_repeat_ngram_size"] == 2


def test_the_client_of_nemo_gets_its_defaults():
    (row,) = rows_for(ALL_OUTPUTS, prompts="a", output_context_logits=False)
    assert row.sampling.max_tokens == 64
    assert row.sampling.top_p == 0


def test_the_client_of_export_deploy_gets_its_defaults():
    (row,) = rows_for(ALL_OUTPUTS, prompts="a")
    assert row.sampling.max_tokens == 16
    assert row.sampling.top_p == 0.1


@pytest.mark.parametrize(
    ("words", "other_inputs", "expected"),
    [
        (["x", "y", "z"], {}, [("x", "y", "z")] * 2),
        (["x", "y"], {"output_context_logits": [False] * 2}, [("x", "y")] * 2),
        (["x", "y"], {}, [("x",), ("y",)]),
        ([["x", "y"], ["z", "w"]], {"end_strings": "e"}, [("x", "y", "e"), ("z", "w", "e")]),
    ],
)
def test_stop_words_are_one_list_for_all_prompts_or_one_for_each(words, other_inputs, expected):
    assert [
        row.sampling.stop for row in rows_for(prompts=["a", "b"], stop_words_list=words, **other_inputs)
    ] == expected


@pytest.mark.parametrize(
    ("uids", "expected"),
    [
        ([["1"], ["1"]], ["second"] * 2),
        ([["0", "-1"], ["0", "-1"]], ["first", None]),
        ([["other"], ["0"]], ["other", "first"]),
        ([["other"]], ["other"] * 2),
    ],
)
def test_lora_uids_name_adapters_by_position_or_by_name(uids, expected):
    assert [row.adapter for row in rows_for(prompts=["a", "b"], lora_uids=uids)] == expected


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
        rows_for(**{"prompts": ["a", "b"]} | values)
