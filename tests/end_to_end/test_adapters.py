"""Adapters on real vLLM.

The tests share one model. None changes its adapters `one` and `two`, and each adds others under names of its own.
"""

import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import sentencepiece
import torch
from safetensors.torch import load_file, save_file

from nemoserve import convert
from tests.end_to_end.adapter_requests import ADMIN, INGRESS, PeftJudge, assert_greedy_at_once, generate, upload
from tests.support.references import LORA, LORA_TP2, ZARR, Reference, edit_adapter_weights, edit_config, pack

BASE_AND_BOTH_ADAPTERS = {"llama": ZARR, "llama:one": LORA, "llama:two": LORA_TP2}
FOR_ANOTHER_BASE = Reference("atlas-json")
MOST_LOADED = 3
LONG_PROMPT = list(range(3, 403))  # Three blocks of the prefix cache, which hold 384 tokens.
QUESTION = [{"role": "user", "content": "Why?"}]
CHAT_MARKERS = {"system_turn_start": "[", "turn_start": "e", "end_of_name": ":", "end_of_turn": ""}


class Startup(NamedTuple):
    """What can be seen only before the first test has run."""

    listed_with_an_empty_folder: dict
    loaded_before_any_request: int


@pytest.fixture(scope="module")
def adapter_dir(cluster):
    folder = cluster.folder / "adapters"
    folder.mkdir()
    return folder


@pytest.fixture(scope="module", autouse=True)
def startup(cluster, adapter_dir):
    """Serves `llama` with an empty `adapter_dir`, and then drops the adapters `one` and `two` into it."""
    cluster.add_node(num_cpus=4, num_gpus=0)
    engine = {"max_loras": 2, "max_cpu_loras": MOST_LOADED, "max_lora_rank": 16, "enable_prompt_tokens_details": True}
    model = {"checkpoint": str(ZARR.path), "dtype": "float32", "overrides": {"add_bos": False}, "engine": engine}
    cluster.deploy(ingress=INGRESS, llama=model | {"adapter_dir": str(adapter_dir), "max_adapter_bytes": 3 * 2**20})
    cluster.wait_for_phase("llama", "ready")
    listed = listed_versions(cluster)
    shutil.copy(LORA.path, adapter_dir / "one.nemo")
    LORA_TP2.unpacked(adapter_dir / "two")
    wait_until_served(cluster, "llama:one", "llama:two")
    return Startup(listed, loaded_adapters(cluster))


@pytest.fixture(scope="module")
def overwritten_adapter(cluster, adapter_dir):
    """The model name of an adapter that was served as LORA, and whose file has since been overwritten with junk."""
    path = adapter_dir / "ruined.nemo"
    shutil.copy(LORA.path, path)
    wait_until_served(cluster, "llama:ruined")
    path.write_bytes(b"junk" * 999)
    wait_for_errors_of(cluster, "ruined")
    return "llama:ruined"


@pytest.fixture(scope="module")
def peft(tmp_path_factory):
    return PeftJudge(tmp_path_factory)


def listed_versions(cluster):
    return {entry["id"]: entry.get("version") for entry in cluster.http.get("/v1/models").json()["data"]}


def loaded_adapters(cluster):
    return cluster.behind_ingress("llama", "loaded_adapters")


def adapter_errors(cluster):
    return cluster.models()["llama"]["adapters"]["errors"]


def wait_until_served(cluster, *names):
    cluster.wait_on_every_ingress(lambda: all(listed_versions(cluster).get(name) for name in names))


def wait_for_errors_of(cluster, *names):
    cluster.wait_on_every_ingress(lambda: set(names) <= adapter_errors(cluster).keys())


def test_a_model_with_an_empty_adapter_folder_is_listed_alone(startup):
    assert startup.listed_with_an_empty_folder == {"llama": None}


def test_an_adapter_is_not_loaded_until_it_is_asked_for(startup):
    assert startup.loaded_before_any_request == 0


def test_files_dropped_in_the_folder_answer_beside_their_base(cluster):
    # Both slots are then full, which is when vLLM's CPU kernels would give the base an adapter.
    assert_greedy_at_once(cluster, BASE_AND_BOTH_ADAPTERS)


def test_the_events_of_a_stream_name_the_adapter(cluster):
    with cluster.stream("llama:one", "x", max_tokens=3) as stream:
        assert {event["model"] for event in stream if event != "[DONE]"} == {"llama:one"}


