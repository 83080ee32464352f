"""What a key may not use looks like what does not exist: a service that has it answers just as one that has not."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest
from prometheus_client import generate_latest
from tritonclient.grpc import service_pb2

from nemoserve.adapters.views import AdapterState, AdapterView
from nemoserve.config import IngressArgs
from nemoserve_ray.ingress.access import Access
from nemoserve_ray.ingress.http_app import http_app
from nemoserve_ray.ingress.metrics_route import VisibleMetrics
from nemoserve_ray.ingress.models.names import ModelNames
from nemoserve_ray.ingress.models.phases import DeploymentState
from nemoserve_ray.ingress.models.served_model import ServedModel
from nemoserve_ray.ingress.teams.quotas import Quotas
from nemoserve_ray.ingress.triton.grpc_service import TritonService
from nemoserve_ray.model.adapter_feed import Snapshot
from tests.ingress.helpers import INFO, RUNNING, client_of_app, let_tasks_run, replica_that_answers, set_state

ANSWER = b'{"choices": [{"text": "", "finish_reason": "stop"}]}'
RIGHTS = {"models": ["open", "open:team-*", "shared:team-a", "granted"], "admin": True}
HEADERS = {"Authorization": "Bearer sk-team"}
ALIASES = {"ours": "open:team-a", "granted": "shared"}
SECRET_ALIASES = {"secret-alias": "secret", "open-split": {"open": 1, "secret": 1}, "open:team-x": "secret"}
FORBIDDEN = [
    *("secret", "secrets", "secret:team-a", "open:secret", "open:secrets", "open:secret-broken", "shared:secret"),
    *("granted:secret", "ours:secret", *SECRET_ALIASES, "secret-alias:team-a", "secret-failed"),
]


def model_with(name, adapters):
    views = {adapter: AdapterView(AdapterState.READY, "version") for adapter in adapters}
    if "secret" in adapters:
        views["secret-broken"] = AdapterView(AdapterState.BROKEN, error="the secret cause")

    async def call_converter(method, *arguments):
        if method == "next_snapshot" and arguments[1]:
            await asyncio.Event().wait()
        return Snapshot(("feed", 1), "base", "/adapters", views) if method == "next_snapshot" else ("version", True)

    model = ServedModel(name, replica_that_answers(ANSWER), call_converter)
    model.created = 0
    numbered = ["team-a", *(["secret"] if "secret" in adapters else [])]
    set_state(model, replace(RUNNING, info=replace(INFO, has_adapters=True, max_upload_bytes=999, lora_uids=numbered)))
    return model


class Service(TritonService):
    def __init__(self, has_secrets):
        adapters = ["team-a", "secret"] if has_secrets else ["team-a"]
        self.models = {name: model_with(name, adapters) for name in ["open", "shared"] + ["secret"] * has_secrets}
        if has_secrets:
            self.models["secret-failed"] = ServedModel("secret-failed", None, None)
            set_state(self.models["secret-failed"], DeploymentState(build_error="the secret cause"))
        args = IngressArgs(aliases=ALIASES | (SECRET_ALIASES if has_secrets else {}))
        self.names, self.access = ModelNames(self.models, args.aliases), Access(args)
        self.limits, self.quotas = args.limits, Quotas()
        self.app = http_app(self.models, args)
        self.client = client_of_app(self.app, headers=HEADERS)


@pytest.fixture
async def services(write_keys):
    write_keys(team=RIGHTS, other={})
    both = Service(has_secrets=True), Service(has_secrets=False)
    await let_tasks_run()
    yield both
    for service in both:
        for model in service.models.values():
            model.adapters.enable(False)


async def assert_alike(services, method, path, **request):
    first, second = [await service.client.request(method, path, **request) for service in services]
    assert (first.status_code, first.text) == (second.status_code, second.text), (method, path)
    return first


@pytest.mark.parametrize("name", FORBIDDEN)
async def test_no_route_tells_of_a_name_that_the_key_lacks(services, name):
    routes = [route for route in services[0].app.routes if route.path != "/ready"]
    assert len(routes) > 45
    for route in routes:
        path = route.path_format.format(model=name, name="secret", version="1", response_id="id")
        body = {"model": name, "version": "x"} if "/v2/models" not in path else {"text_input": "a"}
        response = await assert_alike(services, route.method, path, json=body, params={"model": name})
        if route.method != "GET" and route.path != "/ping":
            assert response.status_code >= 400, path


async def test_ready_names_only_the_keys_own_models(services):
    assert "secret" not in (await services[0].client.get("/ready")).text


@pytest.mark.parametrize("uid", ["secret", "secrets", "1", "7"])
async def test_tritons_lora_uids_tell_of_no_other_adapter(services, uid):
    responses = [
        await service.client.post("/v2/models/open/generate", json={"text_input": "a", "lora_uids": uid})
        for service in services
    ]
    assert {response.status_code for response in responses} == {400}
    assert responses[0].text.replace(" 0 are", " 0 to 0 are") == responses[1].text


@pytest.mark.parametrize("name", FORBIDDEN)
async def test_no_grpc_call_tells_of_it_either(services, name):
    async def outcome(service, rpc, request):
        noted = []
        context = SimpleNamespace(
            request_id=lambda: "id",
            invocation_metadata=lambda: [("authorization", HEADERS["Authorization"])],
            set_code=noted.append,
            set_details=noted.append,
        )
        return await getattr(service, rpc)(request, context), noted

    prompts = {"name": "prompts", "datatype": "BYTES", "shape": [1, 1], "contents": {"bytes_contents": [b"a"]}}
    for rpc, request in {
        "ModelReady": service_pb2.ModelReadyRequest(name=name),
        "ModelMetadata": service_pb2.ModelMetadataRequest(name=name),
        "ModelConfig": service_pb2.ModelConfigRequest(name=name),
        "ModelInfer": service_pb2.ModelInferRequest(model_name=name, inputs=[prompts]),
    }.items():
        assert await outcome(services[0], rpc, request) == await outcome(services[1], rpc, request)


async def test_the_key_has_what_it_lists_and_manages_only_its_own(services):
    client = services[0].client
    listed = [entry["id"] for entry in (await client.get("/v1/models")).json()["data"]]
    assert listed == ["open", "open:team-a", "shared:team-a", "granted", "ours"]
    for name in listed:
        assert (await client.post("/v1/completions", json={"model": name})).status_code == 200
    assert (await client.post("/v1/completions", json={"model": "shared"})).status_code == 404
    assert (await client.put("/v1/models/open/adapters/team-b", content=b"x")).status_code == 201
    assert (await assert_alike(services, "DELETE", "/v1/models/open/adapters/secret")).status_code == 404
    assert (await client.post("/v1/models/shared/rollback")).status_code == 403
    as_other = {"Authorization": "", "x-api-key": "sk-other"}
    assert (await client.post("/v1/completions", json={"model": "secret"}, headers=as_other)).status_code == 200
    assert (await client.delete("/v1/models/open/adapters/team-a", headers=as_other)).status_code == 401


async def test_the_metrics_show_a_key_its_own_models_and_usage(services):
    page = """# TYPE ray_nemoserve_tokens_total counter
ray_nemoserve_tokens_total{model="open",key="team"} 5
ray_nemoserve_tokens_total{model="open",key="secret"} 6
# TYPE ray_vllm_num_requests_running gauge
ray_vllm_num_requests_running{model_name="open"} 1
ray_vllm_num_requests_running{model_name="secret"} 2
ray_nemoserve_alias_requests_total{model="open",alias="open-split"} 3
ray_serve_replicas{application="secret"} 1
"""
    names = services[0].names.seen_by(services[0].access.caller({"authorization": HEADERS["Authorization"]}))
    samples = [line for line in generate_latest(VisibleMetrics([page], names)).decode().splitlines() if line[0] != "#"]
    assert samples == [
        'nemoserve_tokens_total{key="team",model="open"} 5.0',
        'vllm:num_requests_running{model_name="open"} 1.0',
    ]
