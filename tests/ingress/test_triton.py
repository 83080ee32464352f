"""Triton's routes share the OpenAI routes' limits, aborts and resumption. The engine is the counting one."""

import asyncio
import json
import pickle
from dataclasses import replace

import pytest

from nemoserve.errors import ReplicaLostError
from nemoserve.protocol.calls import Frame, ResponseHead
from nemoserve_ray import triton_servicer
from nemoserve_ray.ingress.models.phases import Observation
from tests.ingress.test_ingress import CARD, observe, running_model, service
from tests.support.ray_cluster import events

IDLE = Observation(card=replace(CARD, min_replicas=0))


def generate(client, route="generate", **fields):
    return client.post(f"/v2/models/m/{route}", json={"text_input": "x", "max_tokens": 3, **fields})


def event(text, head=False, last=False):
    body = b'data: {"created":1,"choices":[{"text":"%s"}]}\n\n' % text.encode()
    return Frame(ResponseHead(200, b"text/event-stream", "engine", None) if head else None, body, [len(text)], last)


async def test_the_server_is_ready_before_its_models_and_an_idle_model_is_ready():
    model, client = service(None, Observation())
    paths = ("health/live", "health/ready", "models/m/ready", "models/m/versions/2/ready", "models/other/ready")
    assert [(await client.get(f"/v2/{path}")).status_code for path in paths] == [200, 200, 503, 404, 404]
    observe(model, IDLE)
    assert (await client.get("/v2/models/m/versions/1/ready")).status_code == 200


async def test_errors_have_tritons_shape():
    client = service(running_model()[1].answer)[1]
    responses = [
        await client.post("/v2/models/m/infer", content=b"{"),
        await client.post("/v2/models/m/infer", content=b"{}", headers={"Inference-Header-Content-Length": "9"}),
        await generate(client, "generate_stream", top_p=7),
        await client.post("/v2/repository/index"),
    ]
    assert [each.status_code for each in responses] == [400, 400, 400, 404]
    assert all(type(each.json()["error"]) is str and len(each.json()) == 1 for each in responses)


@pytest.mark.parametrize("route", ["infer", "generate"])
async def test_a_body_saved_with_a_bom(route):
    prompts = {"name": "prompts", "datatype": "BYTES", "shape": [1, 1], "data": ["x"]}
    body = json.dumps({"inputs": [prompts]} if route == "infer" else {"text_input": "x"})

    async def call_replica(call):
        yield Frame(ResponseHead(200, b"application/json", "engine", None), b'{"choices":[{"text":"y"}]}', [], True)

    client = service(call_replica)[1]
    plain, saved = [
        await client.post(f"/v2/models/m/{route}", content=body.encode(each)) for each in ("utf-8", "utf-8-sig")
    ]
    assert saved.status_code == 200
    assert saved.content == plain.content


def test_a_grpc_request_survives_the_pickling_of_serves_python_proxy():
    request = triton_servicer.service_pb2.ModelInferRequest(model_name="m", inputs=[{"name": "prompts"}])
    assert pickle.loads(pickle.dumps(request)) == request


async def test_rows_count_against_the_queue_and_one_failure_aborts_the_rest():
    open_calls = set()

    async def call_replica(call):
        open_calls.add(token := object())
        try:
            yield await asyncio.Future()
        finally:
            open_calls.remove(token)

    model, client = service(call_replica)
    response = await generate(client, text_input=["x"] * 9)
    assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
    assert (open_calls, model.in_flight) == (set(), 0)


@pytest.mark.parametrize("fatal", [False, True])
async def test_a_stream_outlives_its_replica_or_ends_with_an_error(fatal):
    async def call_replica(call):
        if call.resumption is None:
            yield event("é", head=True)
            await asyncio.sleep(0)
        if call.resumption is None or fatal:
            await asyncio.sleep(0)
            raise ReplicaLostError("it was killed")
        yield event("🙂", head=True, last=True)

    received = list(events((await generate(service(call_replica)[1], "generate_stream")).text.splitlines()))
    assert received[0]["text_output"] == "é"
    assert "replica was lost" in received[-1]["error"] if fatal else received[-1]["text_output"] == "é🙂"


async def test_a_wake_up_goes_on_after_its_caller_has_left():
    calls = asyncio.Queue()

    async def call_replica(call):
        calls.put_nowait((call, started := asyncio.Event()))
        await started.wait()
        yield event("", head=True, last=True)

    model, client = service(call_replica, IDLE)
    request = asyncio.create_task(generate(client))
    await calls.get()
    request.cancel()
    probe, started = await asyncio.wait_for(calls.get(), 60)
    assert (probe.path, model.in_flight) == ("/health", 0)
    started.set()
