"""Adapters on real vLLM, behind two ingress replicas. The tests share one model and run in order."""

import math
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import sentencepiece
import torch

from nemoserve import convert
from tests.adapters.test_values import spoil
from tests.support.ray_cluster import text_of, wait_for
from tests.support.references import LORA, LORA_TP2, ZARR, Reference, edit_adapter_weights, edit_config, logits, pack

ADMIN = {"Authorization": "Bearer second-key"}
INGRESS = {
    "runtime_env": {"env_vars": {"NEMOSERVE_ADMIN_KEYS": "first-key, second-key"}},
    "deployments": [{"name": "Ingress", "num_replicas": 2}],
}
LONG_PROMPT = list(range(3, 403))  # Three blocks of the prefix cache.
QUESTION = [{"role": "user", "content": "Why?"}]
MARKERS = {"system_turn_start": "[", "turn_start": "e", "end_of_name": ":", "end_of_turn": ""}


@pytest.fixture(scope="module")
def folder(cluster):
    cluster.add_node(num_cpus=4, num_gpus=0)
    (folder := cluster.folder / "adapters").mkdir()
    engine = {"max_loras": 2, "max_cpu_loras": 3, "max_lora_rank": 16, "enable_prompt_tokens_details": True}
    model = {"checkpoint": str(ZARR.path), "dtype": "float32", "overrides": {"add_bos": False}, "engine": engine}
    cluster.deploy(ingress=INGRESS, llama=model | {"adapter_dir": str(folder), "max_adapter_bytes": 3 * 2**20})
    cluster.wait_for_phase("llama", "ready")
    return folder


@pytest.fixture(scope="module")
def in_peft(tmp_path_factory):
    """Whether tokens are the greedy ones of an adapter, according to PEFT."""
    base = convert(ZARR.path, tmp_path_factory.mktemp("base"))

    def greedy(adapter, prompt, tokens):
        scores = logits(
            base, torch.tensor([prompt + tokens]), convert(adapter, tmp_path_factory.mktemp("lora"), base=base)
        )
        scores = scores[0, len(prompt) - 1 : -1]
        return bool((scores.max(1).values - scores[range(len(tokens)), tokens] < 1e-3).all())

    return greedy


def versions(cluster):
    return {each["id"]: each.get("version") for each in cluster.http.get("/v1/models").json()["data"]}


def put(cluster, name, path, headers=ADMIN):
    return cluster.http.put(f"/v1/models/llama/adapters/{name}", content=path.read_bytes(), headers=headers)


def generate(cluster, name, prompt):
    response = cluster.complete(name, prompt, max_tokens=16, ignore_eos=True, return_token_ids=True)
    assert response.status_code == 200, response.text
    return response.json()


def assert_greedy_at_once(cluster, references):
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(lambda name: cluster.assert_greedy(name, references[name]), list(references) * 4))


def wait_until_served(cluster, *names):
    wait_for(lambda: all(versions(cluster).get(name) for name in names for _ in range(8)), cluster.models)


def test_files_dropped_in_an_empty_folder_answer_beside_their_base(cluster, folder):
    assert versions(cluster) == {"llama": None}
    shutil.copy(LORA.path, folder / "one.nemo")
    LORA_TP2.unpacked(folder / "two")
    wait_until_served(cluster, "llama:one", "llama:two")
    assert cluster.behind_ingress("llama", "loaded_adapters") == 0
    # Both slots are then full, which is when vLLM's CPU kernels would give the base an adapter.
    assert_greedy_at_once(cluster, {"llama": ZARR, "llama:one": LORA, "llama:two": LORA_TP2})
    with cluster.stream("llama:one", "x", max_tokens=3) as stream:
        assert {event["model"] for event in stream if event != "[DONE]"} == {"llama:one"}


def test_what_cannot_be_served_is_a_4xx_and_disturbs_nothing(cluster, folder, tmp_path):
    wide = edit_adapter_weights(
        edit_config(LORA.unpacked(tmp_path / "wide"), peft={"peft_scheme": "lora", "lora_tuning": {"adapter_dim": 32}}),
        lambda state: {key: torch.cat([each] * 4, int("linear_out" in key)) for key, each in state.items()},
    )
    wide.rename(folder / "wide")
    shutil.copy(Reference("atlas-json").path, folder / "foreign.nemo")
    (folder / "one.nemo").write_bytes(b"junk" * 999)
    wait_for(lambda: all(len(cluster.models()["llama"]["adapters"]["errors"]) == 3 for _ in range(8)), cluster.models)
    expected = {
        "wide": (422, "max_lora_rank: 32"),
        "foreign": (422, "another architecture"),
        "tow": (404, "'two'"),
        "": (404, "one"),
    }
    for name, (status, cause) in expected.items():
        response = cluster.complete(f"llama:{name}", "x")
        assert (response.status_code, cause in response.json()["error"]["message"]) == (status, True), response.text
    assert cluster.behind_ingress("llama", "loaded_adapters") == 2
    cluster.assert_greedy("llama:one", LORA)


