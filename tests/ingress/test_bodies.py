"""How a request's JSON is read."""

import json
import threading

import pytest

from nemoserve_ray.ingress import bodies
from tests.ingress.helpers import client_of, counting_replica, replica_that_answers, served_model
from tests.support.fake_engine import counted


async def test_openais_routes_take_a_body_saved_with_a_bom():
    client = client_of(served_model(counting_replica()))
    response = await client.post("/v1/completions", content=b'\xef\xbb\xbf{"model": "m"}\r\n')
    assert response.json()["choices"][0]["text"] == counted(4)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("infer", {"inputs": [{"name": "prompts", "datatype": "BYTES", "shape": [1, 1], "data": ["x"]}]}),
        ("generate", {"text_input": "x"}),
    ],
)
async def test_tritons_routes_take_a_body_saved_with_a_bom(route, body):
    client = client_of(served_model(replica_that_answers(b'{"choices":[{"text":"y"}]}')))
    without_bom = await client.post(f"/v2/models/m/{route}", content=json.dumps(body).encode("utf-8"))
    with_bom = await client.post(f"/v2/models/m/{route}", content=json.dumps(body).encode("utf-8-sig"))
    assert with_bom.status_code == 200
    assert with_bom.content == without_bom.content


@pytest.mark.parametrize("path", ["/v1/completions", "/v2/models/m/infer", "/v2/models/m/generate"])
async def test_a_large_body_is_checked_off_the_event_loop(path, monkeypatch):
    checking_threads = []
    monkeypatch.setattr(bodies, "require_shallow", lambda *_: checking_threads.append(threading.current_thread()))
    await client_of(served_model()).post(path, json={"x": "x" * 1_000_000})
    assert len(checking_threads) == 1
    assert checking_threads[0] is not threading.current_thread()
