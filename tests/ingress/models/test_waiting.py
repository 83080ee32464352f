"""What becomes of a request that comes while its model has no replica."""

import asyncio
import logging
from dataclasses import replace

import pytest

from nemoserve import background
from nemoserve_ray.ingress.models.phases import DeploymentState
from nemoserve_ray.ingress.models.served_model import ServedModel
from tests.ingress.helpers import (
    INFO,
    RUNNING,
    client_of,
    complete,
    counting_replica,
    json_frame,
    let_tasks_run,
    served_model,
    set_state,
)


@pytest.fixture
def serve_log(caplog):
    """`caplog` for Serve's logger, which passes nothing on to the root logger."""
    logger = logging.getLogger("ray.serve")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


async def start_waiting_request(model):
    request = asyncio.create_task(complete(client_of(model)))
    while not model.queue.in_flight:  # noqa: ASYNC110
        await asyncio.sleep(0)
    return request


async def test_a_waiting_request_is_served_once_the_model_is_deployed():
    model = served_model(counting_replica(), DeploymentState())
    request = await start_waiting_request(model)
    set_state(model, RUNNING)
    assert (await request).status_code == 200
    assert model.queue.in_flight == 0


async def test_a_waiting_request_is_told_why_the_model_failed():
    model = served_model(counting_replica(), DeploymentState())
    request = await start_waiting_request(model)
    set_state(model, DeploymentState(build_error="the file is truncated"))
    response = await request
    assert response.status_code == 503
    assert "the file is truncated" in response.text
    assert model.queue.in_flight == 0


async def test_a_wait_ends_after_max_wait_s_even_with_no_news_of_the_model():
    async def never_answers(call):
        yield await asyncio.Future()

    model = served_model(never_answers, replace(RUNNING, info=replace(INFO, max_wait_s=0), running=0))
    request = asyncio.create_task(complete(client_of(model)))
    await let_tasks_run()
    model.tick()
    assert (await request).status_code == 503


@pytest.mark.parametrize(
    "state",
    [DeploymentState(), replace(RUNNING, info=replace(INFO, has_adapters=True))],
    ids=["not deployed", "its Converter has not answered"],
)
async def test_an_adapter_is_not_said_to_be_missing_before_the_adapters_are_known(state):
    model = ServedModel("m", None, lambda *_: asyncio.Future())
    set_state(model, state)
    response = await client_of(model).get("/v1/models/m:tuned")
    model.adapters.enable(False)
    assert response.status_code == 503
    assert "Retry-After" in response.headers


async def test_an_adapter_of_a_model_without_adapters_is_missing():
    assert (await client_of(served_model()).get("/v1/models/m:tuned")).status_code == 404


async def test_a_wake_up_that_fails_is_logged_and_tried_again(monkeypatch, serve_log):
    monkeypatch.setattr(background, "RESTART_DELAY_S", 0)
    calls = []

    async def fails_once(call):
        calls.append(call)
        if len(calls) == 1:
            raise RuntimeError("a surprise")
        yield json_frame()

    model = served_model(fails_once, replace(RUNNING, running=0))
    model.queue.keep_waking()
    await let_tasks_run()
    assert "a surprise" in serve_log.text
    assert len(calls) == 2
