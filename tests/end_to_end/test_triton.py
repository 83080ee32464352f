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
BASE = ATLAS.expected["prompts"][0]
TUNED = JSON.expected["prompts"][0]
FOREIGN = BASE["prompt"].replace("Cambodia", "Côte d’Ivoire 日本 🙂")


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    service = Terminal()
    service.grpc_port = free_port()
    service.repository = folder / "repository"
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
    words = [str(word) for flag_and_value in flags.items() for word in flag_and_value]
    service.start([BIN / "nemoserve", "deploy-triton", "-es", *words], folder)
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
    """One of NVIDIA's two clients, with `ask` to infer by keywords, and `as_json` to get dicts from either."""
    if request.param == "http":
        module = httpclient
        client = httpclient.InferenceServerClient(f"127.0.0.1:{service.port}", network_timeout=PATIENCE_S)
    else:
        module = grpcclient
        client = grpcclient.InferenceServerClient(f"127.0.0.1:{service.grpc_port}")
    with client:
        client.ask = lambda model="atlas", **values: client.infer(model, inputs_for(module, **values))
        client.as_json = {"as_json": True} if module is grpcclient else {}
        yield client


@pytest.fixture
def stream(service):
    """A gRPC client with an open stream. `next_reply` gives its next result or error."""
    replies = queue.Queue()
    with grpcclient.InferenceServerClient(f"127.0.0.1:{service.grpc_port}") as client:
        client.start_stream(lambda result, error: replies.put(error or result))
        client.next_reply = lambda: replies.get(timeout=PATIENCE_S)
        yield client


def is_final(reply):
    return reply.get_response().parameters["triton_final_response"].bool_param


def test_no_weights_were_written(service):
    assert [path.name for path in service.repository.rglob("*.safetensors")] == ["adapter_model.safetensors"]


def test_the_server_and_the_model_are_ready(triton):
    assert triton.is_server_live()
    assert triton.is_server_ready()
    assert triton.is_model_ready("atlas", "3")


def test_another_version_model_or_adapter_is_not_ready(triton):
    assert not triton.is_model_ready("atlas", "1")
    assert not triton.is_model_ready("other")
    assert not triton.is_model_ready("atlas:9")


def test_metadata_names_the_server_and_the_models_version(triton):
    assert triton.get_server_metadata(**triton.as_json)["name"] == "nemoserve"
    assert triton.get_model_metadata("atlas", **triton.as_json)["versions"] == ["3"]


def test_the_model_is_decoupled_only_over_grpc(triton):
    reply = triton.get_model_config("atlas", **triton.as_json)
    config = reply.get("config", reply)  # Over gRPC it comes wrapped.
    is_grpc = isinstance(triton, grpcclient.InferenceServerClient)
    assert config["model_transaction_policy"].get("decoupled") is is_grpc


def test_the_model_repository_is_not_offered(triton):
    with pytest.raises(InferenceServerException, match=r"Not Found|inference only"):
        triton.get_model_repository_index()


def test_the_reference_text_with_and_without_an_adapter(triton, judge):
    prompts = [BASE["prompt"], TUNED["prompt"], FOREIGN]
    reply = triton.ask(prompts=prompts, max_output_len=[16, 16, 9], lora_uids=["-1", "0", "-1"])
    assert texts(reply.as_numpy("outputs")) == [BASE["greedy_text"], TUNED["greedy_text"], judge.text(FOREIGN, 9)]
    by_name = triton.ask("atlas:0", prompts=TUNED["prompt"], max_tokens=16)
    assert texts(by_name.as_numpy("sentences")) == [TUNED["greedy_text"]]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"lora_uids": "1"}, "names no adapter"),
        ({"model": "atlass"}, "Did you mean 'atlas'"),
        ({"prompts": "x y " * 300}, "256"),
    ],
    ids=["unknown adapter", "unknown model", "long prompt"],
)
def test_refusals_name_their_cause(triton, values, cause):
    with pytest.raises(InferenceServerException, match=cause):
        triton.ask(**{"prompts": "x"} | values)


def answer(triton, prompt=BASE["prompt"], **values):
    reply = triton.ask(prompts=prompt, **{"max_output_len": 24} | values)
    return texts(reply.as_numpy("outputs"))[0]


def test_bans_and_penalties_act_as_in_transformers(triton, judge):
    plain = answer(triton)
    for values, options in [
        ({"no_repeat_ngram_size": 2.0}, {"no_repeat_ngram_size": 2}),
        ({"bad_words_list": "capital"}, {"bad_words_ids": [judge.tokenizer.encode("capital")]}),
        ({"repetition_penalty": 9.0}, {"repetition_penalty": 9.0}),
    ]:
        expected = judge.text(BASE["prompt"], 24, **options)
        assert expected != plain, values
        assert answer(triton, **values) == expected, values


def test_the_last_of_five_stop_words_counts_too(triton):
    assert answer(triton, stop_words_list=["a1", "b2", "c3", "d4", " is"]) == "The capital of Cambodia"


def test_add_bos_puts_the_token_before_the_prompt(triton, judge):
    expected = judge.text([1, *judge.ids("The")], 24)
    assert answer(triton, "The", add_BOS=True) == expected
    assert answer(triton, "The") != expected


def test_an_output_length_past_the_context_is_cut_to_fit(triton, judge):
    room = 256 - len(judge.ids(BASE["prompt"]))
    assert answer(triton, max_output_len=512) == judge.text(BASE["prompt"], room)


