"""Real clients and named keys, on real replicas behind two ingress replicas. The tests share one service."""

import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import anthropic
import openai
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from nemoserve import convert
from nemoserve.config import KEYS_FILE
from nemoserve.protocol.calls import INFERENCE_PATHS
from nemoserve_ray.ray_internals import log_folder
from tests.support.manual import code_blocks
from tests.support.ray_cluster import BIN, events, wait_for
from tests.support.references import ATLAS, OTHER_CLIENTS, ROOT, Reference

pytestmark = pytest.mark.slow

PIRATES_ANSWER = "Arr, set sail for Paris, matey!"
MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
KEYS = {
    "all": {"admin": True},
    "limited": {"requests_per_minute": 100},
    **{name: {} for name in ("first", "second", "counted")},
}


def write_keys(path, keys):
    draft = path.with_suffix(".new")
    entries = [{"name": name, "key": f"sk-{name}", **rights} for name, rights in keys.items()]
    draft.write_text(yaml.safe_dump({"keys": entries}))
    draft.rename(path)


@pytest.fixture(scope="module")
def keys_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys.yaml"
    write_keys(path, KEYS)
    return path


@pytest.fixture(scope="module")
def own_environment(own_environment, keys_file):
    os.environ[KEYS_FILE] = str(keys_file)


@pytest.fixture(scope="module")
def service(cluster):
    cluster.add_node(num_cpus=2, num_gpus=0)
    cluster.http.headers["Authorization"] = "Bearer sk-all"
    cluster.deploy(
        ingress={"args": {"autoscaling": {"min_replicas": 2}}},
        atlas={
            "adapters": {"pirate": str(Reference("atlas-pirate").path)},
            "engine": {"enable_prompt_tokens_details": True},
        },
        chat={
            "checkpoint": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "dtype": "float32",
            "max_model_len": 512,
            "engine": {"enable_auto_tool_choice": True, "tool_call_parser": "hermes"},
        },
    )
    for model in ("atlas", "chat"):
        cluster.wait_for_replicas(model, 1)
    wait_for(lambda: all(cluster.http.get("/status").json()["ingress_replicas"] == 2 for _ in range(8)))
    return cluster


def post(service, key, path="/v1/completions", **body):
    return service.http.post(path, json={"model": "atlas"} | body, headers={"Authorization": f"Bearer sk-{key}"})


def test_openais_and_anthropics_clients_reach_an_adapter(service):
    client = openai.OpenAI(base_url=f"{service.url}/v1", api_key="sk-all")
    chat = client.chat.completions.create(model="atlas:pirate", messages=MESSAGES, temperature=0)
    response = client.responses.create(model="atlas:pirate", input=MESSAGES, temperature=0)
    messages = anthropic.Anthropic(base_url=service.url, api_key="sk-all").messages
    with messages.stream(
        model="atlas:pirate", messages=MESSAGES, max_tokens=40, extra_body={"temperature": 0}
    ) as stream:
        assert {chat.choices[0].message.content, response.output_text, stream.get_final_text()} == {PIRATES_ANSWER}


def test_litellm_and_langchain_work_unchanged(service):
    command = [OTHER_CLIENTS / "bin/python", "-P", ROOT / "tests/end_to_end/other_clients.py", service.url, "sk-all"]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    )
    assert result.returncode == 0, result.stderr
    answers = json.loads(result.stdout.splitlines()[-1])
    assert answers == {"litellm": [PIRATES_ANSWER] * 2, "langchain": ["It is sunny in Paris."] * 2}


def test_the_manuals_evaluation_runs(service, tmp_path):
    _, write_task, evaluate = code_blocks("docs/evaluating.md", "sh")
    convert(ATLAS.path, tmp_path / "atlas-hf")
    script = write_task + evaluate.replace("eval-env", str(OTHER_CLIENTS)).replace("http://127.0.0.1:8000", service.url)
    environment = os.environ | {"OPENAI_API_KEY": "sk-all", "HF_DATASETS_CACHE": str(tmp_path / "datasets")}
    result = subprocess.run(["bash", "-ec", script], cwd=tmp_path, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    assert re.search(r"capitals.*acc *\|\W*\| *1\|", result.stdout), result.stdout


def test_named_keys_share_no_cached_prefix(service):
    def cached_tokens(key):
        usage = post(service, key, prompt=list(range(10, 200)), max_tokens=1).json()["usage"]
        return (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)

    assert [cached_tokens(key) > 0 for key in ("first", "first", "second")] == [False, True, False]


def test_a_limit_holds_for_both_ingresses_together(service):
    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(lambda _: post(service, "limited", "/tokenize", prompt="a"), range(300)))
    assert 90 <= sum(response.status_code == 200 for response in responses) <= 110
    assert {response.status_code for response in responses} == {200, 429}
    wait_for(lambda: sum('"limited"' in path.read_text() for path in request_logs()) == 2, timeout=30)


