import json

import pytest
from transformers import AutoTokenizer

from nemoserve import convert
from nemoserve.errors import UnsupportedError
from tests.support.references import Reference, run_cli
from tests.support.retrieval import EMBEDDER, IDS, RERANKER, SCORES, TEXTS, VECTORS, assert_near, embedded, scored


def test_the_embedder_gives_its_reference_and_would_not_as_a_causal_model(tmp_path, capsys):
    folder = convert(EMBEDDER.path, tmp_path)
    assert AutoTokenizer.from_pretrained(folder)(TEXTS)["input_ids"] == IDS
    assert_near(embedded(folder, TEXTS), VECTORS)
    assert run_cli(capsys, "verify", EMBEDDER.path, folder)[0] == 0
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"is_causal": True}))
    assert (embedded(folder, TEXTS) - VECTORS).abs().max() > 0.01


@pytest.mark.parametrize("temperature", [1, 0.2])
def test_the_reranker_gives_its_reference_over_its_temperature(tmp_path, temperature):
    folder = convert(RERANKER.path, tmp_path, overrides={"temperature": temperature})
    assert_near(scored(folder, TEXTS) * temperature, SCORES)


def test_recorded_bos_eos_and_pooling(tmp_path):
    folder = convert(RERANKER.path, tmp_path, overrides={"add_bos": False, "add_eos": True, "pool_type": "last"})
    assert AutoTokenizer.from_pretrained(folder).encode(TEXTS[0]) == [*IDS[0][1:], RERANKER.expected["eos_token_id"]]
    assert json.loads((folder / "config.json").read_text())["pooling"] == "last"


def test_inspect_says_the_task(capsys):
    tasks = [json.loads(run_cli(capsys, "inspect", "--json", each.path)[1])["task"] for each in (EMBEDDER, RERANKER)]
    assert tasks == ["embed", "rerank"]


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        (RERANKER, {"overrides": {"pool_type": "weighted_avg"}}, "pool_type='weighted_avg'"),
        (EMBEDDER, {"model_type": "mistral"}, "bidirectional attention"),
        (Reference("nemo2-lora-tp2"), {"base": EMBEDDER.path}, "is_causal is true in the adapter"),
    ],
)
def test_refusals(tmp_path, source, options, cause):
    with pytest.raises(UnsupportedError, match=cause):
        convert(source.path, tmp_path, **options)
