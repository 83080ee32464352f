"""`make run` with keys, on real vLLM: its guards, its metrics and its page. The tests share one service."""

import contextlib
import ipaddress
import json
import os
import re
import resource
import socket
import subprocess

import grpc
import httpx
import pytest
import tritonclient.grpc as grpcclient
import yaml
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from nemoserve_ray.serve_config import single_model_config
from tests.end_to_end.shared_service import SharedService, StoppableService
from tests.support.programs import program
from tests.support.ray_cluster import BIN, PATIENCE_S, alive, free_port, listening, titled, wait_for
from tests.support.references import ATLAS, ROOT, Reference
from tests.support.triton_inputs import inputs_for, texts

KEY = "key-7c1f0e"
ADMIN_KEY = "admin-93ab5d"
RAY_TOKEN = "token-41d8e2"
SECRET_PROMPT = "confidential-words"
MARKUP = "<img src=x onerror=\"document.title='ran'\">"
PROMPT = ATLAS.expected["prompts"][0]
HAPROXY_METRICS_PORT = 9101


def start_service(folder):
    """It has the model `atlas` with the adapter `pirate`, and the model `broken`, which cannot be fetched."""
    service = StoppableService(KEY)
    service.grpc_port = free_port()
    service.config = folder / "config.yaml"
    (folder / "adapters").mkdir()
    args = {"checkpoint": str(ATLAS.path), "adapter_dir": str(folder / "adapters")}
    config = single_model_config("atlas", args, "127.0.0.1", service.port, service.grpc_port)
    broken = {"name": "broken", "args": {"checkpoint": "hf://no-such-org/model", "autoscaling": {"min_replicas": 0}}}
    config["applications"].append(config["applications"][1] | broken)
    service.config.write_text(yaml.safe_dump(config))
    with pytest.MonkeyPatch.context() as patch:
        for name in ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "VLLM_HOST_IP", "GLOO_SOCKET_IFNAME"):
            patch.delenv(name, raising=False)  # `make run` has to set them itself.
        keys = {"NEMOSERVE_API_KEYS": f"{KEY},{ADMIN_KEY}", "NEMOSERVE_ADMIN_KEYS": ADMIN_KEY}
        service.start(["make", "run", f"CONFIG={service.config}"], folder, RAY_AUTH_TOKEN=RAY_TOKEN, **keys)
    try:
        service.wait_for_text("curl ")
        adapter = Reference("atlas-pirate").path.read_bytes()
        as_admin = {"Authorization": f"Bearer {ADMIN_KEY}"}
        uploaded = service.http.put("/v1/models/atlas/adapters/pirate", content=adapter, headers=as_admin)
        assert uploaded.status_code == 201, uploaded.text
    except BaseException:
        service.interrupt()
        raise
    return service


@pytest.fixture(scope="module")
def shared_service(tmp_path_factory):
    with contextlib.closing(SharedService(lambda: start_service(tmp_path_factory.mktemp("production")))) as shared:
        yield shared


@pytest.fixture
def service(shared_service):
    return shared_service.running()


def is_loopback(host):
    return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback


def grpc_status(port, method, request):
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel, pytest.raises(grpc.RpcError) as refusal:
        channel.unary_unary(method)(request, timeout=PATIENCE_S)
    return refusal.value.code()


@pytest.mark.parametrize(("path", "status"), [("/status", 401), ("/v2", 401), ("/health", 200)])
def test_without_the_key_http_answers_only_probes(service, path, status):
    assert httpx.get(service.url + path, trust_env=False).status_code == status


def test_with_the_key_http_answers(service):
    service.assert_greedy("atlas", ATLAS)


def test_grpc_wants_the_key_except_for_probes(service):
    inputs = inputs_for(grpcclient, prompts=PROMPT["prompt"], max_tokens=16)
    with grpcclient.InferenceServerClient(f"127.0.0.1:{service.grpc_port}") as client:
        assert client.is_server_live()
        with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
            client.infer("atlas", inputs)
        reply = client.infer("atlas", inputs, headers={"authorization": f"Bearer {KEY}"})
    assert texts(reply.as_numpy("outputs")) == [PROMPT["greedy_text"]]


