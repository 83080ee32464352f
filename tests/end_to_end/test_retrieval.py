"""Embedding and reranking through the running service."""

import json
import subprocess
import sys

import numpy as np
import openai
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from nemoserve import convert
from tests.support.ray_cluster import BIN, Terminal
from tests.support.references import ROOT
from tests.support.retrieval import (
    EMBEDDER,
    IDS,
    RERANKER,
    SCORES,
    TEXTS,
    VECTORS,
    assert_near,
    embedded,
    random_adapter,
    scored,
)

pytestmark = pytest.mark.slow

QUERY, PASSAGES = "what is a class?", ["A class holds functions.", "Ünï 日本語", "The list is empty."]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("judged")
    embedder, reranker = (convert(each.path, folder / each.name) for each in (EMBEDDER, RERANKER))
    return {"embedder": embedder, "reranker": reranker, "adapter": random_adapter(embedder, folder / "adapter")}


def test_hugging_face_models_and_the_example(tmp_path):
    service, config = Terminal(), tmp_path / "serve_config.yaml"
    config.write_text((ROOT / "examples/retrieval/serve_config.yaml").read_text().replace("8000", str(service.port)))
    service.start([BIN / "serve", "run", config], tmp_path, RAY_OVERRIDE_RESOURCES='{"CPU": 2}')
    try:
        service.wait_for_text("curl ")
        command = [sys.executable, ROOT / "examples/retrieval/ask.py", "In which year was the lighthouse built?"]
        passage, answer = subprocess.check_output([*command, service.url], text=True).split("\n", 1)
        vectors = service.openai.embeddings.create(model="embedder", input=PASSAGES).data
        scores = service.http.post("/score", json={"model": "reranker", "queries": QUERY, "documents": PASSAGES})
        refusal = service.http.post("/v1/embeddings", json={"model": "generator", "input": "x"})
    finally:
        service.interrupt()
    assert (passage, "1871" in answer) == ("Passage: The lighthouse on the island was built in 1871.", True)
    assert_near([each.embedding for each in vectors], embedded("sentence-transformers/all-MiniLM-L6-v2", PASSAGES))
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    pairs = AutoTokenizer.from_pretrained(name)([QUERY] * 3, PASSAGES, padding=True, return_tensors="pt")
    with torch.no_grad():
        expected = AutoModelForSequenceClassification.from_pretrained(name)(**pairs).logits[:, 0]
    assert_near([each["score"] for each in scores.json()["data"]], expected)
    assert (refusal.status_code, "/v1/chat/completions" in refusal.text) == (400, True)


