"""The ingress's logic over the counting engine, with no Ray between them."""

import asyncio
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path

import httpx
import pytest

from nemoserve.engine.options import EngineSpec
from nemoserve.engine.requests import asgi_call
from nemoserve.engine.requests.bodies import why_not_resumable
from nemoserve.engine.running import RunningModel
from nemoserve.errors import ReplicaLostError
from nemoserve.protocol.calls import Call
from nemoserve_ray.ingress.http_app import http_app
from nemoserve_ray.ingress.models.phases import Observation, Phase, condition_of
from nemoserve_ray.ingress.models.served_model import ServedModel
from nemoserve_ray.model.deployment_info import DeploymentInfo
from nemoserve_ray.model.placement import Placement
from tests.support.fake_engine import FakeBackend, counted
from tests.support.ray_cluster import events, text_of

PLACEMENT = Placement([{"GPU": 1}], "STRICT_PACK", {"GPU": 1})
CARD = DeploymentInfo(
    "build", 256, 1, 1, capacity=4, max_queued_requests=4, max_wait_s=60, max_retries=2, placement=PLACEMENT
)
RUNNING = Observation(card=CARD, target=1, running=1)


def running_model(weights="/weights"):
    backend = FakeBackend()
    return backend, RunningModel(backend, EngineSpec(Path("/none"), {"model": weights}, {}))


def observe(model, seen):
    model.update(seen, condition_of(seen, [], now=0))


def service(call_replica, seen=RUNNING):
    model = ServedModel("m", call_replica, None)
    observe(model, seen)
    return model, httpx.AsyncClient(transport=httpx.ASGITransport(http_app({"m": model})), base_url="http://ingress")


def losing(gate, times, successor="/weights"):
    """Replicas of which the first few are lost after one frame, while the stream waits at its gate."""
    calls = []

    async def call_replica(call):
        calls.append(call)
        if len(calls) > times:
            gate.touch()
        async with aclosing(running_model(successor if len(calls) > 1 else "/weights")[1].answer(call)) as frames:
            if len(calls) <= times:
                if len(calls) == 1 and b'"stream":true' in call.body:
                    yield await anext(frames)
                raise ReplicaLostError("it was killed")
            async for frame in frames:
                yield frame

    return calls, call_replica


async def complete(client, **fields):
    return await client.post("/v1/completions", json={"model": "m", "max_tokens": 8, **fields})


async def stream(call_replica, gate, **fields):
    response = await complete(service(call_replica)[1], stream=True, user=str(gate), **fields)
    return list(events(response.text.splitlines()))


@pytest.mark.parametrize("times", [1, 2])
async def test_a_stream_goes_on_from_the_tokens_sent(times, tmp_path):
    calls, call_replica = losing(tmp_path / "gate", times)
    received = await stream(call_replica, tmp_path / "gate")
    assert (text_of(received), received[-1]) == (counted(8), "[DONE]")
    assert calls[-1].resumption.token_ids == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("times", "successor", "fields", "cause"),
    [
        (3, "/weights", {}, "used up its retries"),
        (1, "/weights", {"n": 2}, "it uses `n`"),
        (1, "/other-weights", {}, "other weights"),
    ],
)
async def test_a_stream_that_cannot_go_on_exactly_ends_in_an_error(times, successor, fields, cause, tmp_path):
    received = await stream(losing(tmp_path / "gate", times, successor)[1], tmp_path / "gate", **fields)
    assert text_of(received) == counted(4)
    assert "[DONE]" not in received
    assert cause in received[-1]["error"]["message"]


async def test_an_unstreamed_request_is_sent_again_whatever_it_uses(tmp_path):
    response = await complete(service(losing(tmp_path / "gate", 2)[1])[1], seed=1, n=2)
    assert response.json()["choices"][0]["text"] == counted(8)


@pytest.mark.parametrize(
    "fields",
    [
        {"seed": 0},
        {"logprobs": 0},
        {"echo": True},
        {"presence_penalty": 0.1},
        {"tools": [{}]},
        {"bad_words": ["x"]},
        {"next_years_option": 1},
    ],
)
def test_what_cannot_be_resumed(fields):
    assert next(iter(fields)) in why_not_resumable(fields)


