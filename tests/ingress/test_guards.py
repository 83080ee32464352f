"""Keys and limits, over the counting engine with no Ray."""

import json
import threading
from urllib.parse import unquote

import httpx
import pytest
from starlette.routing import Mount

from nemoserve.config import IngressArgs, Limits
from nemoserve.errors import ConfigError
from nemoserve.protocol.calls import Frame, ResponseHead
from nemoserve_ray.ingress import bodies
from nemoserve_ray.ingress.access import Access, warnings_at_start
from nemoserve_ray.ingress.http_app import http_app
from nemoserve_ray.serve_config import models_of, single_model_config
from tests.ingress.test_ingress import running_model, service

LIMITS = Limits(max_body_bytes=10_000, max_json_depth=5, max_prompts=6, max_n=3)
PROBES = {"/health", "/ready", "/v2/health/live", "/v2/health/ready"}


@pytest.fixture
def keys(monkeypatch):
    monkeypatch.setenv("NEMOSERVE_API_KEYS", " first, second ,")
    monkeypatch.setenv("NEMOSERVE_ADMIN_KEYS", "admin")


def guarded(open_models=()):
    models = {name: service(running_model()[1].answer)[0] for name in ("m", "other")}
    app = http_app(models, Access(open_models), LIMITS)
    return app, httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://ingress")


def every_route(routes, prefix=""):
    for route in routes:
        if isinstance(route, Mount):
            yield from every_route(route.routes, prefix + route.path)
        else:
            path = route.path_format.format(**dict.fromkeys(route.param_convertors, "m"))
            yield from ((method, prefix + path) for method in route.methods)


@pytest.mark.parametrize("authorization", ["", "Bearer", "Bearer ", "Bearer firs", "Bearer first,second", "first"])
async def test_only_the_probes_answer_without_a_key(keys, authorization):
    app, client = guarded()
    asked = [*every_route(app.routes), ("GET", "/no-such-route")]
    responses = [await client.request(*each, headers={"Authorization": authorization}) for each in asked]
    assert {response.url.path for response in responses if response.status_code != 401} == PROBES
    assert len(asked) > 40


@pytest.mark.parametrize(
    ("key", "inference", "adapters"),
    [("Bearer first", 200, 401), ("bearer  second", 200, 401), ("Bearer admin", 401, 409)],
)
async def test_admin_keys_are_separate(keys, key, inference, adapters):
    client, headers = guarded()[1], {"Authorization": key}
    assert (await client.post("/v1/completions", json={"model": "m"}, headers=headers)).status_code == inference
    assert (await client.delete("/v1/models/m/adapters/a", headers=headers)).status_code == adapters


async def test_anonymous_triton_models_opens_those_routes_and_no_other(keys):
    client = guarded(["m"])[1]
    paths = ("/v2/models/m/config", "/v2/models/other/config", "/v2/models/mm/config", "/v1/models/m", "/status")
    assert [(await client.get(path)).status_code for path in paths] == [200, 401, 401, 401, 401]
    assert "Triton's routes of m take no key" in warnings_at_start(IngressArgs(anonymous_triton_models=["m"]), "::")[0]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "llm.example"])
def test_beyond_loopback_it_needs_a_key_or_leave_to_go_without(host, monkeypatch):
    monkeypatch.setenv("NEMOSERVE_API_KEYS", " , ")
    with pytest.raises(ConfigError, match="allow_anonymous"):
        warnings_at_start(IngressArgs(), host)
    assert "anyone who reaches" in warnings_at_start(IngressArgs(allow_anonymous=True), host)[0]
    assert [warnings_at_start(IngressArgs(), each) for each in ("127.0.0.1", "::1", "localhost")] == [[]] * 3


def test_a_key_in_the_config_is_refused_and_not_repeated():
    config = single_model_config("m", {"checkpoint": "x"}, "127.0.0.1", 8000)
    config["applications"][0]["runtime_env"] = {"env_vars": {"NEMOSERVE_API_KEYS": "a-secret"}}
    with pytest.raises(ConfigError, match="keys do not belong") as refusal:
        models_of(config)
    assert "a-secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("within", "beyond", "limit"),
    [
        ({"prompt": "x" * 9_900}, {"prompt": "x" * 10_000}, "max_body_bytes"),
        ({"prompt": [[]]}, {"x": [[]] * 2000}, "max_body_bytes"),
        ({"x": [[[{"a": "[[[[[["}]]]}, {"x": [[[{"a": []}]]]}, "max_json_depth"),
        ({"prompt": ["a"] * 6}, {"prompt": ["a"] * 7}, "max_prompts"),
        ({"prompt": [1] * 99}, {"prompt": [[1]] * 7}, "max_prompts"),
        ({"prompt": ["a"] * 3, "n": 2}, {"prompt": ["a"] * 3, "n": 3}, "max_prompts"),
        ({"messages": [{}] * 99}, {"documents": ["a"] * 7}, "max_prompts"),
        ({"n": 3}, {"n": "4"}, "max_n"),
    ],
)
async def test_limits(within, beyond, limit):
    client = guarded()[1]
    assert (await client.post("/v1/completions", json={"model": "m"} | within)).status_code == 200
    refusal = await client.post("/v1/completions", json={"model": "m"} | beyond)
    assert (refusal.status_code in (400, 413), f"limits.{limit}" in refusal.text) == (True, True)


