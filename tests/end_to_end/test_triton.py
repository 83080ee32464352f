"""`nemoserve deploy-triton`, asked by NVIDIA's own clients. Its weights are never written."""

import json
import queue
import subprocess
from pathlib import Path

import pytest
import tritonclient.grpc as grpcclient
import tritonclient.http as httpclient
from tritonclient.utils import InferenceServerException

from tests.support.ray_cluster import BIN, PATIENCE_S, Terminal, events, free_port, wait_for
from tests.support.references import ATLAS, NEMO_CLIENTS, Reference
from tests.support.transformers_answers import Judge
from tests.support.triton_inputs import inputs_for, texts

pytestmark = pytest.mark.slow

JSON = Reference("atlas-json")
BASE, TUNED = ATLAS.expected["prompts"][0], JSON.expected["prompts"][0]
FOREIGN = BASE["prompt"].replace("Cambodia", "Côte d’Ivoire 日本 🙂")


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder, service = tmp_path_factory.mktemp("triton"), Terminal()
    service.grpc_port, service.repository = free_port(), folder / "repository"
    flags = {
        "-nc": ATLAS.path,
        "-mt": "llama",
        "-tmn": "atlas",
        "-tmv": 3,
        "-tha": "127.0.0.1",
        "-trp": service.port,
        "--grpc_port": service.grpc_port,
        "-tmr": service.repository,
        "-dt": "float32",
        "-mml": 256,
        "-lc": JSON.path,
        "-ws": "memory",
    }
    service.start(
        [BIN / "nemoserve", "deploy-triton", "-es", *(str(word) for flag in flags.items() for word in flag)], folder
    )
    try:
        service.wait_for_text("curl ")
        yield service
    finally:
        service.interrupt()


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return Judge(ATLAS, tmp_path_factory.mktemp("judge"))


@pytest.fixture(params=["http", "grpc"])
def triton(request, service):
    if request.param == "http":
        module, client = httpclient, httpclient.InferenceServerClient(service.url[7:], network_timeout=PATIENCE_S)
    else:
        module, client = grpcclient, grpcclient.InferenceServerClient(f"127.0.0.1:{service.grpc_port}")
    with client:
        client.ask = lambda model="atlas", **values: client.infer(model, inputs_for(module, **values))
        client.as_json = {"as_json": True} if module is grpcclient else {}
        yield client


@pytest.fixture
def stream(service):
    replies = queue.Queue()
    with grpcclient.InferenceServerClient(f"127.0.0.1:{service.grpc_port}") as client:
        client.start_stream(lambda result, error: replies.put(error or result))
        client.next_reply = lambda: replies.get(timeout=PATIENCE_S)
        yield client


def is_final(reply):
    return reply.get_response().parameters["triton_final_response"].bool_param


def test_no_weights_were_written(service):
    assert [path.name for path in service.repository.rglob("*.safetensors")] == ["adapter_model.safetensors"]


def test_health_metadata_and_config(triton):
    assert [triton.is_server_live(), triton.is_server_ready(), triton.is_model_ready("atlas", "3")] == [True] * 3
    assert [triton.is_model_ready(*each) for each in (("atlas", "1"), ("other",), ("atlas:9",))] == [False] * 3
    assert triton.get_server_metadata(**triton.as_json)["name"] == "nemoserve"
    assert triton.get_model_metadata("atlas", **triton.as_json)["versions"] == ["3"]
    config = triton.get_model_config("atlas", **triton.as_json)
    assert config.get("config", config)["model_transaction_policy"].get("decoupled") is bool(triton.as_json)
    with pytest.raises(InferenceServerException, match=r"Not Found|inference only"):
        triton.get_model_repository_index()


def test_the_reference_text_with_and_without_an_adapter(triton, judge):
    prompts = [BASE["prompt"], TUNED["prompt"], FOREIGN]
    reply = triton.ask(prompts=prompts, max_output_len=[16, 16, 9], lora_uids=["-1", "0", "-1"])
    assert texts(reply.as_numpy("outputs")) == [BASE["greedy_text"], TUNED["greedy_text"], judge.text(FOREIGN, 9)]
    by_name = triton.ask("atlas:0", prompts=TUNED["prompt"], max_tokens=16)
    assert texts(by_name.as_numpy("sentences")) == [TUNED["greedy_text"]]


def test_refusals_name_their_cause(triton):
    for values, cause in [
        ({"lora_uids": "1"}, "names no adapter"),
        ({"model": "atlass"}, "Did you mean 'atlas'"),
        ({"prompts": "x y " * 300}, "256"),
    ]:
        with pytest.raises(InferenceServerException, match=cause):
            triton.ask(**{"prompts": "x"} | values)


def test_nemos_options_are_honoured(triton, judge):
    def answer(prompt=BASE["prompt"], **values):
        return texts(triton.ask(prompts=prompt, **{"max_output_len": 24} | values).as_numpy("outputs"))[0]

    plain, banned = answer(), judge.tokenizer.encode("capital")
    for values, options in [
        ({"no_repeat_ngram_size": 2.0}, {"no_repeat_ngram_size": 2}),
        ({"bad_words_list": "capital"}, {"bad_words_ids": [banned]}),
        ({"repetition_penalty": 9.0}, {"repetition_penalty": 9.0}),
    ]:
        assert answer(**values) == judge.text(BASE["prompt"], 24, **options) != plain
    assert answer(stop_words_list=["a1", "b2", "c3", "d4", " is"]) == "The capital of Cambodia"
    assert answer("The", add_BOS=True) == judge.text([1, *judge.ids("The")], 24) != answer("The")
    assert answer(max_output_len=512) == judge.text(BASE["prompt"], 256 - len(judge.ids(BASE["prompt"])))
    sampled = [answer("x y", top_k=0, temperature=2.0, random_seed=seed) for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]


