"""The retrieval example's config and script, which serve Hugging Face models. The tests share one service."""

import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.support.ray_cluster import BIN, Terminal
from tests.support.references import ROOT
from tests.support.retrieval import PASSAGES, QUERY, assert_near, embedded

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples/retrieval"
EMBEDDER_ID = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER_ID = "cross-encoder/ms-marco-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    service = Terminal()
    config = folder / "serve_config.yaml"
    config.write_text((EXAMPLE / "serve_config.yaml").read_text().replace("8000", str(service.port)))
    service.start([BIN / "serve", "run", config], folder, RAY_OVERRIDE_RESOURCES='{"CPU": 2}')
    try:
        service.wait_for_text("curl ")
        yield service
    finally:
        service.interrupt()


def test_the_script_finds_the_passage_and_answers_from_it(service):
    command = [sys.executable, EXAMPLE / "ask.py", "In which year was the lighthouse built?", service.url]
    passage, answer = subprocess.check_output(command, text=True).split("\n", 1)
    assert passage == "Passage: The lighthouse on the island was built in 1871."
    assert "1871" in answer


def test_the_embedder_gives_the_vectors_of_transformers(service):
    vectors = service.openai.embeddings.create(model="embedder", input=PASSAGES).data
    assert_near([vector.embedding for vector in vectors], embedded(EMBEDDER_ID, PASSAGES))


def test_the_reranker_gives_the_scores_of_transformers(service):
    response = service.http.post("/score", json={"model": "reranker", "queries": QUERY, "documents": PASSAGES})
    tokenizer = AutoTokenizer.from_pretrained(RERANKER_ID)
    pairs = tokenizer([QUERY] * len(PASSAGES), PASSAGES, padding=True, return_tensors="pt")
    with torch.no_grad():
        expected = AutoModelForSequenceClassification.from_pretrained(RERANKER_ID)(**pairs).logits[:, 0]
    assert_near([entry["score"] for entry in response.json()["data"]], expected)


def test_the_generator_refuses_to_embed_and_names_its_routes(service):
    refusal = service.http.post("/v1/embeddings", json={"model": "generator", "input": "x"})
    assert refusal.status_code == 400, refusal.text
    assert "/v1/chat/completions" in refusal.text