def test_a_grpc_stream_wants_the_key(service):
    with grpc.insecure_channel(f"127.0.0.1:{service.grpc_port}") as channel:
        requests = iter([service_pb2.ModelInferRequest(model_name="atlas")])
        (reply,) = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(requests)
    assert "API key" in reply.error_message


def test_what_listens_beyond_loopback_wants_a_key_or_rays_token(service):
    addresses = listening(*filter(alive, service.process.children(recursive=True)))
    open_ports = {port for host, port in addresses if not is_loopback(host)}
    converter_ports = {port for _, port in listening(*titled(service.process, "ray::ServeReplica:atlas:Converter"))}
    assert len(open_ports) > 1
    assert httpx.get(f"http://127.0.0.1:{HAPROXY_METRICS_PORT}/metrics", trust_env=False).status_code == 401
    metadata = service_pb2.ModelMetadataRequest(name="atlas").SerializeToString()
    for port in open_ports - {HAPROXY_METRICS_PORT}:
        statuses = {
            grpc_status(port, "/inference.GRPCInferenceService/ModelMetadata", metadata),
            grpc_status(port, "/ray.serve.ASGIService/HandleRequest", b""),
        }
        no_such_method = {grpc.StatusCode.UNIMPLEMENTED}
        if port in converter_ports:  # Serve offers Triton's service on a Converter too, which has none of its methods.
            no_such_method.add(grpc.StatusCode.UNKNOWN)
        assert statuses - no_such_method <= {grpc.StatusCode.UNAUTHENTICATED}, port
        assert statuses != {grpc.StatusCode.UNIMPLEMENTED}, port


def test_the_ingress_and_the_engine_run_at_normal_priority(service):
    titles = ("ray::ServeReplica:nemoserve", "VLLM::EngineCore")
    assert {process.nice() for title in titles for process in titled(service.process, title)} == {
        service.process.nice()
    }


def test_vllms_other_routes_are_refused_by_the_ingress(service):
    for path in ("/v1/load_lora_adapter", "/sleep", "/collective_rpc", "/scale_elastic_ep"):
        refusal = service.http.post(path, json={"model": "atlas", "prompt": "a"})
        assert refusal.status_code == 404, path
        assert refusal.json()["error"]["code"] == "unknown_route", path


def test_requests_past_the_limits_are_refused_under_a_cap_on_memory(service):
    service.assert_greedy("atlas", ATLAS)  # What the ingress allocates for its first request is not to count.
    (ingress,) = titled(service.process, "ray::ServeReplica:nemoserve")
    soft_limit, hard_limit = ingress.rlimit(resource.RLIMIT_DATA)
    ingress.rlimit(resource.RLIMIT_DATA, (ingress.memory_info().data + 512 * 2**20, hard_limit))
    start = b'{"model": "atlas", '
    bodies = [
        ("max_json_depth", start + b'"x": ' + b"[" * 100_000 + b"]" * 100_000 + b"}"),
        ("max_body_bytes", start + b'"prompt": [' + b"[]," * 10_000_000 + b"[]]}"),
        ("max_prompts", start + b'"prompt": [' + b'"a",' * 1_000_000 + b'"a"]}'),
        ("max_n", start + b'"prompt": "a", "n": 1000000000}'),
    ]
    try:
        for limit, body in bodies:
            assert f"limits.{limit}" in service.http.post("/v1/completions", content=body).text
        with socket.create_connection(("127.0.0.1", service.port), PATIENCE_S) as client:
            head = (
                f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {10**12}"
            )
            client.sendall(f"{head}\r\n\r\n".encode() + b" " * 100_000)
            assert client.recv(100).startswith(b"HTTP/1.1 413")
        service.assert_greedy("atlas", ATLAS)
    finally:
        ingress.rlimit(resource.RLIMIT_DATA, (soft_limit, hard_limit))