@pytest.mark.parametrize("path", ["/v1/completions", "/v2/models/m/infer", "/v2/models/m/generate"])
async def test_a_body_with_no_length_is_not_read_past_the_limit(path):
    sent = 0

    async def endless():
        nonlocal sent
        while sent := sent + 1:
            yield b" " * 1000

    assert ((await guarded()[1].post(path, content=endless())).status_code, sent) == (413, 11)


@pytest.mark.parametrize("path", ["/v2/models/m/infer", "/v2/models/m/generate"])
async def test_tritons_routes_have_the_same_limits(path):
    prompts = {"name": "prompts", "datatype": "BYTES", "shape": [7, 1], "data": ["a"] * 7}
    many = {"inputs": [prompts]} if path.endswith("infer") else {"prompts": ["a"] * 7}
    for body, limit in ((json.dumps(many), "max_prompts"), (json.dumps({"inputs": [[]] * 2000}), "max_body_bytes")):
        assert f"limits.{limit}" in (await guarded()[1].post(path, content=body)).json()["error"]


@pytest.mark.parametrize("route", ["infer", "generate", "generate_stream"])
@pytest.mark.parametrize("depth", [5, 300, 100_000])
async def test_tritons_routes_have_the_depth_limit(route, depth):
    app = http_app({"m": service(None)[0]}, limits=Limits(max_json_depth=5))
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://ingress")
    refusal = await client.post(f"/v2/models/m/{route}", content=b'{"x": ' + b"[" * depth + b"]" * depth + b"}")
    assert refusal.status_code == 400
    assert "limits.max_json_depth" in refusal.json()["error"]


@pytest.mark.parametrize("length", [b"many", b"-1", b"1e3", b"\xe9", b"9" * 5000], ids=lambda length: str(length[:5]))
@pytest.mark.parametrize("path", ["/v1/completions", "/v2/models/m/generate"])
async def test_a_content_length_that_is_no_length(path, length):
    refusal = await guarded()[1].post(path, content=b"{}", headers={"Content-Length": length})
    assert refusal.status_code == 400
    assert "Content-Length" in refusal.text


@pytest.mark.parametrize("odd", [b"\xe9", b"\xff\xfe", b"[", b"\xc3\xa9", b"%00", b"%E9", b"\xb2"])
async def test_odd_bytes_in_a_header_a_path_or_a_query_are_no_server_error(keys, odd):
    async def call_replica(call):
        yield Frame(ResponseHead(200, b"application/json", "engine", None), b"{}", [], True)

    app = http_app({"m": service(call_replica)[0]}, Access())
    names = [b"host", b"x-request-id", b"authorization", b"content-type", b"inference-header-content-length"]
    changes = [{"headers": [(name, odd), (b"authorization", b"Bearer first")]} for name in names]
    changes.append({"query_string": odd})
    statuses = set()

    async def receive():
        return {"type": "http.request", "body": b'{"model": "m"}'}

    async def send(message):
        statuses.add(message.get("status", 200))

    for method, path in every_route(app.routes):
        for suffix in ("", "/", unquote(odd)):
            scope = {"type": "http", "method": method, "path": path + suffix, "query_string": b""}
            scope |= {"headers": [(b"authorization", b"Bearer first")], "server": ("ingress", 80)}
            for change in changes:
                await app(scope | change, receive, send)
    assert max(statuses) < 500


@pytest.mark.parametrize("prefix", ["/v", "/llm"])
async def test_below_a_route_prefix_adapters_still_need_the_admin_key(keys, prefix):
    transport = httpx.ASGITransport(guarded()[0], root_path=prefix)
    client = httpx.AsyncClient(
        transport=transport, base_url="http://ingress", headers={"Authorization": "Bearer first"}
    )
    assert (await client.get(f"{prefix}/v1/models")).status_code == 200
    assert (await client.delete(f"{prefix}/v1/models/m/adapters/a")).status_code == 401
    assert (await client.delete("/v1/models/m/adapters/a")).status_code == 401


@pytest.mark.parametrize("path", ["/v1/completions", "/v2/models/m/infer", "/v2/models/m/generate"])
async def test_a_large_body_is_checked_off_the_event_loop(path, monkeypatch):
    threads = []
    monkeypatch.setattr(bodies, "require_shallow", lambda *_: threads.append(threading.current_thread()))
    await service(None)[1].post(path, json={"x": "x" * 1_000_000})
    (thread,) = threads
    assert thread is not threading.current_thread()


async def test_the_openapi_document_has_every_route():
    app, client = guarded()
    paths = (await client.get("/openapi.json")).json()["paths"]
    described = {(method.upper(), path) for path, operations in paths.items() for method in operations}
    routed = {(method, route.path_format) for route in app.routes for method in route.methods - {"HEAD"}}
    assert described == routed
    assert {path for path, operations in paths.items() if operations.get("get", {}).get("security") == []} == PROBES
