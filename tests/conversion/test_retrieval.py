"""The conversion of embedding and reranking models, against what NVIDIA's own code computed."""

import json

import pytest
from transformers import AutoTokenizer

from nemoserve import convert
from nemoserve.errors import UnsupportedError
from tests.support.references import Reference, run_cli
from tests.support.retrieval import EMBEDDER, IDS, RERANKER, SCORES, TEXTS, VECTORS, assert_near, embedded, scored


@pytest.fixture
def embedder(tmp_path):
    return convert(EMBEDDER.path, tmp_path)


def test_the_embedder_gives_its_reference_ids(embedder):
    assert AutoTokenizer.from_pretrained(embedder)(TEXTS)["input_ids"] == IDS


def test_the_embedder_gives_its_reference_vectors(embedder):
    assert_near(embedded(embedder, TEXTS), VECTORS)


def test_the_embedder_would_give_other_vectors_as_a_causal_model(embedder):
    config = json.loads((embedder / "config.json").read_text())
    (embedder / "config.json").write_text(json.dumps(config | {"is_causal": True}))
    assert (embedded(embedder, TEXTS) - VECTORS).abs().max() > 0.01


def test_verify_accepts_the_embedder(embedder, capsys):
    status, printed = run_cli(capsys, "verify", EMBEDDER.path, embedder)
    assert status == 0, printed


@pytest.mark.parametrize("temperature", [1, 0.2])
def test_the_reranker_gives_its_reference_over_its_temperature(tmp_path, temperature):
    folder = convert(RERANKER.path, tmp_path, overrides={"temperature": temperature})
    assert_near(scored(folder, TEXTS) * temperature, SCORES)


def test_the_recorded_bos_and_eos_reach_the_tokenizer(tmp_path):
    folder = convert(RERANKER.path, tmp_path, overrides={"add_bos": False, "add_eos": True})
    without_bos = IDS[0][1:]
    assert AutoTokenizer.from_pretrained(folder).encode(TEXTS[0]) == [*without_bos, RERANKER.expected["eos_token_id"]]


def test_the_recorded_pooling_reaches_the_config(tmp_path):
    folder = convert(RERANKER.path, tmp_path, overrides={"pool_type": "last"})
    assert json.loads((folder / "config.json").read_text())["pooling"] == "last"


@pytest.mark.parametrize(("reference", "task"), [(EMBEDDER, "embed"), (RERANKER, "rerank")])
def test_inspect_says_the_task(reference, task, capsys):
    _, printed = run_cli(capsys, "inspect", "--json", reference.path)
    assert json.loads(printed)["task"] == task


def test_a_pooling_that_vllm_lacks_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="pool_type='weighted_avg'"):
        convert(RERANKER.path, tmp_path, overrides={"pool_type": "weighted_avg"})


def test_an_embedder_is_refused_as_any_family_but_llama(tmp_path):
    with pytest.raises(UnsupportedError, match="bidirectional attention"):
        convert(EMBEDDER.path, tmp_path, model_type="mistral")


def test_a_generators_adapter_is_refused_on_an_embedder(tmp_path):
    with pytest.raises(UnsupportedError, match="is_causal is true in the adapter"):
        convert(Reference("nemo2-lora-tp2").path, tmp_path, base=EMBEDDER.path)
