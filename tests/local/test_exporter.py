"""`vLLMExporter` on real vLLM."""

import inspect
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from nemoserve import vLLMExporter
from nemoserve.errors import EngineError
from tests.support.ray_cluster import free_port
from tests.support.references import LORA, LORA_TP2, NEMO_CLIENTS, TRAINED, ZARR
from tests.support.transformers_answers import Judge
from tests.support.triton_inputs import array_of, texts

PROMPTS = [each["prompt"] for each in ZARR.expected["prompts"]]
TEXTS = [[each["greedy_text"]] for each in ZARR.expected["prompts"]]
TUNED, TUNED_TP2 = LORA.expected["prompts"][0], LORA_TP2.expected["prompts"][0]

# As NeMo's users write them: no guard, and no closing.
SCRIPT = """
import json, sys
from nemoserve import vLLMExporter
print("the script runs")
exporter = vLLMExporter()
exporter.export(sys.argv[1], sys.argv[2], "llama", dtype="float32", **json.loads(sys.argv[3]))
print("answers", json.dumps(exporter.forward(json.loads(sys.argv[4]), max_output_len=16)))
"""
PYTRITON_SCRIPT = """
import json, os, site, sys, sysconfig
site.PREFIXES.append(sys.argv[5])  # PyTriton finds its libraries only in a folder that `site` lists.
site.addsitedir(site.getsitepackages()[-1])
from nemoserve import vLLMExporter
exporter = vLLMExporter()
exporter.export(sys.argv[1], sys.argv[2], "llama", dtype="float32")
# Its server runs a Python of its own, which must be this release and have NumPy 1.
os.environ["LD_LIBRARY_PATH"], sys.exec_prefix = sysconfig.get_config_var("LIBDIR"), sys.argv[5]
from nemo.deploy import DeployPyTriton
from nemo.deploy.nlp import NemoQueryLLM
ports, prompts = json.loads(sys.argv[3]), json.loads(sys.argv[4])
server = DeployPyTriton(model=exporter, triton_model_name="m", address="127.0.0.1", **ports)
server.deploy()
server.run()
try:
    answers = NemoQueryLLM(f"127.0.0.1:{ports['http_port']}", "m").query_llm(prompts, max_output_len=16)
    print("answers", json.dumps(answers.tolist()))
finally:
    server.stop()
"""


@pytest.fixture(scope="module")
def exporter(tmp_path_factory):
    environment = dict(os.environ)
    with vLLMExporter() as exporter:
        folder = tmp_path_factory.mktemp("model_dir")
        exporter.export(ZARR.path, folder, "llama", lora_checkpoints=[LORA.path, LORA_TP2.path], dtype="float32")
        assert os.environ == environment
        yield exporter
    with pytest.raises(EngineError, match="Call export first"):
        exporter.forward(PROMPTS)


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return Judge(ZARR, tmp_path_factory.mktemp("judge"))