def test_defaults_that_clients_spell_out_can_be_resumed():
    spelled = {
        "n": 1,
        "presence_penalty": 0.0,
        "logprobs": False,
        "tools": [],
        "user": None,
        "response_format": {"type": "text"},
    }
    assert why_not_resumable(spelled | {"temperature": 0, "seed": 5}) is None


async def test_the_first_text_and_the_end_never_wait_and_leaving_aborts(tmp_path, monkeypatch):
    monkeypatch.setattr(asgi_call, "JOIN_INTERVAL_S", 10**6)
    backend, model = running_model()
    call = Call("/v1/completions", b'{"stream": true, "max_tokens": 8, "user": "%s"}' % bytes(tmp_path / "gate"), "id")
    async with aclosing(model.answer(call)) as frames:
        assert (await anext(frames)).token_ids == [0, 1, 2, 3]
    await asyncio.gather(*asgi_call._running)
    async with aclosing(model.answer(call)) as frames:
        await anext(frames)
        (tmp_path / "gate").touch()
        assert [(frame.token_ids, frame.last) async for frame in frames] == [([4, 5, 6, 7], True)]
    assert backend.generating == 0


async def test_a_client_that_stops_reading_stops_the_handler_and_loses_nothing():
    backend, model = running_model()
    async with aclosing(model.answer(Call("/v1/completions", b'{"stream": true, "max_tokens": 9999}', "id"))) as frames:
        received = [await anext(frames)]
        for _ in range(100):  # The counting engine waits for nothing else.
            await asyncio.sleep(0)
        assert backend.generating == 1
        received += [frame async for frame in frames]
    assert max(len(frame.body) for frame in received) < asgi_call.MAX_HELD_BYTES + 1000
    assert text_of(events(b"".join(frame.body for frame in received).decode().splitlines())) == counted(9999)


async def test_a_held_request_is_served_once_the_model_is_deployed_or_told_why_not():
    for outcome, status in ((RUNNING, 200), (Observation(build_error="the file is truncated"), 503)):
        model, client = service(running_model()[1].answer, Observation())
        request = asyncio.create_task(complete(client))
        while not model.in_flight:  # noqa: ASYNC110
            await asyncio.sleep(0)
        observe(model, outcome)
        assert ((await request).status_code, model.in_flight) == (status, 0)
    assert "the file is truncated" in request.result().text


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("POST", "/v1/completions", b"", 400),
        ("POST", "/v1/completions", b"[]", 400),
        ("POST", "/v1/completions", b"\xff\xfe", 400),
        ("POST", "/v1/completions", b"[" * 100_000, 400),
        ("POST", "/v1/completions", b'{"model": ["m"]}', 400),
        ("POST", "/v1/completions", b'{"model": "n"}', 404),
        ("GET", "/v1/completions", b"", 405),
        ("GET", "/v1/models/n", b"", 404),
        ("POST", "/v1/load_lora_adapter", b'{"model": "m"}', 404),
    ],
    ids=lambda value: str(value)[:24],
)
async def test_errors_have_openais_shape(method, path, body, status):
    response = await service(None)[1].request(method, path, content=body)
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}


async def test_a_body_saved_with_a_bom():
    response = await service(running_model()[1].answer)[1].post(
        "/v1/completions", content=b'\xef\xbb\xbf{"model": "m"}\r\n'
    )
    assert response.json()["choices"][0]["text"] == counted(4)


AT_REST = Observation(card=replace(CARD, min_replicas=0))


@pytest.mark.parametrize(
    ("seen", "phase", "ready"),
    [
        (Observation(), Phase.PREPARING, False),
        (Observation(preparation={"percent": 40}), Phase.CONVERTING, False),
        (Observation(card=CARD, target=1, starting=1), Phase.STARTING, False),
        (RUNNING, Phase.READY, True),
        (AT_REST, Phase.IDLE, True),
        (replace(AT_REST, target=1, starting=1), Phase.STARTING, True),
        (replace(AT_REST, start_error={"error": "no", "time": -1}), Phase.FAILED, False),
        (replace(AT_REST, start_error={"error": "no", "time": -1000}), Phase.IDLE, True),
        (replace(AT_REST, build_error="a broken update"), Phase.IDLE, True),
    ],
)
async def test_readiness(seen, phase, ready):
    model, client = service(None, seen)
    assert (model.condition.phase, (await client.get("/ready")).status_code) == (phase, 200 if ready else 503)
