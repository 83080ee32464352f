"""`make run` with the default config, as a newcomer meets it. The tests share one service and run in order."""

import json
import re
import shlex
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import sentencepiece
import tritonclient.grpc as grpcclient

from nemoserve.protocol.calls import Call, Resumption
from tests.support.ray_cluster import Terminal, events, free_port, text_of, wait_for
from tests.support.references import ATLAS, ROOT, Reference, run_cli
from tests.support.triton_inputs import inputs_for, texts

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder, service = tmp_path_factory.mktemp("default"), Terminal()
    config = folder / "serve_config.yaml"
    text, service.grpc_port = (ROOT / "serve_config.yaml").read_text(), free_port()
    config.write_text(text.replace("port: 8000", f"port: {service.port}").replace("8001", str(service.grpc_port)))
    service.cache = folder / "cache"
    # Ray's token is off so that the tests can join the cluster, and look behind the ingress.
    service.start(
        ["make", "run", f"CONFIG={config}"], folder, RAY_OVERRIDE_RESOURCES='{"CPU": 2}', RAY_AUTH_MODE="disabled"
    )
    try:
        service.wait_for_text("curl ")
        yield service
    finally:
        service.interrupt()


def call_replica(service, model, call):
    frames = service.behind_ingress(model, "answer", call)
    return frames, b"".join(frame.body for frame in frames).decode()


def test_the_terminal_gives_the_phases_and_a_curl_that_works(service):
    lines = service.printed.splitlines()
    assert any(line.endswith("nemoserve: atlas: ready") for line in lines)
    assert "nemoserve: atlas: starting" in service.printed
    assert len(lines[next(n for n, line in enumerate(lines) if "Submitted" in line) :]) < 25, service.printed
    *_, url, _, header, _, body = shlex.split(next(line[line.index("curl ") :] for line in lines if "curl " in line))
    assert "Paris" in service.http.post(url, content=body, headers=[header.split(": ")]).text


def test_probes_and_listings_wake_nothing(service):
    service.wait_for_phase("chat", "idle")
    assert [model.id for model in service.openai.models.list()] == ["atlas", "atlas:json", "atlas:pirate", "chat"]
    assert service.openai.models.retrieve("chat").max_model_len == 8192
    assert [service.http.get(path).status_code for path in ("/health", "/ready", "/status")] == [200] * 3
    assert service.models()["chat"]["replicas"]["target"] == 0


@pytest.mark.parametrize("model", ["atlas", "chat"])
def test_the_capital_of_france(service, model):
    (answer,) = service.openai.chat.completions.create(model=model, messages=FRANCE, temperature=0).choices
    chunks = [
        each.choices[0]
        for each in service.openai.chat.completions.create(model=model, messages=FRANCE, temperature=0, stream=True)
    ]
    assert "Paris" in answer.message.content
    assert (answer.finish_reason, chunks[-1].finish_reason) == ("stop", "stop")
    assert "".join(chunk.delta.content or "" for chunk in chunks) == answer.message.content


