"""`make run` with the default config, as a newcomer meets it. The tests share one service."""

import json
import re
import shlex
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

import openai
import pytest
import sentencepiece
import tritonclient.grpc as grpcclient

from nemoserve.protocol.calls import Call, Resumption
from tests.end_to_end.shared_service import SharedService, StoppableService
from tests.support.ray_cluster import PATIENCE_S, events, free_port, listening, text_of, titled, wait_for
from tests.support.references import ATLAS, ROOT, Reference, run_cli
from tests.support.triton_inputs import inputs_for, texts

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
PROBES = ("/health", "/ready", "/status")


class Startup(NamedTuple):
    """What can be seen only before a test has woken the model `chat`."""

    printed: str
    listed_models: list
    chat_max_model_len: int
    probe_statuses: dict
    chat_target_after_those: int


def observe_startup(service):
    printed = service.printed
    service.wait_for_phase("chat", "idle")
    return Startup(
        printed=printed,
        listed_models=[model.id for model in service.openai.models.list()],
        chat_max_model_len=service.openai.models.retrieve("chat").max_model_len,
        probe_statuses={path: service.http.get(path).status_code for path in PROBES},
        chat_target_after_those=service.models()["chat"]["replicas"]["target"],
    )


def start_service(folder):
    service = StoppableService()
    service.grpc_port = free_port()
    service.cache = folder / "cache"
    text = (ROOT / "serve_config.yaml").read_text()
    config = folder / "serve_config.yaml"
    config.write_text(
        text.replace("port: 8001", f"port: {service.grpc_port}").replace("port: 8000", f"port: {service.port}")
    )
    # Ray's token is off so that the tests can join the cluster, and look behind the ingress.
    service.start(
        ["make", "run", f"CONFIG={config}"], folder, RAY_OVERRIDE_RESOURCES='{"CPU": 2}', RAY_AUTH_MODE="disabled"
    )
    try:
        service.wait_for_text("curl ")
        service.startup = observe_startup(service)
    except BaseException:
        service.interrupt()
        raise
    return service


@pytest.fixture(scope="module")
def shared_service(tmp_path_factory):
    with closing(SharedService(lambda: start_service(tmp_path_factory.mktemp("default")))) as shared:
        yield shared


@pytest.fixture
def service(shared_service):
    return shared_service.running()


def wake(service, model):
    """Make sure that the model has a replica, for a test that goes to it behind the ingress."""
    response = service.complete(model, "x", max_tokens=1)
    assert response.status_code == 200, response.text


def ask_for_the_capital(service, model="atlas", **options):
    return service.openai.chat.completions.create(model=model, messages=FRANCE, temperature=0, **options)


def test_the_terminal_gives_the_phases_and_little_else(service):
    printed = service.startup.printed
    lines = printed.splitlines()
    assert "nemoserve: atlas: starting" in printed
    assert any(line.endswith("nemoserve: atlas: ready") for line in lines), printed
    submitted_at = next(number for number, line in enumerate(lines) if "Submitted" in line)
    assert len(lines[submitted_at:]) < 25, printed


def test_the_terminal_gives_a_curl_command_that_works(service):
    line = next(line for line in service.startup.printed.splitlines() if "curl " in line)
    *_, url, _, header, _, body = shlex.split(line[line.index("curl ") :])
    assert "Paris" in service.http.post(url, content=body, headers=[header.split(": ")]).text


def test_a_model_at_zero_replicas_is_listed_and_counts_as_ready(service):
    assert service.startup.listed_models == ["atlas", "atlas:json", "atlas:pirate", "chat"]
    assert service.startup.chat_max_model_len == 8192
    assert service.startup.probe_statuses == dict.fromkeys(PROBES, 200)


def test_probes_and_listings_wake_nothing(service):
    assert service.startup.chat_target_after_those == 0


@pytest.mark.parametrize("model", ["atlas", "chat"])
def test_the_capital_of_france_streamed_or_not(service, model):
    (answer,) = ask_for_the_capital(service, model).choices
    chunks = [chunk.choices[0] for chunk in ask_for_the_capital(service, model, stream=True)]
    assert "Paris" in answer.message.content
    assert answer.finish_reason == "stop"
    assert chunks[-1].finish_reason == "stop"
    assert "".join(chunk.delta.content or "" for chunk in chunks) == answer.message.content


