"""A request that is too large is refused, on OpenAI's routes and Triton's alike, with the name of the limit."""

import json

import pytest

from nemoserve.config import IngressArgs, Limits
from nemoserve_ray.ingress.http_app import http_app
from tests.ingress.helpers import client_of_app, served_model, two_model_app

SEVEN_PROMPTS_TENSOR = {"name": "prompts", "datatype": "BYTES", "shape": [7, 1], "data": ["a"] * 7}


@pytest.fixture
def client():
    """Its limits are 10,000 bytes, 5 levels, 6 prompts and an `n` of 3."""
    return client_of_app(two_model_app())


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
async def test_a_request_is_served_within_a_limit_and_refused_beyond_it(client, within, beyond, limit):
    answer = await client.post("/v1/completions", json={"model": "m"} | within)
    assert answer.status_code == 200
    refusal = await client.post("/v1/completions", json={"model": "m"} | beyond)
    assert refusal.status_code in (400, 413)
    assert f"limits.{limit}" in refusal.text


@pytest.mark.parametrize("path", ["/v1/completions", "/v2/models/m/infer", "/v2/models/m/generate"])
async def test_a_body_with_no_length_is_not_read_past_the_limit(client, path):
    chunks_sent = 0

    async def endless_body():
        nonlocal chunks_sent
        while True:
            chunks_sent += 1
            yield b" " * 1000

    refusal = await client.post(path, content=endless_body())
    assert refusal.status_code == 413
    assert chunks_sent == 11


@pytest.mark.parametrize(
    ("route", "body", "limit"),
    [
        ("infer", {"inputs": [SEVEN_PROMPTS_TENSOR]}, "max_prompts"),
        ("generate", {"prompts": ["a"] * 7}, "max_prompts"),
        ("infer", {"inputs": [[]] * 2000}, "max_body_bytes"),
        ("generate", {"inputs": [[]] * 2000}, "max_body_bytes"),
    ],
)
async def test_tritons_routes_have_the_same_limits(client, route, body, limit):
    refusal = await client.post(f"/v2/models/m/{route}", content=json.dumps(body))
    assert f"limits.{limit}" in refusal.json()["error"]


@pytest.mark.parametrize("route", ["infer", "generate", "generate_stream"])
@pytest.mark.parametrize("depth", [5, 300, 100_000])
async def test_tritons_routes_have_the_depth_limit(route, depth):
    client = client_of_app(http_app({"m": served_model()}, IngressArgs(limits=Limits(max_json_depth=5))))
    refusal = await client.post(f"/v2/models/m/{route}", content=b'{"x": ' + b"[" * depth + b"]" * depth + b"}")
    assert refusal.status_code == 400
    assert "limits.max_json_depth" in refusal.json()["error"]


@pytest.mark.parametrize("length", [b"many", b"-1", b"1e3", b"\xe9", b"9" * 5000], ids=lambda length: str(length[:5]))
@pytest.mark.parametrize("path", ["/v1/completions", "/v2/models/m/generate"])
async def test_a_content_length_that_is_no_length_is_refused(client, path, length):
    refusal = await client.post(path, content=b"{}", headers={"Content-Length": length})
    assert refusal.status_code == 400
    assert "Content-Length" in refusal.text
