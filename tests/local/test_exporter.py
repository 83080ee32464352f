"""`vLLMExporter` on real vLLM. The tests share one engine."""

import inspect
import os

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from nemoserve import vLLMExporter
from nemoserve.errors import EngineError
from tests.support.references import LORA, LORA_TP2, ZARR
from tests.support.transformers_answers import Judge
from tests.support.triton_inputs import array_of, texts

CASES = ZARR.expected["prompts"]
PROMPTS = [case["prompt"] for case in CASES]
ANSWERS = [[case["greedy_text"]] for case in CASES]  # In the shape that `forward` gives.
TUNED = LORA.expected["prompts"][0]
TUNED_TP2 = LORA_TP2.expected["prompts"][0]


@pytest.fixture(scope="module")
def exporter(tmp_path_factory):
    """What `export` and `close` themselves must do is checked here, since a test of its own would cost an engine."""
    environment = dict(os.environ)
    with vLLMExporter() as exporter:
        folder = tmp_path_factory.mktemp("model_dir")
        exporter.export(ZARR.path, folder, "llama", lora_checkpoints=[LORA.path, LORA_TP2.path], dtype="float32")
        assert os.environ == environment, "export changed the caller's environment"
        yield exporter
    with pytest.raises(EngineError, match="Call export first"):
        exporter.forward(PROMPTS)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def parameters_of(method):
    """Their names and defaults, without their types."""
    parameters = inspect.signature(method).parameters.values()
    return " ".join(str(parameter.replace(annotation=parameter.empty)) for parameter in parameters)


def test_the_signature_of_export_is_nemos():
    assert parameters_of(vLLMExporter.export) == (
        "self nemo_checkpoint model_dir model_type device='auto' tensor_parallel_size=1 pipeline_parallel_size=1 "
        "max_model_len=None lora_checkpoints=None dtype='auto' seed=0 log_stats=True weight_storage='auto' "
        "gpu_memory_utilization=0.9 quantization=None delete_existing_files=True **settings"
    )


def test_the_signature_of_forward_is_nemos():
    assert parameters_of(vLLMExporter.forward) == (
        "self input_texts max_output_len=64 top_k=1 top_p=0.0 temperature=1.0 stop_words_list=None bad_words_list=None "
        "no_repeat_ngram_size=None task_ids=None lora_uids=None prompt_embeddings_table=None "
        "prompt_embeddings_checkpoint_path=None streaming=False output_log_probs=False output_generation_logits=False "
        "output_context_logits=False"
    )


def test_forward_gives_the_reference_text(exporter):
    assert exporter.forward(PROMPTS, 16) == ANSWERS


def test_a_stream_grows_into_the_reference_text(exporter):
    steps = list(exporter.forward(PROMPTS, np.int64(16), streaming=True))
    assert len(steps) > 1
    assert steps[-1] == ANSWERS
    for step in steps:
        for (text_so_far,), (whole_text,) in zip(step, ANSWERS, strict=True):
            assert whole_text.startswith(text_so_far)


def test_no_prompts_give_no_answers(exporter):
    assert exporter.forward([]) == []


def test_lora_uids_choose_adapters_by_position(exporter):
    prompts = [TUNED["prompt"], TUNED_TP2["prompt"], *PROMPTS[:2]]
    expected = [[TUNED["greedy_text"]], [TUNED_TP2["greedy_text"]], *ANSWERS[:2]]
    assert exporter.forward(prompts, 16, lora_uids=[0, "1", -1]) == expected


def test_long_prompts_in_one_batch_each_get_their_own_adapter(exporter, judge, tmp_path):
    prompt = " ".join(PROMPTS * 6)
    assert len(judge.ids(prompt)) > 128, "the prompt is too short to reach our own LoRA code for CPUs"
    judges = [Judge(ZARR, tmp_path / "first", LORA), judge, Judge(ZARR, tmp_path / "second", LORA_TP2)]
    expected = [[model.text(prompt, 8)] for model in judges]
    assert exporter.forward([prompt] * 3, 8, lora_uids=[0, -1, 1]) == expected


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"lora_uids": [2]}, ValueError, "names no adapter"),
        ({"lora_uids": ["-2"], "streaming": True}, ValueError, "names no adapter"),
        ({"lora_uids": [0] * 4}, ValueError, "4 ids for 3 prompts"),
        ({"task_ids": ["t"]}, NotImplementedError, "task_ids"),
        ({"prompt_embeddings_table": np.ones((2, 2))}, NotImplementedError, "prompt_embeddings_table"),
        ({"top_p": 2}, ValueError, "top_p"),
        ({"input_texts": "one"}, ValueError, "list of strings"),
        ({"input_texts": ["a b " * 9999]}, ValueError, "maximum context length"),
    ],
)
def test_forward_refuses_wrong_arguments(exporter, options, error, cause):
    arguments = {"input_texts": PROMPTS} | options
    with pytest.raises(error, match=cause):
        exporter.forward(**arguments)


