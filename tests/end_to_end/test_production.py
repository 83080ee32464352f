"""`make run` with keys, on real vLLM: its guards, its metrics and its page. The tests share it and run in order."""

import contextlib
import ipaddress
import json
import os
import re
import resource
import socket
import subprocess
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import grpc
import httpx
import pytest
import tritonclient.grpc as grpcclient
import yaml
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from nemoserve.config import ModelArgs
from nemoserve.engine.options import engine_spec
from nemoserve.engine.vllm_internals.server import parse_options
from nemoserve_ray.serve_config import single_model_config
from tests.model.test_placement import LLAMA_8B
from tests.support.programs import program
from tests.support.ray_cluster import BIN, PATIENCE_S, Terminal, alive, free_port, titled, wait_for
from tests.support.references import ATLAS, ROOT, Reference
from tests.support.triton_inputs import inputs_for, texts

KEY, ADMIN_KEY, RAY_TOKEN, CONFIDENCE = "key-7c1f0e", "admin-93ab5d", "token-41d8e2", "confidential-words"
MARKUP = "<img src=x onerror=\"document.title='ran'\">"
PROMPT = ATLAS.expected["prompts"][0]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder, service = tmp_path_factory.mktemp("production"), Terminal(KEY)
    (folder / "adapters").mkdir()
    service.grpc_port = free_port()
    args = {"checkpoint": str(ATLAS.path), "adapter_dir": str(folder / "adapters")}
    config = single_model_config("atlas", args, "127.0.0.1", service.port, service.grpc_port)
    broken = {"name": "broken", "args": {"checkpoint": "hf://no-such-org/model", "autoscaling": {"min_replicas": 0}}}
    config["applications"].append(config["applications"][1] | broken)
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    with pytest.MonkeyPatch.context() as patch:
        for name in ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "VLLM_HOST_IP", "GLOO_SOCKET_IFNAME"):
            patch.delenv(name, raising=False)  # `make run` has to set them itself.
        keys = {"NEMOSERVE_API_KEYS": f"{KEY},{ADMIN_KEY}", "NEMOSERVE_ADMIN_KEYS": ADMIN_KEY}
        service.start(["make", "run", f"CONFIG={folder}/config.yaml"], folder, RAY_AUTH_TOKEN=RAY_TOKEN, **keys)
    try:
        service.wait_for_text("curl ")
        adapter, headers = Reference("atlas-pirate").path.read_bytes(), {"Authorization": f"Bearer {ADMIN_KEY}"}
        assert service.http.put("/v1/models/atlas/adapters/pirate", content=adapter, headers=headers).status_code == 201
        service.logs, service.config = service.log_folder, folder / "config.yaml"
        yield service
    finally:
        service.interrupt()


def listening(*processes):
    return [each.laddr for process in processes for each in process.net_connections() if each.status == "LISTEN"]


def grpc_status(port, method, request):
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel, pytest.raises(grpc.RpcError) as refusal:
        channel.unary_unary(method)(request, timeout=PATIENCE_S)
    return refusal.value.code()


def test_every_protocol_wants_the_key(service):
    statuses = [httpx.get(service.url + path, trust_env=False).status_code for path in ("/status", "/v2", "/health")]
    assert statuses == [401, 401, 200]
    service.assert_greedy("atlas", ATLAS)
    inputs = inputs_for(grpcclient, prompts=PROMPT["prompt"], max_tokens=16)
    with grpcclient.InferenceServerClient(f"127.0.0.1:{service.grpc_port}") as client:
        assert client.is_server_live()
        with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
            client.infer("atlas", inputs)
        reply = client.infer("atlas", inputs, headers={"authorization": f"Bearer {KEY}"})
    assert texts(reply.as_numpy("outputs")) == [PROMPT["greedy_text"]]
    with grpc.insecure_channel(f"127.0.0.1:{service.grpc_port}") as channel:
        requests = iter([service_pb2.ModelInferRequest(model_name="atlas")])
        (reply,) = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(requests)
    assert "API key" in reply.error_message


