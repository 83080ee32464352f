"""A bad request gets an error in its own protocol's shape, and never a 5xx."""

from urllib.parse import unquote

import pytest

from nemoserve_ray.ingress.http_app import http_app
from tests.ingress.helpers import client_of, counting_replica, every_route, replica_that_answers, served_model

VALID_KEY_HEADER = (b"authorization", b"Bearer first")
HEADERS_THAT_ARE_READ = [
    b"host",
    b"x-request-id",
    b"authorization",
    b"content-type",
    b"inference-header-content-length",
]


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
    response = await client_of(served_model()).request(method, path, content=body)
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    ("path", "body", "headers", "status"),
    [
        ("/v2/models/m/infer", b"{", {}, 400),
        ("/v2/models/m/infer", b"{}", {"Inference-Header-Content-Length": "9"}, 400),
        ("/v2/models/m/generate_stream", b'{"text_input": "x", "max_tokens": 3, "top_p": 7}', {}, 400),
        ("/v2/repository/index", b"", {}, 404),
    ],
)
async def test_errors_under_v2_have_tritons_shape(path, body, headers, status):
    response = await client_of(served_model(counting_replica())).post(path, content=body, headers=headers)
    assert response.status_code == status
    assert response.json().keys() == {"error"}
    assert isinstance(response.json()["error"], str)


async def raw_status(app, method, path, headers=(), query=b""):
    """The status of a request that is given straight to the app, since an HTTP client would refuse to send it."""
    scope = {
        "type": "http",
        "method": method,
        "path": path,
        "query_string": query,
        "headers": [*headers, VALID_KEY_HEADER],
        "server": ("ingress", 80),
    }
    sent = []

    async def receive():
        return {"type": "http.request", "body": b'{"model": "m"}'}

    async def send(message):
        sent.append(message)

    await app(scope, receive, send)
    return sent[0]["status"]


@pytest.mark.parametrize("odd", [b"\xe9", b"\xff\xfe", b"[", b"\xc3\xa9", b"%00", b"%E9", b"\xb2"])
async def test_odd_bytes_in_a_header_a_path_or_a_query_are_no_server_error(keys, odd):
    app = http_app({"m": served_model(replica_that_answers())})
    for method, route_path in every_route(app):
        for path in (route_path, route_path + "/", route_path + unquote(odd)):
            for header in HEADERS_THAT_ARE_READ:
                status = await raw_status(app, method, path, headers=[(header, odd)])
                assert status < 500, f"{method} {path!r} with an odd {header.decode()}"
            status = await raw_status(app, method, path, query=odd)
            assert status < 500, f"{method} {path!r} with an odd query"