def test_log_probabilities(service, triton, judge):
    ids = judge.ids(BASE["prompt"])
    reply = triton.ask(prompts=[BASE["prompt"], "The"], max_tokens=[3, 1], n_log_probs=2, n_prompt_log_probs=1)
    expected = judge.logits(ids + BASE["greedy_ids"][:2]).log_softmax(1)
    assert service.models()["atlas"]["retried"] == 0  # With adapters on, vLLM's CPU build died of this.
    generated, prompt = (reply.as_numpy(name) for name in ("log_probs", "prompt_log_probs"))
    for cell, scores in zip(generated[0], expected[-3:], strict=True):
        assert list(json.loads(cell).values()) == pytest.approx(scores.topk(2).values.tolist(), abs=1e-3)
    assert generated[1, 1:].tolist() == [b"0", b"0"]
    best = [next(iter(json.loads(cell).values())) for cell in prompt[0]]
    assert best == pytest.approx(expected[: len(ids) - 1].max(1).values.tolist(), abs=1e-3)


def test_json_tensors_and_the_generate_extension(service, judge):
    with httpclient.InferenceServerClient(service.url[7:]) as client:
        inputs = inputs_for(httpclient, binary=False, prompts=FOREIGN, max_output_len=9)
        reply = client.infer(
            "atlas", inputs, outputs=[httpclient.InferRequestedOutput("outputs", False)], request_id="é"
        )
    assert (reply.get_response()["id"], reply.get_output("outputs")["data"]) == ("é", [judge.text(FOREIGN, 9)])
    body = {"text_input": TUNED["prompt"], "parameters": {"max_tokens": 16, "lora_uids": 0}}
    whole = service.http.post("/v2/models/atlas/versions/3/generate", json=body).json()
    assert (whole["text_output"], whole["model_version"]) == (TUNED["greedy_text"], "3")
    pieces = list(events(service.http.post("/v2/models/atlas/generate_stream", json=body).text.splitlines()))
    assert len(pieces) > 1
    assert pieces[-1] == whole


def test_streaming_over_grpc(stream, judge):
    values = {"prompts": [TUNED["prompt"], FOREIGN], "max_output_len": 16, "lora_uids": [["0", "-1"]] * 2}
    stream.async_stream_infer("atlas", inputs_for(grpcclient, **values), enable_empty_final_response=True)
    received = []
    while not is_final(reply := stream.next_reply()):
        received.append(texts(reply.as_numpy("outputs")))
    assert not reply.get_response().outputs
    assert len(received) > 1
    assert received[-1] == [TUNED["greedy_text"], judge.text(FOREIGN, 16)]
    assert all(last.startswith(text) for each in received for text, last in zip(each, received[-1], strict=True))

    # An error leaves the stream open, and a client that asks for no empty reply has the last text marked as final.
    stream.async_stream_infer("atlas", inputs_for(grpcclient, prompts="x", task_id="t"))
    assert "task_id" in str(stream.next_reply())
    stream.async_stream_infer("atlas", inputs_for(grpcclient, prompts=BASE["prompt"], max_output_len=16))
    while not is_final(reply := stream.next_reply()):
        pass
    assert texts(reply.as_numpy("outputs")) == [BASE["greedy_text"]]


def test_a_cancelled_stream_is_aborted(service, stream):
    # Far more work than could be done within the wait below, since each token is a request of its own.
    values = {"prompts": ["x"] * 250, "max_output_len": 250, "min_output_len": 250, "no_repeat_ngram_size": 2.0}
    stream.async_stream_infer("atlas", inputs_for(grpcclient, **values))
    stream.next_reply()
    assert service.models()["atlas"]["in_flight"] == 250
    stream.stop_stream(cancel_requests=True)
    wait_for(lambda: service.models()["atlas"]["in_flight"] == 0, timeout=60)


def test_nemos_own_clients(service, judge):
    prompts = [TUNED["prompt"], FOREIGN]
    addresses = service.url, f"grpc://127.0.0.1:{service.grpc_port}"
    command = [NEMO_CLIENTS / "bin/python", "-I", Path(__file__).with_name("nemo_clients.py"), "atlas", *addresses]
    result = subprocess.run([*command, json.dumps(prompts)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    answers, base = json.loads(result.stdout.splitlines()[-1]), [judge.text(prompt, 16) for prompt in prompts]
    assert answers["plain"] == answers["newer"] == answers["vllm"] == base
    assert answers["adapter"][0] == TUNED["greedy_text"]
    assert answers["stopped"] == [judge.text(prompt, 64).split("\n")[0] for prompt in prompts]
    assert (len(answers["streamed"]) > 1, answers["streamed"][-1]) == (True, [TUNED["greedy_text"], base[1]])
    assert answers["streamed by default"][0].startswith(base[0])
    assert (answers["scores"][0], len(answers["scores"][1])) == ([2, 16], 2)