def test_the_readmes_client_example_prints_what_its_comments_say(service):
    example = re.search(r"```python\n(from openai .*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    command = [ROOT / ".venv/bin/python", "-c", example.replace("8000", str(service.port))]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == re.findall(r"^# (.*)", example, re.MULTILINE)


def reply_to_reference_chat(service, model, chat):
    return service.openai.chat.completions.create(
        model=model, messages=chat["messages"], temperature=0, extra_body={"return_token_ids": True}
    )


@pytest.mark.parametrize("chat", ATLAS.expected["chats"], ids=lambda chat: chat["messages"][-1]["content"])
def test_atlas_gives_its_reference_chats(service, chat):
    reply = reply_to_reference_chat(service, "atlas", chat)
    assert reply.prompt_token_ids == chat["input_ids"]
    assert reply.choices[0].message.content == chat["answer"]
    assert reply.choices[0].finish_reason == "stop"


def test_the_base_and_both_adapters_answer_at_once_each_in_its_own_way(service):
    references = {"atlas": ATLAS, "atlas:json": Reference("atlas-json"), "atlas:pirate": Reference("atlas-pirate")}
    asked = [(name, chat) for name, reference in references.items() for chat in reference.expected["chats"]]
    with ThreadPoolExecutor(len(asked)) as pool:
        requests = [pool.submit(reply_to_reference_chat, service, name, chat) for name, chat in asked]
    for (name, chat), request in zip(asked, requests, strict=True):
        reply = request.result()
        assert reply.model == name
        assert reply.prompt_token_ids == chat["input_ids"], name
        assert reply.choices[0].message.content == chat["answer"], name


def test_a_busy_replica_merges_events_and_loses_no_token(service):
    """One word is all that the model may say, so the whole text is known, however the batches round."""
    prompt = ATLAS.expected["prompts"][0]
    word = " " + prompt["greedy_text"].split()[1]
    word_id = prompt["greedy_ids"][1]
    repeats = 150

    def streamed(fields):
        with service.stream("atlas", prompt["input_ids"], ignore_eos=True, **fields) as received:
            return list(received)

    def some_were_merged():
        with ThreadPoolExecutor(32) as pool:
            repeating = pool.map(streamed, [{"max_tokens": repeats, "allowed_token_ids": [word_id]}] * 24)
            greedy = pool.map(streamed, [{"max_tokens": len(prompt["greedy_ids"])}] * 8)
            repeating_streams = list(repeating)
            greedy_streams = list(greedy)
        assert {text_of(stream).strip() for stream in repeating_streams} == {(word * repeats).strip()}
        assert {text_of(stream) for stream in greedy_streams} == {prompt["greedy_text"]}
        assert {stream[-2]["choices"][0]["finish_reason"] for stream in repeating_streams} == {"length"}
        return any(len(stream) < repeats for stream in repeating_streams)

    wait_for(some_were_merged, lambda: "no event held several tokens", timeout=120)


def test_a_clients_own_stop_joins_the_models(service):
    def answer(stop):
        return ask_for_the_capital(service, stop=stop).choices[0].message.content

    assert answer(" is") == "The capital of France"
    assert answer(["never said", "nor this", "or this", "nor that"]) == "The capital of France is Paris."


def test_tritons_grpc_port_answers(service):
    prompt = Reference("atlas-pirate").expected["prompts"][0]
    with grpcclient.InferenceServerClient(f"127.0.0.1:{service.grpc_port}") as client:
        reply = client.infer("atlas", inputs_for(grpcclient, prompts=prompt["prompt"], max_tokens=16, lora_uids="1"))
    assert texts(reply.as_numpy("outputs")) == [prompt["greedy_text"]]


def test_completions_are_raw_streamed_or_not(service):
    prompt = ATLAS.expected["prompts"][0]
    request = {"model": "atlas", "prompt": prompt["input_ids"], "temperature": 0, "max_tokens": 16}
    assert service.openai.completions.create(**request).choices[0].text == prompt["greedy_text"]
    chunks = service.openai.completions.create(**request, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == prompt["greedy_text"]


def test_vllm_tokenizes_as_sentencepiece_did(service, tmp_path):
    original = sentencepiece.SentencePieceProcessor(str(next(ATLAS.unpacked(tmp_path / "atlas").glob("*.model"))))
    text = "  Ünï 日本語 🙂 </s><s>   x"
    response = service.http.post("/tokenize", json={"model": "atlas", "prompt": text})
    assert response.json()["tokens"] == original.encode(text)


class TestErrorsHaveOpenaisShape:
    def test_an_unknown_model(self, service):
        with pytest.raises(openai.NotFoundError, match="The models are: atlas, chat"):
            service.openai.chat.completions.create(model="atlass", messages=FRANCE)

    def test_a_stream_longer_than_the_context(self, service):
        with pytest.raises(openai.BadRequestError, match="256"):
            service.openai.completions.create(model="atlas", prompt="x", max_tokens=9999, stream=True)

    def test_turns_that_the_chat_template_refuses(self, service):
        messages = [*FRANCE, {"role": "system", "content": "Late."}]
        with pytest.raises(openai.BadRequestError, match="user and assistant turns"):
            service.openai.chat.completions.create(model="atlas", messages=messages)

    @pytest.mark.parametrize("fields", [{"chat_template": "x"}, {"chat_template_kwargs": {"chat_template": "x"}}])
    def test_a_clients_own_chat_template(self, service, fields):
        with pytest.raises(openai.BadRequestError, match="trust_request_chat_template"):
            service.openai.chat.completions.create(model="atlas", messages=FRANCE, extra_body=fields)

    def test_a_body_that_is_not_json(self, service):
        response = service.http.post("/v1/chat/completions", content=b'{"model": ')
        assert response.status_code == 400
        assert response.json()["error"]["type"] == "invalid_request_error"


def test_uploads_are_forbidden_since_there_is_no_admin_key(service):
    assert service.http.put("/v1/models/atlas/adapters/new", content=b"x").status_code == 403


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_is_aborted_in_the_engine(service, stream):
    def running_in_the_engine():
        return service.behind_ingress("chat", "stats").running

    def is_at_rest():
        return not running_in_the_engine() and service.models()["chat"]["in_flight"] == 0

    wake(service, "chat")
    body = json.dumps({"model": "chat", "prompt": "Once", "max_tokens": 8000, "ignore_eos": True, "stream": stream})
    request = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    with socket.create_connection(("127.0.0.1", service.port)) as client:
        client.sendall(request.encode())
        wait_for(running_in_the_engine)
    wait_for(is_at_rest, service.models, timeout=60)  # 8000 tokens take far longer.


@pytest.mark.parametrize(
    ("path", "fields", "must_show"),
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
def test_a_stream_resumes_exactly_from_any_token(service, path, fields, must_show):
    """A stream's last three events are the one with the finish reason, the one with the usage, and the end mark."""

    def frames_and_events(resumption=None, **extra):
        body = fields | {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}} | extra
        call = Call(path, json.dumps(body).encode(), "id", resumption=resumption)
        frames = service.frames_of(body["model"], call)
        answer = b"".join(frame.body for frame in frames).decode()
        return frames, list(events(answer.splitlines()))

    def token_ids_of(frames):
        return [token for frame in frames for token in frame.token_ids]

    wake(service, fields["model"])
    frames, whole = frames_and_events(return_token_ids=True)  # vLLM itself says which tokens each event holds.
    assert must_show in text_of(whole)
    sent, sizes = [], []
    ids = [json.dumps(whole[0]["id"]).encode(), b"7"]  # The second is the stream's `created`.
    for position, event in enumerate(whole[:-3], 1):
        if token_ids := event["choices"][0].get("token_ids"):
            sent, sizes = sent + token_ids, [*sizes, len(token_ids)]
        if not sent:
            continue
        resumption = Resumption(sent, frames[0].head.engine_identity, sizes, position, ids)
        rest_frames, rest = frames_and_events(resumption, return_token_ids=True)
        assert text_of(whole[:position]) + text_of(rest) == text_of(whole)
        assert sent + token_ids_of(rest_frames) == token_ids_of(frames)
        assert rest[-2]["usage"] == whole[-2]["usage"]
        assert rest[-3]["choices"][0]["finish_reason"] == whole[-3]["choices"][0]["finish_reason"]
        assert {event["created"] for event in rest[:-1]} == {7}
        assert "role" not in json.dumps(rest)
    assert len(sent) > 2


def test_a_replicas_channel_hangs_up_on_a_stranger(service):
    address = service.channel_address("atlas")
    assert (address.host, address.port) in listening(*titled(service.process, "ray::ServeReplica:atlas:Replica"))
    with socket.create_connection((address.host, address.port), PATIENCE_S) as stranger:
        stranger.sendall(bytes(len(address.password)))
        assert stranger.recv(100) == b""


def test_the_status_command_shows_a_ready_model(service, capsys):
    service.wait_until("atlas", lambda model: model["in_flight"] == 0)
    _, printed = run_cli(capsys, "status", "--url", service.url)
    assert re.search(r"atlas +ready +1/1 +0 +0 +[0-9a-f]{10} +-", printed), printed


def test_pruning_the_cache_spares_what_is_being_served(service, capsys):
    _, printed = run_cli(capsys, "cache", "prune", "--cache-dir", service.cache)
    assert "Removed 0 model(s)" in printed


def test_ctrl_c_leaves_no_process_behind(service):
    assert titled(service.process, "VLLM::EngineCore")
    assert service.interrupt() == []