class TestNemoModels:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def deployed(cls, cluster, folders):
        cluster.add_node(num_cpus=2, num_gpus=0)
        embedder = {"checkpoint": str(EMBEDDER.path), "adapters": {"tuned": str(folders["adapter"])}}
        common = {"dtype": "float32", "overrides": {"seq_length": 512}}
        cluster.deploy(embedder=embedder | common, reranker={"checkpoint": str(RERANKER.path)} | common)

    @pytest.fixture
    def post(self, cluster):
        def post(path, model, **body):
            response = cluster.http.post(path, json={"model": model, **body})
            assert response.status_code == 200, response.text
            return response.json()

        return post

    @pytest.fixture
    def embed(self, post):
        return lambda model="embedder", **body: [
            each["embedding"] for each in post("/v1/embeddings", model, **body)["data"]
        ]

    def test_the_reference_vectors_from_every_form_of_input(self, cluster, post, embed):
        chats = [[{"role": "user", "content": text}] for text in TEXTS]
        for body in ({"input": TEXTS}, {"input": IDS}, {"messages": chats}, {"input": TEXTS, "priority": -3}):
            assert_near(embed(**body), VECTORS)
        for body in ({"input": TEXTS[0]}, {"input": IDS[0]}, {"messages": chats[0]}):
            assert_near(embed(**body), VECTORS[:1])
        as_base64 = cluster.openai.embeddings.create(model="embedder", input=TEXTS)  # The client's default.
        assert_near([each.embedding for each in as_base64.data], VECTORS)
        assert_near([each["data"] for each in post("/pooling", "embedder", input=TEXTS)["data"]], VECTORS)
        raw = cluster.http.post(
            "/v1/embeddings", json={"model": "embedder", "input": TEXTS, "encoding_format": "bytes"}
        )
        assert len(json.loads(raw.headers["metadata"])["data"]) == 3
        assert_near(np.frombuffer(raw.content, np.float32).reshape(3, -1).copy(), VECTORS)

    def test_input_type_adds_the_training_prefix(self, cluster, embed, folders):
        assert_near(embed(input=QUERY, input_type="query"), VECTORS[1:2])
        assert_near(embed(messages=[{"role": "user", "content": QUERY}], input_type="query"), VECTORS[1:2])
        expected = embedded(folders["embedder"], [f"passage: {each}" for each in PASSAGES])
        assert_near(embed(input=PASSAGES, input_type="passage"), expected)
        for body, cause in [
            ({"input": IDS, "input_type": "query"}, "not text"),
            ({"input": "x", "input_type": "q"}, "must be"),
        ]:
            response = cluster.http.post("/v1/embeddings", json={"model": "embedder", **body})
            assert (response.status_code, cause in response.text) == (400, True)

    def test_truncation_and_long_shared_prefixes(self, cluster, embed, folders):
        assert_near(embed(input=f"{TEXTS[0]} and more", truncate_prompt_tokens=len(IDS[0])), VECTORS[:1])
        with pytest.raises(openai.BadRequestError, match="512"):
            cluster.openai.embeddings.create(model="embedder", input=[IDS[2] * 20])
        assert_near(embed(input=IDS[2] * 20, truncate="END"), embed(input=(IDS[2] * 20)[:512]))
        # With attention both ways, a prefix cached from the first would be wrong for the second.
        texts = [TEXTS[2] * 6 + ending for ending in (TEXTS[0], TEXTS[1])]
        assert_near([embed(input=text)[0] for text in texts], embedded(folders["embedder"], texts))

    def test_an_adapter(self, embed, folders):
        expected = embedded(folders["embedder"], TEXTS, folders["adapter"])
        assert (expected - VECTORS).abs().max() > 0.01
        assert_near(embed("embedder:tuned", input=TEXTS), expected)
        assert_near(embed(input=TEXTS), VECTORS)

    def test_the_reference_scores(self, post):
        for given in (TEXTS, IDS):
            assert_near([each["probs"] for each in post("/classify", "reranker", input=given)["data"]], SCORES)

    def test_the_reranker_gets_its_training_template(self, post, folders):
        expected = scored(folders["reranker"], [f"question:{QUERY} \n \n passage:{each}" for each in PASSAGES])[:, 0]
        assert_near(
            [each["score"] for each in post("/score", "reranker", queries=QUERY, documents=PASSAGES)["data"]], expected
        )
        for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
            results = post(path, "reranker", query=QUERY, documents=PASSAGES)["results"]
            assert [each["index"] for each in results] == expected.argsort(descending=True).tolist()
            assert_near([each["relevance_score"] for each in results], expected.sort(descending=True).values)

    def test_refusals(self, cluster):
        chat = {"messages": [{"role": "user", "content": "x"}]}
        for path, body, cause in [
            ("/v1/chat/completions", {"model": "embedder", **chat}, "Its routes are: /v1/embeddings, /pooling"),
            ("/v1/embeddings", {"model": "reranker", "input": "x"}, "/classify, /score"),
            ("/v1/embeddings", {"model": "embedder", **chat, "chat_template": "x"}, "trust_request_chat_template"),
            ("/v2/rerank", {"query": "x"}, "must name a `model`"),
        ]:
            response = cluster.http.post(path, json=body)
            assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True), response.text
        triton = cluster.http.post("/v2/models/embedder/generate", json={"text_input": "x"})
        assert (triton.status_code, "/v1/embeddings" in triton.json()["error"]) == (400, True)