def test_what_cannot_be_served_is_a_4xx_and_disturbs_nothing(cluster, adapter_dir, tmp_path):
    def four_times_the_rank(state):
        return {key: torch.cat([matrix] * 4, dim=int("linear_out" in key)) for key, matrix in state.items()}

    wide = LORA.unpacked(tmp_path / "wide")
    edit_config(wide, peft={"peft_scheme": "lora", "lora_tuning": {"adapter_dim": 32}})
    edit_adapter_weights(wide, four_times_the_rank)
    wide.rename(adapter_dir / "wide")
    shutil.copy(FOR_ANOTHER_BASE.path, adapter_dir / "foreign.nemo")
    wait_for_errors_of(cluster, "wide", "foreign")
    assert adapter_errors(cluster).keys().isdisjoint({"one", "two"})

    cluster.assert_greedy("llama:one", LORA)
    loaded_before = loaded_adapters(cluster)
    refusals = {
        "wide": (422, "max_lora_rank: 32"),
        "foreign": (422, "another architecture"),
        "tow": (404, "'two'"),
        "": (404, "one"),
    }
    for name, (status, cause) in refusals.items():
        response = cluster.complete(f"llama:{name}", "x")
        assert response.status_code == status, response.text
        assert cause in response.json()["error"]["message"]
    assert loaded_adapters(cluster) == loaded_before
    cluster.assert_greedy("llama:one", LORA)


def test_an_adapter_whose_file_is_overwritten_with_junk_keeps_its_last_good_version(cluster, overwritten_adapter):
    cluster.assert_greedy(overwritten_adapter, LORA)


def test_an_adapter_with_a_nan_is_refused_beside_traffic_that_stays_right(cluster, adapter_dir, tmp_path):
    adapter = convert(LORA.path, tmp_path / "nan", base=ZARR.path)
    tensors = load_file(adapter / "adapter_model.safetensors")
    tensors["base_model.model.model.layers.1.mlp.down_proj.lora_B.weight"][-1, -1] = math.nan
    save_file(tensors, adapter / "adapter_model.safetensors")
    adapter.rename(adapter_dir / "nan")
    cluster.wait_on_every_ingress(lambda: cluster.complete("llama:nan", "x").status_code != 404)

    with ThreadPoolExecutor(4) as pool:
        requests = [pool.submit(cluster.complete, "llama:nan", "x") for _ in range(16)]
        assert_greedy_at_once(cluster, BASE_AND_BOTH_ADAPTERS)
    assert {request.result().status_code for request in requests} == {422}
    assert "down_proj.lora_B.weight holds a NaN" in requests[0].result().json()["error"]["message"]
    cluster.assert_greedy("llama", ZARR)


