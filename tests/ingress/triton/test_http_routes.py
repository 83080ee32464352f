"""Triton's routes share the OpenAI routes' queue, aborts and resumption."""

import asyncio

import pytest

from nemoserve.errors import ReplicaLostError
from nemoserve.protocol.calls import Frame, ResponseHead
from nemoserve_ray.ingress.models.phases import DeploymentState
from tests.ingress.helpers import SCALED_TO_ZERO, client_of, served_model, set_state
from tests.support.ray_cluster import events


def generate(model, route="generate", **fields):
    return client_of(model).post(f"/v2/models/m/{route}", json={"text_input": "x", "max_tokens": 3, **fields})


def event_frame(text, first=False, last=False):
    """A frame of a streamed completion that has this text, as one token."""
    head = ResponseHead(200, b"text/event-stream", "engine", None) if first else None
    body = b'data: {"created":1,"choices":[{"text":"%s"}]}\n\n' % text.encode()
    return Frame(head, body, [len(text)], last)


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/v2/health/live", 200),
        ("/v2/health/ready", 200),
        ("/v2/models/m/ready", 503),
        ("/v2/models/m/versions/2/ready", 404),
        ("/v2/models/other/ready", 404),
    ],
)
async def test_the_server_is_ready_before_its_models(path, status):
    client = client_of(served_model(state=DeploymentState()))
    assert (await client.get(path)).status_code == status


async def test_a_model_is_ready_once_it_is_deployed_even_at_zero_replicas():
    model = served_model(state=DeploymentState())
    set_state(model, SCALED_TO_ZERO)
    assert (await client_of(model).get("/v2/models/m/versions/1/ready")).status_code == 200


async def test_rows_count_against_the_queue_and_one_failure_aborts_the_rest():
    open_calls = 0

    async def never_answers(call):
        nonlocal open_calls
        open_calls += 1
        try:
            yield await asyncio.Future()
        finally:
            open_calls -= 1

    model = served_model(never_answers)
    response = await generate(model, text_input=["x"] * 9)  # The replica and the queue have four places each.
    assert response.status_code == 429
    assert response.headers["Retry-After"] == "1"
    assert open_calls == 0
    assert model.queue.in_flight == 0


async def stream_that_loses_its_replica(can_resume):
    """The events of a stream whose first replica is lost after "é". Any other either adds "🙂" or is lost too."""

    async def call_replica(call):
        if call.resumption is None:
            yield event_frame("é", first=True)
            await asyncio.sleep(0)
        if call.resumption is None or not can_resume:
            await asyncio.sleep(0)
            raise ReplicaLostError("it was killed")
        yield event_frame("🙂", first=True, last=True)

    response = await generate(served_model(call_replica), "generate_stream")
    return list(events(response.text.splitlines()))


async def test_a_stream_outlives_its_replica():
    received = await stream_that_loses_its_replica(can_resume=True)
    assert received[0]["text_output"] == "é"
    assert received[-1]["text_output"] == "é🙂"


async def test_a_stream_that_loses_every_replica_ends_with_an_error():
    received = await stream_that_loses_its_replica(can_resume=False)
    assert received[0]["text_output"] == "é"
    assert "replica was lost" in received[-1]["error"]


async def test_a_wake_up_goes_on_after_its_caller_has_left():
    calls = asyncio.Queue()
    replica_started = asyncio.Event()

    async def call_replica(call):
        calls.put_nowait(call)
        await replica_started.wait()
        yield event_frame("", first=True, last=True)

    model = served_model(call_replica, SCALED_TO_ZERO)
    request = asyncio.create_task(generate(model))
    await calls.get()
    request.cancel()
    wake_up_call = await asyncio.wait_for(calls.get(), 60)
    assert wake_up_call.path == "/health"
    assert model.queue.in_flight == 0
    replica_started.set()