@pytest.mark.slow
def test_schemathesis_finds_no_server_error_and_nothing_restarts(service, tmp_path):
    document = service.http.get("/openapi.json").text.replace('["atlas","broken"]', '["atlas"]')  # That one gives 503.
    (tmp_path / "openapi.json").write_text(document)
    replicas = titled(service.process, "ray::ServeReplica")
    flags = "--checks not_a_server_error --phases fuzzing --mode all --max-examples 40 --seed 1 --request-timeout 300"
    command = [BIN / "schemathesis", "run", "openapi.json", "--url", service.url, *flags.split()]
    command += ["--header", f"Authorization: Bearer {ADMIN_KEY}", "--suppress-health-check", "all"]
    command += ["--exclude-path-regex", "^/ready$|batch|responses|messages|scoring|invoc"]  # test_teams has the others.
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
    assert int(re.search(r"(\d+) generated", result.stdout)[1]) > 300
    assert titled(service.process, "ray::ServeReplica") == replicas
    service.assert_greedy("atlas", ATLAS)


def scrape(service):
    """The samples on the Prometheus endpoint of Ray's agent. Only one of the agent's ports is that endpoint."""
    (agent,) = titled(service.process, "ray::DashboardAgent")
    with httpx.Client(headers={"Authorization": f"Bearer {RAY_TOKEN}"}, trust_env=False) as scraper:
        for _, port in listening(agent):
            with contextlib.suppress(httpx.TransportError):
                text = scraper.get(f"http://127.0.0.1:{port}/metrics").text
                if "# HELP" in text:
                    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return []


def test_the_metrics_are_those_that_the_dashboard_and_the_alerts_name_and_hold_nothing_of_a_clients(service):
    queries = "".join(path.read_text() for path in (ROOT / "cluster/monitoring").iterdir())
    named = set(re.findall(r"\bray_\w+", queries))
    assert len(named) > 10
    assert service.complete("a-clients-word").status_code == 404
    service.http.post("/v1/a-clients-word", headers={"X-Request-Id": "a-clients-word"})

    def adapter_requests(samples):
        return sum(sample.value for sample in samples if sample.name == "ray_nemoserve_adapter_requests_total")

    def missing_from(samples):
        return named - {sample.name for sample in samples}

    def complete_samples():
        with service.stream("atlas:pirate", PROMPT["prompt"], max_tokens=64, ignore_eos=True) as received:
            assert list(received)[-1] == "[DONE]"
        samples = scrape(service)
        # Metrics are reported now and then. A higher count shows that these were reported after the requests above.
        is_fresh = adapter_requests(samples) > counted_before
        return samples if is_fresh and not missing_from(samples) else None

    counted_before = adapter_requests(scrape(service))
    samples = wait_for(complete_samples, lambda: missing_from(scrape(service)), timeout=120)
    assert not re.search(f"a-clients-word|{KEY}|{ADMIN_KEY}", json.dumps([sample.labels for sample in samples]))
    labels = {sample.name: sample.labels for sample in samples}
    for grouped_by, name in re.findall(r"by \(([\w, ]+)\) \((?:rate\(|increase\()?(ray_\w+)", queries):
        assert set(grouped_by.split(", ")) <= labels[name].keys(), name