def run_script(folder, script, reference, options, *more):
    (folder / "script.py").write_text(script)
    prompts = [each["prompt"] for each in reference.expected["prompts"]]
    arguments = [reference.path, folder / "model_dir", json.dumps(options), json.dumps(prompts), *more]
    result = subprocess.run([sys.executable, folder / "script.py", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    (answers,) = (line[8:] for line in result.stdout.splitlines() if line.startswith("answers "))
    assert json.loads(answers) == [[each["greedy_text"]] for each in reference.expected["prompts"]]
    return result.stdout


def test_the_signatures_are_nemos():
    def described(method):
        return " ".join(
            str(each.replace(annotation=each.empty)) for each in inspect.signature(method).parameters.values()
        )

    assert described(vLLMExporter.export) == (
        "self nemo_checkpoint model_dir model_type device='auto' tensor_parallel_size=1 pipeline_parallel_size=1 "
        "max_model_len=None lora_checkpoints=None dtype='auto' seed=0 log_stats=True weight_storage='auto' "
        "gpu_memory_utilization=0.9 quantization=None delete_existing_files=True **settings"
    )
    assert described(vLLMExporter.forward) == (
        "self input_texts max_output_len=64 top_k=1 top_p=0.0 temperature=1.0 stop_words_list=None bad_words_list=None "
        "no_repeat_ngram_size=None task_ids=None lora_uids=None prompt_embeddings_table=None "
        "prompt_embeddings_checkpoint_path=None streaming=False output_log_probs=False output_generation_logits=False "
        "output_context_logits=False"
    )


def test_the_reference_text_whole_and_streamed(exporter):
    assert exporter.forward(PROMPTS, 16) == TEXTS
    steps = list(exporter.forward(PROMPTS, np.int64(16), streaming=True))
    assert (len(steps) > 1, steps[-1]) == (True, TEXTS)
    assert all(last.startswith(text) for step in steps for (text,), (last,) in zip(step, TEXTS, strict=True))
    assert exporter.forward([]) == []


def test_adapters_by_position(exporter):
    prompts = [TUNED["prompt"], TUNED_TP2["prompt"], *PROMPTS[:2]]
    expected = [[TUNED["greedy_text"]], [TUNED_TP2["greedy_text"]], *TEXTS[:2]]
    assert exporter.forward(prompts, 16, lora_uids=[0, "1", -1]) == expected


def test_long_prompts_of_several_adapters_in_one_batch(exporter, judge, tmp_path):
    prompt = " ".join(PROMPTS * 6)
    assert len(judge.ids(prompt)) > 128
    judges = [Judge(ZARR, tmp_path / "first", LORA), judge, Judge(ZARR, tmp_path / "second", LORA_TP2)]
    assert exporter.forward([prompt] * 3, 8, lora_uids=[0, -1, 1]) == [[each.text(prompt, 8)] for each in judges]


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
def test_refusals(exporter, options, error, cause):
    with pytest.raises(error, match=cause):
        exporter.forward(**{"input_texts": PROMPTS} | options)


def test_stop_words_bad_words_and_repeats(exporter, judge):
    assert exporter.forward(PROMPTS[:2], 16, stop_words_list=[[" that"], ["class"]]) == [["echer"], [" ist "]]
    word, prompt = judge.tokenizer.encode("class", add_special_tokens=False), PROMPTS[1]
    plain = judge.text(prompt, 48)
    for ours, theirs in [
        ({"bad_words_list": ["class"]}, {"bad_words_ids": [word]}),
        ({"no_repeat_ngram_size": 1}, {"no_repeat_ngram_size": 1}),
        (
            {"no_repeat_ngram_size": 1, "bad_words_list": ["class"]},
            {"no_repeat_ngram_size": 1, "bad_words_ids": [word]},
        ),
    ]:
        expected = judge.text(prompt, 48, **theirs)
        assert exporter.forward([prompt], 48, **ours) == [[expected]] != [[plain]]
        assert list(exporter.forward([prompt], 48, streaming=True, **ours))[-1] == [[expected]]


@pytest.mark.parametrize(("reference", "uid"), [(ZARR, -1), (LORA, 0)], ids=["base", "adapter"])
def test_logits_are_megatrons(exporter, reference, uid):
    expected = load_file(reference.folder / "expected.safetensors")
    model, loop = exporter._engine  # The recorded ids are not those of any text.
    for ids, logits in zip(expected["input_ids"].tolist(), expected["logits"], strict=True):
        torch.testing.assert_close(
            loop.run(model.logits([*ids, 0], None if uid < 0 else str(uid))), logits, atol=1e-3, rtol=0
        )


@pytest.mark.parametrize("repeats", [None, 9])
def test_logits_and_log_probabilities_of_an_answer(exporter, judge, repeats):
    flags = {"output_log_probs": True, "output_generation_logits": True, "output_context_logits": True}
    answers, log_probs, generated, context = exporter.forward(PROMPTS, 16, no_repeat_ngram_size=repeats, **flags)
    assert answers == TEXTS
    for index, each in enumerate(ZARR.expected["prompts"]):
        logits, length = judge.logits(each["input_ids"] + each["greedy_ids"][:-1]), len(each["input_ids"])
        chosen = logits[length - 1 :].log_softmax(1)[range(16), each["greedy_ids"]]
        for ours, theirs in (
            (context, logits[:length]),
            (generated, logits[None, length - 1 :]),
            (log_probs, chosen[None]),
        ):
            torch.testing.assert_close(ours[index], theirs, atol=1e-3, rtol=0)


def test_the_triton_functions(exporter):
    assert [each.name for each in exporter.get_triton_input][:3] == ["prompts", "max_output_len", "top_k"]
    assert exporter.get_triton_output[0].name == "outputs"
    base = {"prompts": array_of(PROMPTS), "max_output_len": array_of([16] * 3)}
    tuned = {"prompts": array_of(TUNED["prompt"]), "max_output_len": array_of(16), "lora_uids": array_of("0")}
    assert texts(exporter.triton_infer_fn(**base)["outputs"]) == [text for (text,) in TEXTS]
    first, second = list(exporter.triton_infer_fn_streaming([base, tuned]))[-1]
    assert (texts(first["outputs"])[2], texts(second["outputs"])) == (TEXTS[2][0], [TUNED["greedy_text"]])


def weights_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*.safetensors")}


@pytest.mark.slow
def test_each_weight_storage_from_a_script_with_no_guard(tmp_path):
    (folder := tmp_path / "model_dir").mkdir()
    (folder / "config.json").write_text("mine")
    assert run_script(tmp_path, SCRIPT, ZARR, {"weight_storage": "cache"}).count("the script runs") == 1
    first = weights_in(folder)
    run_script(tmp_path, SCRIPT, ZARR, {"weight_storage": "cache"})
    assert weights_in(folder) == first != {}
    run_script(tmp_path, SCRIPT, ZARR, {"weight_storage": "file"})
    assert (weights_in(folder).keys() == first.keys(), weights_in(folder) == first) == (True, False)
    run_script(tmp_path, SCRIPT, ZARR, {"weight_storage": "memory"})
    assert (weights_in(folder), (folder / "config.json").read_text()) == ({}, "mine")


@pytest.mark.slow
def test_weights_stream_into_parallel_workers(tmp_path):
    options = {"weight_storage": "memory", "tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    run_script(tmp_path, SCRIPT, TRAINED, options)
    assert weights_in(tmp_path) == {}


@pytest.mark.slow
def test_nemos_own_server_takes_the_exporter(tmp_path):
    run_script(tmp_path, PYTRITON_SCRIPT, ZARR, {"http_port": free_port(), "grpc_port": free_port()}, NEMO_CLIENTS)