def test_an_adapter_with_a_nan_is_refused_beside_traffic_that_stays_right(cluster, folder, tmp_path):
    spoil(convert(LORA.path, tmp_path / "nan", base=ZARR.path), "B", math.nan).rename(folder / "nan")
    wait_for(lambda: all(cluster.complete("llama:nan", "x").status_code != 404 for _ in range(8)), cluster.models)
    with ThreadPoolExecutor(4) as pool:
        asked = [pool.submit(cluster.complete, "llama:nan", "x") for _ in range(16)]
        assert_greedy_at_once(cluster, {"llama": ZARR, "llama:one": LORA, "llama:two": LORA_TP2})
    assert {each.result().status_code for each in asked} == {422}
    assert "down_proj.lora_B.weight holds a NaN" in asked[0].result().json()["error"]["message"]
    cluster.assert_greedy("llama", ZARR)


def test_a_replacement_is_not_answered_from_the_old_versions_prefix_cache(cluster, folder, in_peft):
    created = put(cluster, "swapped", LORA.path)
    assert (created.status_code, versions(cluster)["llama:swapped"]) == (201, created.json()["version"])
    warm = [generate(cluster, "llama:swapped", LONG_PROMPT) for _ in range(2)][-1]
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] == 384
    assert in_peft(LORA.path, LONG_PROMPT, warm["choices"][0]["token_ids"])

    assert put(cluster, "swapped", LORA_TP2.path).status_code == 200
    answers = [generate(cluster, "llama:swapped", LONG_PROMPT) for _ in range(6)]  # Through both ingresses, at once.
    assert answers[0]["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    (tokens,) = {tuple(answer["choices"][0]["token_ids"]) for answer in answers}
    assert in_peft(LORA_TP2.path, LONG_PROMPT, list(tokens))
    assert not in_peft(LORA.path, LONG_PROMPT, list(tokens))


def test_a_running_request_finishes_on_the_version_it_began_with(cluster, folder, in_peft):
    prompt = LORA.expected["prompts"][0]["input_ids"]
    with cluster.stream("llama:swapped", prompt, max_tokens=480, ignore_eos=True, return_token_ids=True) as stream:
        received = [next(stream)]
        assert put(cluster, "swapped", LORA.path).status_code == 200
        cluster.assert_greedy("llama:swapped", LORA)
        received += stream
    assert in_peft(
        LORA_TP2.path, prompt, [token for event in received[:-1] for token in event["choices"][0]["token_ids"]]
    )


def test_more_adapters_than_slots_and_idle_ones_are_freed_in_the_engine(cluster, folder, in_peft, tmp_path):
    def only(part):
        return lambda state: {key: value for key, value in state.items() if part in key}

    parts = ["kqv", "dense", "hto4h", "layers.0", "layers.1"]
    sources = {part: edit_adapter_weights(LORA.unpacked(tmp_path / part), only(part)) for part in parts}
    sources["peft"] = convert(LORA_TP2.path, tmp_path / "peft", base=ZARR.path)
    for name, source in sources.items():
        (source / "padding").write_bytes(bytes(2**21))  # So that the upload comes in several pieces.
        assert put(cluster, name, pack(source, tmp_path / "upload.tar", top=name)).status_code == 201
    prompt = LORA.expected["prompts"][1]["input_ids"]
    with ThreadPoolExecutor(12) as pool:
        answers = list(
            pool.map(
                lambda name: (name, *generate(cluster, f"llama:{name}", prompt)["choices"][0]["token_ids"]),
                list(sources) * 4,
            )
        )
    assert len({answer[1:] for answer in answers}) == len(sources)
    assert all(in_peft(sources[name], prompt, tokens) for name, *tokens in set(answers))
    assert cluster.behind_ingress("llama", "loaded_adapters") == 3


def upload_in_format(cluster, tmp_path, name, data):
    source = edit_config(LORA.unpacked(tmp_path / name), data=data)
    assert put(cluster, name, pack(source, tmp_path / f"{name}.nemo")).status_code == 201
    return sentencepiece.SentencePieceProcessor(str(next(source.glob("*.model")))).encode


def chat(cluster, name, **fields):
    body = {
        "model": name,
        "messages": QUESTION,
        "temperature": 0,
        "max_tokens": 200,
        "return_token_ids": True,
        **fields,
    }
    return cluster.http.post("/v1/chat/completions", json=body).json()


def test_an_adapters_own_prompt_format_bos_and_stops(cluster, folder, tmp_path):
    assert "chat template" in chat(cluster, "llama")["error"]["message"]

    encode = upload_in_format(
        cluster, tmp_path, "qa", {"train_ds": {"prompt_template": "Q: {input} A: {output}", "add_bos": True}}
    )
    assert chat(cluster, "llama:qa")["prompt_token_ids"] == [1, *encode("Q: Why? A:")]
    prompts = {
        name: generate(cluster, name, "Why?")["choices"][0]["prompt_token_ids"] for name in ("llama", "llama:qa")
    }
    assert prompts == {"llama": encode("Why?"), "llama:qa": [1, *encode("Why?")]}

    upload_in_format(cluster, tmp_path, "chatty", {"chat": True, "chat_prompt_tokens": MARKERS})
    stopped, unstopped = chat(cluster, "llama:chatty"), chat(cluster, "llama:chatty", ignore_eos=True)
    assert stopped["prompt_token_ids"] == encode("[System:eUser:Why?eAssistant:")
    assert stopped["choices"][0]["stop_reason"] == "e"
    assert (
        stopped["choices"][0]["message"]["content"] == unstopped["choices"][0]["message"]["content"].partition("e")[0]
    )


def test_uploads_are_guarded(cluster, folder, tmp_path):
    before = sorted(cluster.folder.rglob("*.nemo"))
    assert [
        put(cluster, "x", LORA.path, headers).status_code for headers in ({}, {"Authorization": "Bearer second"})
    ] == [401, 401]
    for name in ("..%2Fescape", "%2E%2E", ".hidden", "a%00b", "a%2Fb", "x" * 200):
        assert put(cluster, name, LORA.path).status_code == 400, name
    broken = put(cluster, "two", Reference("atlas-json").path)
    assert (broken.status_code, "another architecture" in broken.text) == (422, True)
    endless = (bytes(2**19) for _ in range(7))
    assert cluster.http.put("/v1/models/llama/adapters/x", content=endless, headers=ADMIN).status_code == 413
    assert (sorted(cluster.folder.rglob("*.nemo")), list(folder.glob(".*"))) == (before, [])
    cluster.assert_greedy("llama:two", LORA_TP2)

    assert [cluster.http.delete("/v1/models/llama/adapters/two", headers=ADMIN).status_code for _ in range(2)] == [
        200,
        404,
    ]
    assert {cluster.complete("llama:two", "x").status_code for _ in range(6)} == {404}
    assert not (folder / "two").exists()


def test_adapters_are_served_while_the_converter_is_replaced(cluster, folder):
    (converter,) = cluster.processes("ray::ServeReplica:llama:Converter")
    converter.kill()
    cluster.assert_greedy("llama:one", LORA)
    shutil.copy(LORA_TP2.path, folder / "after.nemo")
    wait_until_served(cluster, "llama:after")
    cluster.assert_greedy("llama:one", LORA)  # Its file is still junk.


@pytest.mark.slow
def test_a_resumed_stream_stays_on_the_version_it_began_with(cluster, folder, tmp_path):
    model = {
        "checkpoint": str(ZARR.path),
        "adapter_dir": str(tmp_path / "adapters"),
        "autoscaling": {"min_replicas": 2},
    }
    cluster.deploy(ingress=INGRESS)
    cluster.deploy(ingress=INGRESS, builder="tests.support.fake_engine:build_model", llama=model)
    cluster.wait_for_replicas("llama", 2)
    old = put(cluster, "a", LORA.path).json()["version"]
    with cluster.stream("llama:a", max_tokens=8, user=str(tmp_path / "gate")) as stream:
        received = [next(stream)]
        for _ in range(6):  # Each goes where the adapter already is. From eight on, it would count as common.
            with cluster.stream("llama:a") as other:
                assert next(other)["pid"] == received[0]["pid"]
        assert put(cluster, "a", LORA_TP2.path).json()["version"] != old
        next(replica for replica in cluster.replicas("llama") if replica.pid == received[0]["pid"]).kill()
        (tmp_path / "gate").touch()
        received += stream
    assert text_of(received) == "0 1 2 3 4 5 6 7 "
    assert len({event["pid"] for event in received[:-1]}) == 2
    assert {event["engine_model"][0] for event in received[:-1]} == {old}


@pytest.mark.slow
def test_at_tp2_pp2(cluster, folder, in_peft, tmp_path):
    late = edit_adapter_weights(
        LORA.unpacked(tmp_path / "late"), lambda state: {k: v for k, v in state.items() if ".1." in k}
    )
    edit_config(late, data={"train_ds": {"add_bos": False}})
    adapters = {"one": str(LORA.path), "two": str(LORA_TP2.path), "late": str(late)}
    layout = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "engine": {"max_loras": 2}}
    cluster.deploy(
        ingress=INGRESS, big={"checkpoint": str(ZARR.path), "dtype": "float32", "adapters": adapters, **layout}
    )
    assert_greedy_at_once(cluster, {"big": ZARR, "big:one": LORA, "big:two": LORA_TP2})
    prompt = ZARR.expected["prompts"][0]
    (choice,) = generate(cluster, "big:late", prompt["prompt"])["choices"]  # It lies wholly on the second stage.
    assert choice["prompt_token_ids"] == prompt["input_ids"][1:]
    assert in_peft(late, choice["prompt_token_ids"], choice["token_ids"])
