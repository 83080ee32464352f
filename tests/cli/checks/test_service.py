"""`nemoserve check` on the ports, the API keys, Serve's switches and the ingress."""

import socket

import pytest

from tests.support.default_config import DEFAULT_CONFIG, default_config_without

OPEN_HOST = DEFAULT_CONFIG.replace("host: 127.0.0.1", "host: 0.0.0.0")


@pytest.mark.parametrize(
    ("right", "wrong", "expected"),
    [
        ("port: 8000", "port: 80000", "http_options.port: 80000 is not a port"),
        ("port: 8001", "port: 8000", "grpc_options.port: 8000 is the HTTP port too"),
        ("add_to_server", "add_to_sever", "Write nemoserve_ray.triton_servicer.add_to_server."),
        ("    route_prefix", "    deployments: [{name: replica}]\n    route_prefix", "Did you mean 'Replica'?"),
    ],
)
def test_a_wrong_port_servicer_or_deployment_is_a_mistake(check, right, wrong, expected):
    status, printed = check(DEFAULT_CONFIG.replace(right, wrong, 1))
    assert status == 1
    assert expected in printed


def test_a_port_that_is_taken_is_a_warning(check):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, printed = check(DEFAULT_CONFIG.replace("port: 8000", f"port: {port}"))
    assert status == 0
    assert f"could not listen on 127.0.0.1:{port}: Address already in use" in printed


@pytest.mark.parametrize("text", [OPEN_HOST, default_config_without("http_options")], ids=["written", "Ray's default"])
def test_an_open_host_with_no_keys_is_a_mistake_where_ray_would_start_here(check, text):
    status, printed = check(text)
    assert status == 1
    assert "listens on 0.0.0.0, and NEMOSERVE_API_KEYS is not set" in printed


def test_an_open_host_passes_with_keys(check, monkeypatch):
    monkeypatch.setenv("NEMOSERVE_API_KEYS", "a-key")
    status, printed = check(OPEN_HOST)
    assert status == 0, printed


def test_a_clusters_keys_cannot_be_known(check):
    status, printed = check(OPEN_HOST, flags=["--for-cluster"])
    assert status == 0
    assert "skipped: nemoserve: whether the cluster has NEMOSERVE_API_KEYS" in printed


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (default_config_without("controller_options"), 'Add:\n  RAY_SERVE_ENABLE_HA_PROXY: "1"\n'),
        (DEFAULT_CONFIG.replace("ENABLE_HA_PROXY:", "ENABLE_HAPROXY:"), "Did you mean 'RAY_SERVE_ENABLE_HA_PROXY'?"),
        (f"proxy_location: Disabled\n{DEFAULT_CONFIG}", "no client can reach the ingress"),
        (
            DEFAULT_CONFIG.replace(":build_ingress", ":build_ingress\n    route_prefix: null"),
            "no HTTP request can reach",
        ),
        (
            DEFAULT_CONFIG.replace(":build_ingress", ":build_ingress\n    args: {anonymous_triton_models: [atlass]}"),
            "there is no model 'atlass'. Did you mean 'atlas'?",
        ),
    ],
    ids=["no switches", "a misspelt switch", "no proxy", "no route", "an open model that is not there"],
)
def test_a_doubtful_config_that_serve_would_run_is_a_warning(check, text, expected):
    status, printed = check(text)
    assert status == 0
    assert expected in printed


def test_the_default_config_has_all_its_switches(check):
    _, printed = check(DEFAULT_CONFIG)
    assert "controller_options" not in printed


@pytest.mark.parametrize("key", ["num_replicas", "max_ongoing_requests"])
def test_a_setting_that_serve_would_ignore_is_warned_of(check, key):
    override = f"    deployments: [{{name: Replica, {key}: 2}}]\n    route_prefix"
    status, printed = check(DEFAULT_CONFIG.replace("    route_prefix", override, 1))
    assert status == 0
    assert f"`{key}` has no effect on Replica" in printed