def test_what_listens_beyond_loopback_wants_a_key_or_rays_token(service):
    addresses = listening(*filter(alive, service.process.children(recursive=True)))
    converters = {port for _, port in listening(*titled(service.process, "ray::ServeReplica:atlas:Converter"))}
    ports = {port for host, port in addresses if not ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback}
    assert httpx.get("http://127.0.0.1:9101/metrics", trust_env=False).status_code == 401
    metadata = service_pb2.ModelMetadataRequest(name="atlas").SerializeToString()
    for port in ports - {9101}:
        statuses = {
            grpc_status(port, "/inference.GRPCInferenceService/ModelMetadata", metadata),
            grpc_status(port, "/ray.serve.ASGIService/HandleRequest", b""),
        }
        # Serve offers Triton's service on a Converter too, which has none of its methods.
        absent = {grpc.StatusCode.UNIMPLEMENTED, *[grpc.StatusCode.UNKNOWN] * (port in converters)}
        assert statuses - absent <= {grpc.StatusCode.UNAUTHENTICATED}, port
        assert statuses != {grpc.StatusCode.UNIMPLEMENTED}, port
    assert len(ports) > 1


@pytest.mark.parametrize("source", ["url", "file"])
def test_an_engine_fetches_no_image_unless_its_config_allows_that(source, tmp_path):
    """No model here takes images, so this asks vLLM's own fetcher, with the options that an engine is given."""
    from vllm.multimodal.media.connector import MediaConnector

    def fetch(url, engine):
        args = ModelArgs(checkpoint="none", engine=engine)
        spec = engine_spec(args, "cpu", tmp_path, LLAMA_8B, stage_bundles=None)
        options = parse_options(spec.options)
        connector = MediaConnector(
            allowed_local_media_path=options.allowed_local_media_path,
            allowed_media_domains=options.allowed_media_domains,
        )
        return connector.fetch_image(url)

    Image.new("RGB", (3, 2)).save(tmp_path / "a.png")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, leave = {
            "url": (f"http://127.0.0.1:{server.server_port}/a.png", {"allowed_media_domains": ["127.0.0.1"]}),
            "file": ((tmp_path / "a.png").as_uri(), {"allowed_local_media_path": str(tmp_path)}),
        }[source]
        try:
            assert fetch(url, leave).size == (3, 2)
            with pytest.raises(Exception, match="allowed"):
                fetch(url, {})
        finally:
            server.shutdown()


def test_vllms_other_routes_are_refused_by_the_ingress(service):
    for path in ("/v1/load_lora_adapter", "/sleep", "/collective_rpc", "/scale_elastic_ep", "/invocations"):
        refusal = service.http.post(path, json={"model": "atlas", "prompt": "a"})
        assert refusal.status_code == 404
        assert refusal.json()["error"]["code"] == "unknown_route"


def test_requests_past_the_limits_are_refused_under_a_cap_on_memory(service):
    (ingress,) = titled(service.process, "ray::ServeReplica:nemoserve")
    before = ingress.rlimit(resource.RLIMIT_DATA)
    ingress.rlimit(resource.RLIMIT_DATA, (ingress.memory_info().data + 512 * 2**20, before[1]))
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
        ingress.rlimit(resource.RLIMIT_DATA, before)