def test_each_prompt_ends_at_its_own_stop_words(exporter):
    assert exporter.forward(PROMPTS[:2], 16, stop_words_list=[[" that"], ["class"]]) == [["echer"], [" ist "]]


@pytest.mark.parametrize(
    "options",
    [
        {"bad_words_list": ["class"]},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 1, "bad_words_list": ["class"]},
    ],
    ids=["bad words", "repeats", "both"],
)
def test_bad_words_and_repeats_are_avoided_as_transformers_avoids_them(exporter, judge, options):
    prompt = PROMPTS[1]
    transformers_options = dict(options)
    if bad_words := transformers_options.pop("bad_words_list", None):
        word_ids = [judge.tokenizer.encode(word, add_special_tokens=False) for word in bad_words]
        transformers_options["bad_words_ids"] = word_ids
    expected = judge.text(prompt, 48, **transformers_options)
    assert expected != judge.text(prompt, 48), "these options make no difference to this prompt"

    assert exporter.forward([prompt], 48, **options) == [[expected]]
    steps = list(exporter.forward([prompt], 48, streaming=True, **options))
    assert steps[-1] == [[expected]]


@pytest.mark.parametrize(("reference", "adapter"), [(ZARR, None), (LORA, "0")], ids=["base", "adapter"])
def test_logits_are_megatrons(exporter, reference, adapter):
    recorded = load_file(reference.folder / "expected.safetensors")
    model, loop = exporter._engine  # `forward` takes only text, and the recorded ids are not those of any text.
    for ids, expected in zip(recorded["input_ids"].tolist(), recorded["logits"], strict=True):
        assert_close(loop.run(model.logits([*ids, 0], adapter)), expected)  # The last token gets no logits.


@pytest.mark.parametrize("ngram_size", [None, 9])
def test_an_answers_logits_and_log_probabilities_are_those_of_transformers(exporter, judge, ngram_size):
    flags = {"output_log_probs": True, "output_generation_logits": True, "output_context_logits": True}
    result = exporter.forward(PROMPTS, 16, no_repeat_ngram_size=ngram_size, **flags)
    answers, log_probs, generation_logits, context_logits = result
    assert answers == ANSWERS
    for index, case in enumerate(CASES):
        prompt_length = len(case["input_ids"])
        expected = judge.logits(case["input_ids"] + case["greedy_ids"][:-1])
        expected_generation = expected[prompt_length - 1 :]
        expected_log_probs = expected_generation.log_softmax(1)[range(16), case["greedy_ids"]]
        assert_close(context_logits[index], expected[:prompt_length])
        assert_close(generation_logits[index], expected_generation[None])
        assert_close(log_probs[index], expected_log_probs[None])


def base_triton_request():
    return {"prompts": array_of(PROMPTS), "max_output_len": array_of([16] * 3)}


def test_the_triton_tensors_have_nemos_names(exporter):
    assert [spec.name for spec in exporter.get_triton_input][:3] == ["prompts", "max_output_len", "top_k"]
    assert exporter.get_triton_output[0].name == "outputs"


def test_triton_infer_fn_answers_one_request_given_as_keywords(exporter):
    reply = exporter.triton_infer_fn(**base_triton_request())
    assert texts(reply["outputs"]) == [case["greedy_text"] for case in CASES]


def test_triton_infer_fn_streaming_answers_a_list_of_requests(exporter):
    tuned = {"prompts": array_of(TUNED["prompt"]), "max_output_len": array_of(16), "lora_uids": array_of("0")}
    steps = list(exporter.triton_infer_fn_streaming([base_triton_request(), tuned]))
    base_reply, tuned_reply = steps[-1]
    assert texts(base_reply["outputs"])[2] == CASES[2]["greedy_text"]
    assert texts(tuned_reply["outputs"]) == [TUNED["greedy_text"]]
