"""`nemoserve batch --address`, on a cluster that is already running."""

import os

import pytest

from nemoserve import convert
from tests.end_to_end.batch_runs import Batch
from tests.support.references import TRAINED
from tests.support.retrieval import EMBEDDER, RERANKER, TEXTS, VECTORS, assert_near, scored
from tests.support.rewards import CHAT, STEERLM, recorded_scores

pytestmark = pytest.mark.slow


def test_every_kind_of_line_is_answered_and_the_devices_are_given_back(tmp_path, cluster):
    cluster.add_node(num_cpus=2, num_gpus=0)
    prompt = TRAINED.expected["prompts"][0]
    reranking = {"model": "reranker", "documents": TEXTS}
    requests = [
        ("/v1/embeddings", {"model": "embedder", "input": TEXTS}),
        ("/v1/completions", {"model": "llama", "prompt": prompt["prompt"], "temperature": 0}),
        ("/v1/score", reranking | {"queries": "q"}),
        ("/v1/rerank", reranking | {"query": "q"}),
        ("/classify", {"model": "reward", "messages": CHAT}),
        ("/v1/embeddings", {"model": "llama", "input": "x"}),
    ]
    references = {"embedder": EMBEDDER, "reranker": RERANKER, "llama": TRAINED, "reward": STEERLM}
    models = {name: {"checkpoint": str(reference.path), "dtype": "float32"} for name, reference in references.items()}
    models["llama"]["tensor_parallel_size"] = 2
    batch = Batch(tmp_path, requests, **models)
    batch.begin("--address", cluster.ray_address, RAY_AUTH_MODE=os.environ["RAY_AUTH_MODE"])

    *records, refused = batch.results()
    vectors, completion, scores, ranking, rewards = (record["response"]["body"] for record in records)
    reranker = convert(RERANKER.path, tmp_path / "judged")
    expected_scores = scored(reranker, [f"question:q \n \n passage:{text}" for text in TEXTS])
    assert_near([entry["embedding"] for entry in vectors["data"]], VECTORS)
    assert completion["choices"][0]["text"] == prompt["greedy_text"]
    assert_near([entry["score"] for entry in scores["data"]], expected_scores[:, 0])
    assert ranking["results"][0]["index"] == expected_scores.argmax()
    assert_near([entry["probs"] for entry in rewards["data"]], recorded_scores(STEERLM)[:1])
    assert refused["error"]["code"] == "unsupported_task"
    assert cluster.placement_groups() == []
