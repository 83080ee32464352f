"""An ingress with no Ray behind it: its models call a function where they would call a replica."""

import asyncio
from dataclasses import replace
from pathlib import Path

import httpx

from nemoserve.config import IngressArgs, Limits
from nemoserve.engine.options import EngineSpec
from nemoserve.engine.requests.handler import RequestHandler
from nemoserve.protocol.calls import Frame, ResponseHead
from nemoserve_ray.ingress.http_app import http_app
from nemoserve_ray.ingress.models.phases import DeploymentState, model_status
from nemoserve_ray.ingress.models.served_model import ServedModel
from nemoserve_ray.model.deployment_info import DeploymentInfo
from nemoserve_ray.model.placement import Placement
from tests.support.fake_engine import FakeEngine

INFO = DeploymentInfo(
    build="build",
    max_model_len=256,
    min_replicas=1,
    max_replicas=1,
    capacity=4,
    max_queued_requests=4,
    max_wait_s=60,
    max_retries=2,
    placement=Placement([{"GPU": 1}], "STRICT_PACK", {"GPU": 1}),
)
RUNNING = DeploymentState(info=INFO, target=1, running=1)
SCALED_TO_ZERO = DeploymentState(info=replace(INFO, min_replicas=0))

SMALL_LIMITS = Limits(max_body_bytes=10_000, max_json_depth=5, max_prompts=6, max_n=3)
PROBE_PATHS = {"/health", "/ready", "/ping", "/v2/health/live", "/v2/health/ready"}


def counting_replica(weights="/weights"):
    """A replica whose completions are "0 1 2 ...". Two with the same `weights` can continue each other's streams."""
    return RequestHandler(FakeEngine(), EngineSpec(Path("/none"), {"model": weights}, {})).answer


def json_frame(body=b"{}"):
    """A whole answer with the status 200."""
    return Frame(ResponseHead(200, b"application/json", "engine", None), body, [], True)


def replica_that_answers(body=b"{}"):
    async def call_replica(call):
        yield json_frame(body)

    return call_replica


def served_model(call_replica=None, state=RUNNING):
    """The model `m`. A test whose requests never get as far as a replica needs to give none."""
    model = ServedModel("m", call_replica, None)
    set_state(model, state)
    return model


def set_state(model, state):
    model.update(state, model_status(state, [], now=0))


def client_of_app(app, root_path="", headers=None):
    transport = httpx.ASGITransport(app, root_path=root_path)
    return httpx.AsyncClient(transport=transport, base_url="http://ingress", headers=headers)


def client_of(model):
    """A client of an ingress that has this one model."""
    return client_of_app(http_app({model.name: model}))


def two_model_app(anonymous_triton_models=()):
    """An ingress with `SMALL_LIMITS` and the models `m` and `other`. It reads its keys from the environment."""
    models = {name: served_model(counting_replica()) for name in ("m", "other")}
    return http_app(models, IngressArgs(anonymous_triton_models=anonymous_triton_models, limits=SMALL_LIMITS))


def every_route(app):
    """The method and path of each route, with `m` for every parameter of the path."""
    for route in app.routes:
        path = route.path_format.format(**dict.fromkeys(route.param_convertors, "m"))
        for method in route.methods:
            yield method, path


async def complete(client, **fields):
    return await client.post("/v1/completions", json={"model": "m", "max_tokens": 8, **fields})


async def let_tasks_run():
    """Return once the other tasks have got as far as they can without a timer."""
    for _ in range(100):
        await asyncio.sleep(0)