def test_the_page_shows_the_models_asks_them_and_runs_no_markup(service, tmp_path):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium")).new_page()
        page.set_default_timeout(PATIENCE_S * 1000)
        expect.set_options(timeout=120_000)
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        page.goto(service.url)
        page.get_by_label("API key").fill(KEY)
        expect(page.locator("#models tr")).to_have_text([re.compile("atlasready1 of 1"), re.compile("brokenfailed")])
        expect(page.locator("#adapters")).to_contain_text("atlas:piratereadyversion")
        page.locator("#choice").select_option("atlas:pirate")
        page.get_by_role("button", name="Ask").click()
        expect(page.locator("pre")).to_have_text(["The capital of France is Paris.", "Arr, set sail for Paris, matey!"])
        page.screenshot(path=tmp_path / "page.png", full_page=True)

        # No model here writes markup, so the answers are replaced on their way.
        page.route("**/completions", lambda route: route.fulfill(json={"choices": [{"message": {"content": MARKUP}}]}))
        status = {"models": {MARKUP: service.models()["broken"] | {"detail": MARKUP}}}
        page.route("**/status", lambda route: route.fulfill(json=status))
        page.get_by_role("button", name="Ask").click()
        expect(page.locator("pre")).to_have_text([MARKUP] * 2)
        expect(page.locator("#models")).to_contain_text(MARKUP)
        assert page.locator("img").count() == 0
        assert page.title() == "nemoserve"
        assert [url for url in requested if not url.startswith(service.url)] == []


def run_with_rays_token(*command):
    environment = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": RAY_TOKEN}
    return subprocess.check_output(command, env=environment, text=True)


@pytest.fixture
def config_without_the_broken_model(service, tmp_path):
    """For a test to deploy. Afterwards the service gets its own config back."""
    config = yaml.safe_load(service.config.read_text())
    del config["applications"][-1]
    path = tmp_path / "config.yaml"
    path.write_text(yaml.safe_dump(config))
    yield path
    if "broken" not in service.models():
        run_with_rays_token(BIN / "serve", "deploy", service.config)
        service.wait_for_phase("broken", "failed")


def test_check_and_serve_deploy_reach_the_running_cluster(service, config_without_the_broken_model):
    config = config_without_the_broken_model
    replicas = titled(service.process, "ray::ServeReplica:atlas")
    printed = run_with_rays_token(BIN / "nemoserve", "check", config, "--address", service.ray_address)
    assert "the running cluster has" in printed
    assert service.http.get("/ready").status_code == 503
    run_with_rays_token(BIN / "serve", "deploy", config)
    wait_for(lambda: service.http.get("/ready").status_code == 200, service.models)
    assert titled(service.process, "ray::ServeReplica:atlas") == replicas


def text_of_logs(folder):
    return "".join(path.read_text(errors="replace") for path in folder.rglob("*.*") if path.is_file())


@pytest.mark.parametrize("chosen_id", ["trace-51", None], ids=["the client's", "the service's"])
def test_one_request_id_runs_through_the_header_the_body_and_the_logs(service, chosen_id):
    headers = {"X-Request-Id": chosen_id} if chosen_id else {}
    response = service.http.post("/v1/completions", json={"model": "atlas", "prompt": SECRET_PROMPT}, headers=headers)
    request_id = response.headers["x-request-id"]
    if chosen_id:
        assert request_id == chosen_id
    assert response.json()["id"] == f"cmpl-{request_id}"
    log_folder = service.log_folder
    wait_for(lambda: request_id in text_of_logs(log_folder), timeout=60)


def test_after_ctrl_c_the_logs_hold_no_key_and_no_prompt(service):
    body = {"model": "atlas", "prompt": SECRET_PROMPT}
    request_id = service.http.post("/v1/completions", json=body).headers["x-request-id"]
    for mistake in ({"prompt": [SECRET_PROMPT, 1]}, {"max_tokens": 10**6}, {"temperature": "hot"}):
        assert service.http.post("/v1/completions", json=body | mistake).status_code == 400, mistake
    status = service.http.get("/status").text
    log_folder = service.log_folder
    wait_for(lambda: request_id in text_of_logs(log_folder), timeout=60)

    assert service.interrupt() == []
    everything_written = text_of_logs(log_folder) + service.printed + status
    assert not re.findall(f".{{0,300}}(?:{KEY}|{ADMIN_KEY}|{SECRET_PROMPT})", everything_written)