def test_a_replacement_is_not_answered_from_the_old_versions_prefix_cache(cluster, peft):
    created = upload(cluster, "swapped", LORA.path)
    assert created.status_code == 201, created.text
    assert listed_versions(cluster)["llama:swapped"] == created.json()["version"]
    generate(cluster, "llama:swapped", LONG_PROMPT)
    warm = generate(cluster, "llama:swapped", LONG_PROMPT)
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] == 384
    assert peft.are_greedy(LORA.path, LONG_PROMPT, warm["choices"][0]["token_ids"])

    assert upload(cluster, "swapped", LORA_TP2.path).status_code == 200
    answers = [generate(cluster, "llama:swapped", LONG_PROMPT) for _ in range(6)]  # At once, through every ingress.
    assert answers[0]["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    (tokens,) = {tuple(answer["choices"][0]["token_ids"]) for answer in answers}
    assert peft.are_greedy(LORA_TP2.path, LONG_PROMPT, tokens)
    assert not peft.are_greedy(LORA.path, LONG_PROMPT, tokens)


def test_a_running_request_finishes_on_the_version_it_began_with(cluster, peft):
    assert upload(cluster, "running", LORA_TP2.path).status_code == 201
    prompt = LORA.expected["prompts"][0]["input_ids"]
    with cluster.stream("llama:running", prompt, max_tokens=480, ignore_eos=True, return_token_ids=True) as stream:
        received = [next(stream)]
        assert upload(cluster, "running", LORA.path).status_code == 200
        cluster.assert_greedy("llama:running", LORA)
        received += stream
    tokens = [token for event in received[:-1] for token in event["choices"][0]["token_ids"]]
    assert peft.are_greedy(LORA_TP2.path, prompt, tokens)


def test_more_adapters_than_slots_are_answered_and_idle_ones_are_freed_in_the_engine(cluster, peft, tmp_path):
    def only(part):
        return lambda state: {key: value for key, value in state.items() if part in key}

    parts = ["kqv", "dense", "hto4h", "layers.0", "layers.1"]
    sources = {part: edit_adapter_weights(LORA.unpacked(tmp_path / part), only(part)) for part in parts}
    sources["peft"] = convert(LORA_TP2.path, tmp_path / "peft", base=ZARR.path)
    for name, source in sources.items():
        (source / "padding").write_bytes(bytes(2**21))  # So that the upload comes in several pieces.
        assert upload(cluster, name, pack(source, tmp_path / "upload.tar", top=name)).status_code == 201
    prompt = LORA.expected["prompts"][1]["input_ids"]

    def name_and_tokens(name):
        return name, tuple(generate(cluster, f"llama:{name}", prompt)["choices"][0]["token_ids"])

    with ThreadPoolExecutor(12) as pool:
        answers = set(pool.map(name_and_tokens, list(sources) * 4))
    assert len({tokens for _, tokens in answers}) == len(sources)
    for name, tokens in answers:
        assert peft.are_greedy(sources[name], prompt, tokens), name
    assert loaded_adapters(cluster) == MOST_LOADED


def upload_with_data_config(cluster, tmp_path, name, data):
    """Upload LORA as if it had been trained with these data settings. Returns its tokenizer's `encode`."""
    source = edit_config(LORA.unpacked(tmp_path / name), data=data)
    assert upload(cluster, name, pack(source, tmp_path / f"{name}.nemo")).status_code == 201
    return sentencepiece.SentencePieceProcessor(str(next(source.glob("*.model")))).encode


def chat(cluster, name, **fields):
    body = {"model": name, "messages": QUESTION, "temperature": 0, "max_tokens": 200, "return_token_ids": True}
    return cluster.http.post("/v1/chat/completions", json=body | fields).json()


def test_a_base_with_no_chat_template_refuses_a_chat(cluster):
    assert "chat template" in chat(cluster, "llama")["error"]["message"]


def test_an_adapter_has_its_own_prompt_template_and_bos(cluster, tmp_path):
    def prompt_ids(name):
        return generate(cluster, name, "Why?")["choices"][0]["prompt_token_ids"]

    data = {"train_ds": {"prompt_template": "Q: {input} A: {output}", "add_bos": True}}
    encode = upload_with_data_config(cluster, tmp_path, "qa", data)
    assert chat(cluster, "llama:qa")["prompt_token_ids"] == [1, *encode("Q: Why? A:")]
    assert prompt_ids("llama") == encode("Why?")
    assert prompt_ids("llama:qa") == [1, *encode("Why?")]


def test_an_adapter_has_its_own_chat_markers_and_stops_at_the_next_turn(cluster, tmp_path):
    encode = upload_with_data_config(cluster, tmp_path, "chatty", {"chat": True, "chat_prompt_tokens": CHAT_MARKERS})
    stopped = chat(cluster, "llama:chatty")
    unstopped_text = chat(cluster, "llama:chatty", ignore_eos=True)["choices"][0]["message"]["content"]
    assert stopped["prompt_token_ids"] == encode("[System:eUser:Why?eAssistant:")
    assert stopped["choices"][0]["stop_reason"] == "e"
    assert stopped["choices"][0]["message"]["content"] == unstopped_text.partition("e")[0]


class TestRefusedUploads:
    @pytest.fixture(autouse=True)
    def no_file_is_left(self, cluster, adapter_dir):
        before = sorted(cluster.folder.rglob("*.nemo"))
        yield
        assert sorted(cluster.folder.rglob("*.nemo")) == before
        assert list(adapter_dir.glob(".*")) == []

    @pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer second"}], ids=["no key", "part of a key"])
    def test_an_upload_needs_an_admin_key(self, cluster, headers):
        assert upload(cluster, "x", LORA.path, headers).status_code == 401

    def test_a_name_must_be_a_plain_file_name(self, cluster):
        for name in ("..%2Fescape", "%2E%2E", ".hidden", "a%00b", "a%2Fb", "x" * 200):
            assert upload(cluster, name, LORA.path).status_code == 400, name

    def test_a_broken_replacement_leaves_the_adapter_as_it_was(self, cluster):
        response = upload(cluster, "two", FOR_ANOTHER_BASE.path)
        assert response.status_code == 422, response.text
        assert "another architecture" in response.text
        cluster.assert_greedy("llama:two", LORA_TP2)

    def test_a_body_of_undeclared_length_is_cut_off_at_the_limit(self, cluster):
        pieces = (bytes(2**19) for _ in range(7))
        assert cluster.http.put("/v1/models/llama/adapters/x", content=pieces, headers=ADMIN).status_code == 413


def test_a_deleted_adapter_is_gone_from_every_ingress_and_from_the_folder(cluster, adapter_dir):
    def delete():
        return cluster.http.delete("/v1/models/llama/adapters/deleted", headers=ADMIN)

    LORA_TP2.unpacked(adapter_dir / "deleted")
    wait_until_served(cluster, "llama:deleted")
    cluster.assert_greedy("llama:deleted", LORA_TP2)

    assert delete().status_code == 200
    assert delete().status_code == 404
    assert {cluster.complete("llama:deleted", "x").status_code for _ in range(6)} == {404}
    assert not (adapter_dir / "deleted").exists()


def test_adapters_are_served_while_the_converter_is_replaced(cluster, adapter_dir, overwritten_adapter):
    (converter,) = cluster.processes("ray::ServeReplica:llama:Converter")
    converter.kill()
    cluster.assert_greedy(overwritten_adapter, LORA)
    shutil.copy(LORA_TP2.path, adapter_dir / "after.nemo")
    wait_until_served(cluster, "llama:after")  # Only the new Converter can have found it.
    cluster.assert_greedy(overwritten_adapter, LORA)  # Its file is junk, so this version comes from the cache's record.