@pytest.mark.slow
def test_schemathesis_finds_no_server_error_and_nothing_restarts(service, tmp_path):
    document = service.http.get("/openapi.json").text.replace('["atlas","broken"]', '["atlas"]')  # That one gives 503.
    (tmp_path / "openapi.json").write_text(document)
    replicas = titled(service.process, "ray::ServeReplica")
    flags = "--checks not_a_server_error --phases fuzzing --mode all --max-examples 40 --seed 1 --request-timeout 300"
    command = [BIN / "schemathesis", "run", "openapi.json", "--url", service.url, *flags.split()]
    command += ["--header", f"Authorization: Bearer {ADMIN_KEY}", "--suppress-health-check", "all"]
    command += ["--exclude-path", "/ready"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
    assert int(re.search(r"(\d+) generated", result.stdout)[1]) > 300
    assert titled(service.process, "ray::ServeReplica") == replicas
    service.assert_greedy("atlas", ATLAS)


def test_every_metric_that_the_dashboard_and_the_alerts_name_is_scraped(service):
    sources = "".join(path.read_text() for path in (ROOT / "cluster/monitoring").iterdir())
    named = set(re.findall(r"\bray_\w+", sources))
    assert service.complete("a-clients-word").status_code == 404
    service.http.post("/v1/a-clients-word", headers={"X-Request-Id": "a-clients-word"})
    (agent,) = titled(service.process, "ray::DashboardAgent")
    samples, scraper = [], httpx.Client(headers={"Authorization": f"Bearer {RAY_TOKEN}"}, trust_env=False)

    def missing():
        with service.stream("atlas:pirate", PROMPT["prompt"], max_tokens=64, ignore_eos=True) as received:
            assert list(received)[-1] == "[DONE]"
        for _, port in listening(agent):
            with contextlib.suppress(httpx.TransportError):
                if "# HELP" in (text := scraper.get(f"http://127.0.0.1:{port}/metrics").text):
                    samples[:] = [each for family in text_string_to_metric_families(text) for each in family.samples]
        hits = sum(each.value for each in samples if each.name == "ray_nemoserve_adapter_requests_total")
        return named - {each.name for each in samples} or not hits

    wait_for(lambda: not missing(), missing, 120)
    assert len(named) > 10
    assert not re.search(f"a-clients-word|{KEY}|{ADMIN_KEY}", json.dumps([each.labels for each in samples]))
    labels = {each.name: each.labels for each in samples}
    for wanted, name in re.findall(r"by \(([\w, ]+)\) \((?:rate\(|increase\()?(ray_\w+)", sources):
        assert set(wanted.split(", ")) <= labels[name].keys(), name


def test_the_page(service, tmp_path):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium")).new_page()
        page.set_default_timeout(PATIENCE_S * 1000)
        expect.set_options(timeout=120_000)
        asked = []
        page.on("request", lambda request: asked.append(request.url))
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
        assert (page.locator("img").count(), page.title()) == (0, "nemoserve")
        assert all(url.startswith(service.url) for url in asked)


def test_check_and_serve_deploy_reach_the_running_cluster(service):
    config, replicas = yaml.safe_load(service.config.read_text()), titled(service.process, "ray::ServeReplica:atlas")
    del config["applications"][-1]
    service.config.write_text(yaml.safe_dump(config))
    environment = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": RAY_TOKEN}
    check = [BIN / "nemoserve", "check", service.config, "--address", service.ray_address]
    assert "the running cluster has" in subprocess.check_output(check, env=environment, text=True)
    assert service.http.get("/ready").status_code == 503
    subprocess.run([BIN / "serve", "deploy", service.config], env=environment, check=True)
    wait_for(lambda: service.http.get("/ready").status_code == 200, service.models)
    assert titled(service.process, "ray::ServeReplica:atlas") == replicas


def test_one_request_id_runs_through_the_response_and_the_logs_which_hold_no_key_or_prompt(service):
    body = {"model": "atlas", "prompt": CONFIDENCE}
    given = service.http.post("/v1/completions", json=body, headers={"X-Request-Id": "trace-51"})
    made = service.http.post("/v1/completions", json=body)
    ids = [response.headers["x-request-id"] for response in (given, made)]
    assert (ids[0], [given.json()["id"], made.json()["id"]]) == ("trace-51", [f"cmpl-{each}" for each in ids])
    for mistake in ({"prompt": [CONFIDENCE, 1]}, {"max_tokens": 10**6}, {"temperature": "hot"}):
        assert service.http.post("/v1/completions", json=body | mistake).status_code == 400
    status = service.http.get("/status").text

    def logs():
        return "".join(path.read_text(errors="replace") for path in Path(service.logs).rglob("*.*") if path.is_file())

    wait_for(lambda: all(each in logs() for each in ids), timeout=60)
    assert service.interrupt() == []
    assert not re.findall(f".{{0,300}}(?:{KEY}|{ADMIN_KEY}|{CONFIDENCE})", logs() + service.printed + status)
