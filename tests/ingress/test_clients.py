"""What the ingress itself does for browsers and for the clients of each protocol."""

import pytest

from nemoserve.config import IngressArgs, parse
from nemoserve.errors import ConfigError
from nemoserve_ray.ingress.http_app import http_app
from tests.ingress.helpers import client_of_app, counting_replica, served_model, two_model_app

ORIGIN = "https://app.example.com"


@pytest.mark.parametrize(("origin", "allowed"), [(ORIGIN, ORIGIN), ("https://other.example.com", None)])
async def test_a_preflight_needs_no_key_and_only_listed_origins_pass(keys, origin, allowed):
    args = IngressArgs(cors_origins=["https://App.example.com/"])
    client = client_of_app(http_app({"m": served_model(counting_replica())}, args), headers={"Origin": origin})
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    preflight = await client.options("/v1/completions", headers=asking)
    assert (preflight.status_code == 200) == bool(allowed)
    refusal = await client.post("/v1/completions", json={"model": "m"})
    assert (refusal.status_code, refusal.headers.get("access-control-allow-origin")) == (401, allowed)


def test_an_origin_with_a_path_is_refused():
    with pytest.raises(ConfigError, match="no path"):
        parse(IngressArgs, {"cors_origins": [f"{ORIGIN}/chat"]})


@pytest.mark.parametrize(("key", "error_type"), [("wrong", "authentication_error"), ("first", "not_found_error")])
async def test_anthropics_routes_have_its_errors(keys, key, error_type):
    client = client_of_app(two_model_app(), headers={"x-api-key": key})
    error = (await client.post("/v1/messages/count_tokens", json={"model": "none"})).json()
    assert (error["type"], error["error"]["type"]) == ("error", error_type)


async def test_the_document_has_vllms_own_fields():
    document = (await client_of_app(two_model_app()).get("/openapi.json")).json()
    body = document["paths"]["/v1/messages"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    vllms, ours = body["allOf"]
    assert "stop_sequences" in document["components"]["schemas"][vllms["$ref"].rpartition("/")[2]]["properties"]
    assert ours["properties"]["model"]["enum"] == ["m", "other"]