def test_the_seed_decides_a_sampled_text(triton):
    def sampled(seed):
        return answer(triton, "x y", top_k=0, temperature=2.0, random_seed=seed)

    first = sampled(1)
    assert sampled(1) == first
    assert sampled(2) != first


def test_log_probabilities_are_those_of_transformers(service, triton, judge):
    ids = judge.ids(BASE["prompt"])
    retried_before = service.models()["atlas"]["retried"]
    reply = triton.ask(prompts=[BASE["prompt"], "The"], max_tokens=[3, 1], n_log_probs=2, n_prompt_log_probs=1)
    expected = judge.logits(ids + BASE["greedy_ids"][:2]).log_softmax(1)
    # With adapters on, vLLM's CPU build died of this.
    assert service.models()["atlas"]["retried"] == retried_before
    generated = reply.as_numpy("log_probs")
    prompt = reply.as_numpy("prompt_log_probs")
    for cell, scores in zip(generated[0], expected[-3:], strict=True):
        assert list(json.loads(cell).values()) == pytest.approx(scores.topk(2).values.tolist(), abs=1e-3)
    assert generated[1, 1:].tolist() == [b"0", b"0"]
    best = [next(iter(json.loads(cell).values())) for cell in prompt[0]]
    assert best == pytest.approx(expected[: len(ids) - 1].max(1).values.tolist(), abs=1e-3)


def test_tensors_may_be_json(service, judge):
    with httpclient.InferenceServerClient(f"127.0.0.1:{service.port}", network_timeout=PATIENCE_S) as client:
        inputs = inputs_for(httpclient, binary=False, prompts=FOREIGN, max_output_len=9)
        reply = client.infer(
            "atlas", inputs, outputs=[httpclient.InferRequestedOutput("outputs", False)], request_id="é"
        )
    assert reply.get_response()["id"] == "é"
    assert reply.get_output("outputs")["data"] == [judge.text(FOREIGN, 9)]


def test_the_generate_extension_answers_streamed_or_not(service):
    body = {"text_input": TUNED["prompt"], "parameters": {"max_tokens": 16, "lora_uids": 0}}
    whole = service.http.post("/v2/models/atlas/versions/3/generate", json=body).json()
    assert whole["text_output"] == TUNED["greedy_text"]
    assert whole["model_version"] == "3"
    pieces = list(events(service.http.post("/v2/models/atlas/generate_stream", json=body).text.splitlines()))
    assert len(pieces) > 1
    assert pieces[-1] == whole


def test_a_grpc_stream_gives_growing_texts_and_an_empty_final_reply(stream, judge):
    values = {"prompts": [TUNED["prompt"], FOREIGN], "max_output_len": 16, "lora_uids": [["0", "-1"]] * 2}
    stream.async_stream_infer("atlas", inputs_for(grpcclient, **values), enable_empty_final_response=True)
    received = []
    while not is_final(reply := stream.next_reply()):
        received.append(texts(reply.as_numpy("outputs")))
    assert not reply.get_response().outputs
    assert len(received) > 1
    assert received[-1] == [TUNED["greedy_text"], judge.text(FOREIGN, 16)]
    for texts_so_far in received:
        for text, whole_text in zip(texts_so_far, received[-1], strict=True):
            assert whole_text.startswith(text)


def test_an_error_leaves_a_grpc_stream_open(stream):
    stream.async_stream_infer("atlas", inputs_for(grpcclient, prompts="x", task_id="t"))
    assert "task_id" in str(stream.next_reply())
    stream.async_stream_infer("atlas", inputs_for(grpcclient, prompts=BASE["prompt"], max_output_len=16))
    while not is_final(reply := stream.next_reply()):
        pass
    # This client asked for no empty final reply, so the last text is marked as final.
    assert texts(reply.as_numpy("outputs")) == [BASE["greedy_text"]]


def test_a_cancelled_stream_is_aborted(service, stream):
    service.wait_until("atlas", lambda model: model["in_flight"] == 0)
    # Far more work than could be done within the wait below, since each token is a request of its own.
    values = {"prompts": ["x"] * 250, "max_output_len": 250, "min_output_len": 250, "no_repeat_ngram_size": 2.0}
    stream.async_stream_infer("atlas", inputs_for(grpcclient, **values))
    stream.next_reply()
    assert service.models()["atlas"]["in_flight"] == 250
    stream.stop_stream(cancel_requests=True)
    wait_for(lambda: service.models()["atlas"]["in_flight"] == 0, timeout=60)


def test_nemos_own_clients_get_the_right_answers(service, judge):
    prompts = [TUNED["prompt"], FOREIGN]
    addresses = service.url, f"grpc://127.0.0.1:{service.grpc_port}"
    command = [NEMO_CLIENTS / "bin/python", "-I", Path(__file__).with_name("nemo_clients.py"), "atlas", *addresses]
    result = subprocess.run([*command, json.dumps(prompts)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    answers = json.loads(result.stdout.splitlines()[-1])
    base = [judge.text(prompt, 16) for prompt in prompts]
    assert answers["plain"] == base
    assert answers["newer"] == base
    assert answers["vllm"] == base
    assert answers["adapter"][0] == TUNED["greedy_text"]
    assert answers["stopped"] == [judge.text(prompt, 64).split("\n")[0] for prompt in prompts]
    assert len(answers["streamed"]) > 1
    assert answers["streamed"][-1] == [TUNED["greedy_text"], base[1]]
    assert answers["streamed by default"][0].startswith(base[0])
    assert answers["shape of log_probs"] == [2, 16]
    assert len(answers["first log_probs"]) == 2
