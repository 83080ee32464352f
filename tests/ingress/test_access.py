"""Which routes need which key, and when a service may start without any."""

import pytest

from nemoserve.config import IngressArgs
from nemoserve.errors import ConfigError
from nemoserve_ray.ingress.access import warnings_at_start
from nemoserve_ray.serve_config import models_of, single_model_config
from tests.ingress.helpers import PROBE_PATHS, client_of_app, every_route, two_model_app

NETWORK_HOSTS = ["0.0.0.0", "::", "192.0.2.1", "llm.example"]


@pytest.fixture
def blank_keys(monkeypatch):
    monkeypatch.setenv("NEMOSERVE_API_KEYS", " , ")


@pytest.mark.parametrize("authorization", ["", "Bearer", "Bearer ", "Bearer firs", "Bearer first,second", "first"])
async def test_only_the_probes_answer_without_a_valid_key(keys, authorization):
    app = two_model_app()
    client = client_of_app(app, headers={"Authorization": authorization})
    routes = [*every_route(app), ("GET", "/no-such-route")]
    responses = [await client.request(method, path) for method, path in routes]
    assert {response.url.path for response in responses if response.status_code != 401} == PROBE_PATHS
    assert len(routes) > 40, "the test has not found all the routes"


@pytest.mark.parametrize(
    ("authorization", "status"), [("Bearer first", 200), ("bearer  second", 200), ("Bearer admin", 401)]
)
async def test_inference_takes_an_api_key_and_no_admin_key(keys, authorization, status):
    client = client_of_app(two_model_app(), headers={"Authorization": authorization})
    response = await client.post("/v1/completions", json={"model": "m"})
    assert response.status_code == status


@pytest.mark.parametrize(
    ("authorization", "status"), [("Bearer first", 401), ("bearer  second", 401), ("Bearer admin", 409)]
)
async def test_changing_an_adapter_takes_an_admin_key_and_no_api_key(keys, authorization, status):
    """The 409 comes after the key has been accepted: this model has no `adapter_dir`."""
    client = client_of_app(two_model_app(), headers={"Authorization": authorization})
    response = await client.delete("/v1/models/m/adapters/a")
    assert response.status_code == status


@pytest.mark.parametrize("prefix", ["/v", "/llm"])
async def test_below_a_route_prefix_adapters_still_need_the_admin_key(keys, prefix):
    client = client_of_app(two_model_app(), root_path=prefix, headers={"Authorization": "Bearer first"})
    assert (await client.get(f"{prefix}/v1/models")).status_code == 200
    assert (await client.delete(f"{prefix}/v1/models/m/adapters/a")).status_code == 401
    assert (await client.delete("/v1/models/m/adapters/a")).status_code == 401


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/v2/models/m/config", 200),
        ("/v2/models/other/config", 401),
        ("/v2/models/mm/config", 401),
        ("/v1/models/m", 401),
        ("/status", 401),
    ],
)
async def test_anonymous_triton_models_opens_those_routes_and_no_other(keys, path, status):
    client = client_of_app(two_model_app(anonymous_triton_models=["m"]))
    assert (await client.get(path)).status_code == status


def test_anonymous_triton_models_is_warned_of(keys):
    warnings = warnings_at_start(IngressArgs(anonymous_triton_models=["m"]), "::")
    assert "Triton's routes of m take no key" in warnings[0]


@pytest.mark.parametrize("host", NETWORK_HOSTS)
def test_a_service_on_a_network_does_not_start_without_keys(blank_keys, host):
    with pytest.raises(ConfigError, match="allow_anonymous"):
        warnings_at_start(IngressArgs(), host)


@pytest.mark.parametrize("host", NETWORK_HOSTS)
def test_allow_anonymous_lets_it_start_with_a_warning(blank_keys, host):
    assert "anyone who reaches" in warnings_at_start(IngressArgs(allow_anonymous=True), host)[0]


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "localhost"])
def test_a_service_on_loopback_needs_no_keys(blank_keys, host):
    assert warnings_at_start(IngressArgs(), host) == []


def test_a_key_in_the_config_is_refused_and_not_repeated():
    config = single_model_config("m", {"checkpoint": "x"}, "127.0.0.1", 8000)
    config["applications"][0]["runtime_env"] = {"env_vars": {"NEMOSERVE_API_KEYS": "a-secret"}}
    with pytest.raises(ConfigError, match="keys do not belong") as refusal:
        models_of(config)
    assert "a-secret" not in str(refusal.value)
