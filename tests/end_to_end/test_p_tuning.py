"""P-tuning through the running service, beside LoRA and the base."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

from nemoserve import convert
from tests.end_to_end.adapter_requests import INGRESS, assert_greedy_at_once, generate, upload
from tests.support.p_tuning import P_TUNING, VIRTUAL_TOKENS, with_other_tokens
from tests.support.ray_cluster import text_of
from tests.support.references import LORA, ZARR, logits, pack

pytestmark = pytest.mark.slow

CONTEXT = 256
PROMPT = P_TUNING.expected["prompts"][0]


@pytest.fixture(scope="module", autouse=True)
def deployed(cluster, tmp_path_factory):
    cluster.add_node(num_cpus=4, num_gpus=0)
    model = {
        "checkpoint": str(ZARR.path),
        "dtype": "float32",
        "max_model_len": CONTEXT,
        "adapters": {"tuned": str(P_TUNING.path), "lora": str(LORA.path)},
        "adapter_dir": str(tmp_path_factory.mktemp("adapters")),
        "autoscaling": {"min_replicas": 2},
        "engine": {"max_loras": 1, "block_size": 32},
    }
    cluster.deploy(ingress=INGRESS, llama=model)
    cluster.wait_for_replicas("llama", 2)


@pytest.fixture(scope="module")
def others(cluster, tmp_path_factory):
    """Three more p-tuning adapters, which are uploaded. By name, their files."""
    folder = tmp_path_factory.mktemp("others")
    files = {}
    for seed in range(3):
        path = pack(with_other_tokens(folder / str(seed), seed), folder / f"{seed}.nemo")
        assert upload(cluster, f"other{seed}", path).status_code == 201
        files[f"llama:other{seed}"] = path
    return files


def test_p_tuning_lora_and_the_base_give_their_tokens_in_one_batch(cluster):
    assert_greedy_at_once(cluster, {"llama": ZARR, "llama:tuned": P_TUNING, "llama:lora": LORA})


def test_adapters_that_share_a_long_prompt_each_get_what_peft_gives(cluster, others, tmp_path):
    """The prompt fills several blocks of the prefix cache, and each adapter sends it several times."""
    prompt = PROMPT["input_ids"] * 12
    base = convert(ZARR.path, tmp_path / "base")
    adapters = {name: convert(path, tmp_path / name, base=base) for name, path in others.items()} | {"llama": None}
    with ThreadPoolExecutor(8) as pool:
        names = list(adapters) * 4
        answers = list(pool.map(lambda name: generate(cluster, name, prompt)["choices"][0]["token_ids"], names))
    for name, tokens in zip(names, answers, strict=True):
        scores = logits(base, torch.tensor([prompt + tokens]), adapters[name])[0, -len(tokens) - 1 : -1]
        assert (scores.max(1).values - scores[range(len(tokens)), tokens]).max() < 1e-3, name
    assert len({tuple(tokens) for tokens in answers}) > 1


def test_virtual_tokens_are_in_no_echo_no_count_and_no_log_probability(cluster):
    expected = load_file(P_TUNING.folder / "expected.safetensors")
    ids = expected["input_ids"][0, VIRTUAL_TOKENS:].tolist()
    reply = cluster.complete("llama:tuned", ids, max_tokens=1, echo=True, logprobs=1, return_token_ids=True).json()
    (choice,) = reply["choices"]
    assert (reply["model"], reply["usage"]["prompt_tokens"], choice["prompt_token_ids"]) == (
        "llama:tuned",
        len(ids),
        ids,
    )
    first, *found, _ = choice["logprobs"]["token_logprobs"]
    wanted = expected["logits"][0, VIRTUAL_TOKENS:-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    assert first is None
    torch.testing.assert_close(torch.tensor(found), wanted, atol=1e-3, rtol=0)


def test_a_text_is_continued_and_echoed(cluster):
    reply = cluster.complete("llama:tuned", PROMPT["prompt"], max_tokens=16, echo=True, return_token_ids=False).json()
    assert reply["choices"][0]["text"] == PROMPT["prompt"] + PROMPT["greedy_text"]


def test_several_answers_and_a_beam_search_have_the_virtual_tokens(cluster):
    fields = {"max_tokens": 4, "return_token_ids": True}
    several = cluster.complete("llama:tuned", PROMPT["input_ids"], n=2, temperature=1, top_k=1, **fields).json()
    assert [choice["token_ids"] for choice in several["choices"]] == [PROMPT["greedy_ids"][:4]] * 2
    beam = cluster.complete("llama:tuned", PROMPT["input_ids"], use_beam_search=True, **fields).json()
    assert beam["choices"][0]["token_ids"][-4:] == PROMPT["greedy_ids"][:4]


def test_they_count_against_the_context(cluster):
    prompt = [5] * (CONTEXT - VIRTUAL_TOKENS - 4)
    for max_tokens in (4, None):
        reply = cluster.complete("llama:tuned", prompt, max_tokens=max_tokens, ignore_eos=True).json()
        assert reply["usage"]["completion_tokens"] == 4
    assert cluster.complete("llama", prompt, max_tokens=5).status_code == 200
    for stream in (False, True):
        refusal = cluster.complete("llama:tuned", prompt, max_tokens=5, stream=stream)
        assert refusal.status_code == 400
        assert f"The adapter takes {VIRTUAL_TOKENS}" in refusal.text


def test_a_client_can_name_them_neither_by_id_nor_by_sending_embeddings(cluster):
    vocabulary = P_TUNING.expected["tokenizer_vocab_size"]
    assert cluster.complete("llama", [vocabulary, 5]).status_code == 400
    refusal = cluster.complete("llama", None, prompt_embeds="AAAA")
    assert refusal.status_code == 400
    assert "enable-prompt-embeds" in refusal.text
    placeholder = cluster.http.post("/tokenize", json={"model": "llama", "prompt": "<prompt_embeds>"}).json()
    assert max(placeholder["tokens"]) < vocabulary


def test_a_stream_goes_on_at_another_replica(cluster):
    cluster.wait_for_replicas("llama", 2)
    request = {"prompt": PROMPT["input_ids"], "max_tokens": 220, "ignore_eos": True}
    undisturbed = cluster.complete("llama:tuned", **request).json()["choices"][0]["text"]
    resumed_before = cluster.models()["llama"]["resumed"]
    with cluster.stream("llama:tuned", **request) as stream:
        received = [next(stream)]
        for replica in cluster.replicas("llama"):
            replica.kill()
        received += stream
    assert text_of(received) == undisturbed
    assert cluster.models()["llama"]["resumed"] > resumed_before
    cluster.wait_for_replicas("llama", 2)