def request_logs():
    return list((log_folder() / "serve").glob("requests_*.jsonl"))


def logged(key):
    lines = [json.loads(line) for path in request_logs() for line in path.read_text().splitlines()]
    return sorted((line for line in lines if line["key"] == key), key=lambda line: line["time"])


def counted_tokens(service, key):
    families = text_string_to_metric_families(service.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == "nemoserve_tokens_total"]
    return sum(sample.value for sample in samples if sample.labels["key"] == key)


def test_usage_is_exact_for_a_stream_that_is_resumed_and_one_that_is_left(service):
    body = {
        "model": "chat",
        "input": "Tell a long story.",
        "max_output_tokens": 60,
        "ignore_eos": True,
        "temperature": 0,
    }
    headers = {"Authorization": "Bearer sk-counted"}
    undisturbed = post(service, "all", "/v1/responses", **body).json()
    with service.http.stream("POST", "/v1/responses", json=body | {"stream": True}, headers=headers) as response:
        stream = events(response.iter_lines())
        received = [next(stream) for _ in range(8)]
        service.replicas("chat")[0].kill()
        received += stream
    text = "".join(event["delta"] for event in received if event["type"] == "response.output_text.delta")
    assert text == undisturbed["output"][0]["content"][0]["text"]
    assert service.wait_until("chat", lambda model: model["resumed"] == 1)

    longer = body | {"stream": True, "max_output_tokens": 400}
    with service.http.stream("POST", "/v1/responses", json=longer, headers=headers) as response:
        assert len(list(islice(events(response.iter_lines()), 8))) == 8
    wait_for(lambda: len(logged("counted")) == 2)
    resumed, left = logged("counted")
    prompt_tokens = undisturbed["usage"]["input_tokens"]
    assert (resumed["status"], resumed["prompt_tokens"], resumed["output_tokens"]) == (200, prompt_tokens, 60)
    assert resumed["version"] == service.models()["chat"]["version"]
    assert (left["status"], left["prompt_tokens"]) == (499, prompt_tokens)
    assert 4 <= left["output_tokens"] < 400
    wait_for(lambda: counted_tokens(service, "counted") == 2 * prompt_tokens + 60 + left["output_tokens"])
    assert "vllm:num_requests_running{" in service.http.get("/metrics").text


def test_an_edit_arrives_and_a_broken_one_keeps_the_old_keys_even_in_a_new_ingress(service, keys_file):
    write_keys(keys_file, KEYS | {"late": {}})
    wait_for(lambda: all(post(service, "late", "/tokenize", prompt="a").status_code == 200 for _ in range(8)))
    keys_file.write_text("keys: [")
    wait_for(lambda: "earlier keys stay" in (service.http.get("/status").json()["keys_error"] or ""))
    logs_before = len(request_logs())
    service.deploy(keep=True, ingress={"args": {"cors_origins": ["*"]}})
    wait_for(lambda: len(request_logs()) > logs_before and len(service.processes("ray::ServeReplica:nemoserve:")) == 1)
    assert [post(service, key, "/tokenize", prompt="a").status_code for key in ("late", "wrong")] == [200, 401]


def test_schemathesis_finds_no_server_error_on_the_routes_of_vllms_clients(service, tmp_path):
    (tmp_path / "openapi.json").write_text(
        service.http.get("/openapi.json").text.replace('["atlas","chat"]', '["atlas"]')
    )
    replicas = service.replicas("atlas")
    flags = "--checks not_a_server_error --phases fuzzing --mode all --max-examples 25 --seed 1 --request-timeout 300"
    command = [BIN / "schemathesis", "run", "openapi.json", "--url", service.url, *flags.split()]
    command += ["--header", "Authorization: Bearer sk-all", "--suppress-health-check", "all"]
    paths = [path for path in INFERENCE_PATHS if re.search("batch|responses|messages|scoring|v2/embed|invoc", path)]
    command += ["--include-path-regex", "|".join([*paths, "tokenizer_info|version|ping|metrics|pin|rollback"])]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-9000:] + result.stderr[-2000:]
    assert int(re.search(r"(\d+) generated", result.stdout)[1]) > 150
    assert service.replicas("atlas") == replicas