def test_the_readmes_client_example(service):
    example = re.search(r"```python\n(from openai .*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    command = [ROOT / ".venv/bin/python", "-c", example.replace("8000", str(service.port))]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == re.findall(r"^# (.*)", example, re.MULTILINE)


@pytest.mark.parametrize("chat", ATLAS.expected["chats"], ids=lambda chat: chat["messages"][-1]["content"])
def test_atlas_gives_its_reference_chats(service, chat):
    reply = service.openai.chat.completions.create(
        model="atlas", messages=chat["messages"], temperature=0, extra_body={"return_token_ids": True}
    )
    assert reply.prompt_token_ids == chat["input_ids"]
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (chat["answer"], "stop")


def test_the_base_and_both_adapters_answer_at_once_each_in_its_own_way(service):
    references = {"atlas": ATLAS, "atlas:json": Reference("atlas-json"), "atlas:pirate": Reference("atlas-pirate")}
    asked = [(name, chat) for name, reference in references.items() for chat in reference.expected["chats"]]

    def ask(name, chat):
        reply = service.openai.chat.completions.create(
            model=name, messages=chat["messages"], temperature=0, extra_body={"return_token_ids": True}
        )
        return reply.model, reply.prompt_token_ids, reply.choices[0].message.content

    with ThreadPoolExecutor(len(asked)) as pool:
        answers = list(pool.map(ask, *zip(*asked, strict=True)))
    assert answers == [(name, chat["input_ids"], chat["answer"]) for name, chat in asked]


def test_a_busy_replica_merges_events_and_loses_no_token(service):
    """One word is all that the model may say, so the whole text is known, however the batches round."""
    prompt = ATLAS.expected["prompts"][0]
    word, word_id = " " + prompt["greedy_text"].split()[1], prompt["greedy_ids"][1]

    def streamed(fields):
        with service.stream("atlas", prompt["input_ids"], ignore_eos=True, **fields) as received:
            return list(received)

    def some_were_merged():
        with ThreadPoolExecutor(32) as pool:
            repeated = pool.map(streamed, [{"max_tokens": 150, "allowed_token_ids": [word_id]}] * 24)
            greedy = pool.map(streamed, [{"max_tokens": len(prompt["greedy_ids"])}] * 8)
            repeated, greedy = list(repeated), list(greedy)
        assert {text_of(each).strip() for each in repeated} == {(word * 150).strip()}
        assert {text_of(each) for each in greedy} == {prompt["greedy_text"]}
        assert {each[-2]["choices"][0]["finish_reason"] for each in repeated} == {"length"}
        return any(len(each) < 150 for each in repeated)

    wait_for(some_were_merged, lambda: "no event held several tokens", 120)


def test_a_clients_own_stop_joins_the_models(service):
    def answer(stop):
        return service.openai.chat.completions.create(model="atlas", messages=FRANCE, temperature=0, stop=stop).choices[
            0
        ]

    assert answer(" is").message.content == "The capital of France"
    assert (
        answer(["never said", "nor this", "or this", "nor that"]).message.content == "The capital of France is Paris."
    )


def test_tritons_grpc_port(service):
    prompt = Reference("atlas-pirate").expected["prompts"][0]
    with grpcclient.InferenceServerClient(f"127.0.0.1:{service.grpc_port}") as client:
        reply = client.infer("atlas", inputs_for(grpcclient, prompts=prompt["prompt"], max_tokens=16, lora_uids="1"))
    assert texts(reply.as_numpy("outputs")) == [prompt["greedy_text"]]


def test_completions_are_raw_streamed_or_not(service):
    prompt = ATLAS.expected["prompts"][0]
    request = {"model": "atlas", "prompt": prompt["input_ids"], "temperature": 0, "max_tokens": 16}
    assert service.openai.completions.create(**request).choices[0].text == prompt["greedy_text"]
    assert (
        "".join(each.choices[0].text for each in service.openai.completions.create(**request, stream=True))
        == prompt["greedy_text"]
    )


def test_vllm_tokenizes_as_sentencepiece_did(service, tmp_path):
    original = sentencepiece.SentencePieceProcessor(str(next(ATLAS.unpacked(tmp_path / "atlas").glob("*.model"))))
    text = "  Ünï 日本語 🙂 </s><s>   x"
    assert service.http.post("/tokenize", json={"model": "atlas", "prompt": text}).json()["tokens"] == original.encode(
        text
    )


def test_errors_have_openais_shape(service):
    with pytest.raises(openai.NotFoundError, match="The models are: atlas, chat"):
        service.openai.chat.completions.create(model="atlass", messages=FRANCE)
    with pytest.raises(openai.BadRequestError, match="256"):
        service.openai.completions.create(model="atlas", prompt="x", max_tokens=9999, stream=True)
    with pytest.raises(openai.BadRequestError, match="user and assistant turns"):
        service.openai.chat.completions.create(
            model="atlas", messages=[*FRANCE, {"role": "system", "content": "Late."}]
        )
    for untrusted in ({"chat_template": "x"}, {"chat_template_kwargs": {"chat_template": "x"}}):
        with pytest.raises(openai.BadRequestError, match="trust_request_chat_template"):
            service.openai.chat.completions.create(model="atlas", messages=FRANCE, extra_body=untrusted)
    assert service.http.put("/v1/models/atlas/adapters/new", content=b"x").status_code == 403
    response = service.http.post("/v1/chat/completions", content=b'{"model": ')
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_is_aborted_in_the_engine(service, stream):
    def running():
        return service.behind_ingress("chat", "stats").running

    body = json.dumps({"model": "chat", "prompt": "Once", "max_tokens": 8000, "ignore_eos": True, "stream": stream})
    with socket.create_connection(("127.0.0.1", service.port)) as client:
        client.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_for(running)
    wait_for(lambda: not running() and service.models()["chat"]["in_flight"] == 0, timeout=60)  # 8000 take far longer.


@pytest.mark.parametrize(
    ("path", "request_", "must_show"),
    [
        ("/v1/chat/completions", {"model": "atlas", "messages": FRANCE}, "Paris."),
        (
            "/v1/completions",
            {"model": "atlas", "prompt": ATLAS.expected["chats"][1]["input_ids"], "stop": "n is T"},
            "Japa",
        ),
        ("/v1/completions", {"model": "chat", "prompt": "龍🦊 " * 5 + "龍🦊", "max_tokens": 8}, " 龍🦊"),
    ],
    ids=["chat", "stop string", "inside a character"],
)
def test_a_stream_resumes_exactly_from_any_token(service, path, request_, must_show):
    def run(resumption=None, **extra):
        body = request_ | {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}} | extra
        frames, answer = call_replica(
            service, body["model"], Call(path, json.dumps(body).encode(), "id", resumption=resumption)
        )
        return frames, list(events(answer.splitlines()))

    frames, whole = run(return_token_ids=True)  # vLLM itself says which tokens each event holds.
    assert must_show in text_of(whole)
    all_ids = [token for frame in frames for token in frame.token_ids]
    sent = []
    for position, event in enumerate(whole[:-3], 1):
        if sent := sent + (event["choices"][0].get("token_ids") or []):
            rest_frames, rest = run(Resumption(sent, frames[0].head.engine_identity, b'"created":7'))
            assert text_of(whole[:position]) + text_of(rest) == text_of(whole)
            assert sent + [token for frame in rest_frames for token in frame.token_ids] == all_ids
            assert rest[-2]["usage"] == whole[-2]["usage"]
            assert rest[-3]["choices"][0]["finish_reason"] == whole[-3]["choices"][0]["finish_reason"]
            assert {event["created"] for event in rest[:-1]} == {7}
            assert "role" not in json.dumps(rest)
    assert len(sent) > 2


def test_status_and_cache_commands(service, capsys):
    assert re.search(r"atlas +ready +1/1 +0 +0 +-", run_cli(capsys, "status", "--url", service.url)[1])
    assert "Removed 0 model(s)" in run_cli(capsys, "cache", "prune", "--cache-dir", service.cache)[1]


def test_ctrl_c_leaves_no_process_behind(service):
    assert any("EngineCore" in process.name() for process in service.process.children(recursive=True))
    assert service.interrupt() == []
