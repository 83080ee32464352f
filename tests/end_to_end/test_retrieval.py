"""NeMo's embedding and reranking models through the running service, which the tests share."""

import json

import numpy as np
import openai
import pytest

from nemoserve import convert
from tests.support.retrieval import (
    EMBEDDER,
    IDS,
    PASSAGES,
    QUERY,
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

CHAT = {"messages": [{"role": "user", "content": "x"}]}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The two models, converted for transformers, and an adapter for the embedder."""
    folder = tmp_path_factory.mktemp("judged")
    embedder = convert(EMBEDDER.path, folder / EMBEDDER.name)
    reranker = convert(RERANKER.path, folder / RERANKER.name)
    return {"embedder": embedder, "reranker": reranker, "adapter": random_adapter(embedder, folder / "adapter")}


@pytest.fixture(scope="module", autouse=True)
def deployed(cluster, folders):
    cluster.add_node(num_cpus=2, num_gpus=0)
    embedder = {"checkpoint": str(EMBEDDER.path), "adapters": {"tuned": str(folders["adapter"])}}
    common = {"dtype": "float32", "overrides": {"seq_length": 512}}
    cluster.deploy(embedder=embedder | common, reranker={"checkpoint": str(RERANKER.path)} | common)
    cluster.wait_for_phase("embedder", "ready")
    cluster.wait_for_phase("reranker", "ready")


def post(cluster, path, model, **body):
    response = cluster.http.post(path, json={"model": model, **body})
    assert response.status_code == 200, response.text
    return response.json()


def embed(cluster, model="embedder", **body):
    return [entry["embedding"] for entry in post(cluster, "/v1/embeddings", model, **body)["data"]]


def test_the_reference_vectors_come_from_every_form_of_input(cluster):
    chats = [[{"role": "user", "content": text}] for text in TEXTS]
    for body in ({"input": TEXTS}, {"input": IDS}, {"messages": chats}, {"input": TEXTS, "priority": -3}):
        assert_near(embed(cluster, **body), VECTORS)
    for body in ({"input": TEXTS[0]}, {"input": IDS[0]}, {"messages": chats[0]}):
        assert_near(embed(cluster, **body), VECTORS[:1])


def test_vectors_as_base64(cluster):
    reply = cluster.openai.embeddings.create(model="embedder", input=TEXTS)  # The client asks for base64 by default.
    assert_near([entry.embedding for entry in reply.data], VECTORS)


def test_vectors_as_bytes(cluster):
    body = {"model": "embedder", "input": TEXTS, "encoding_format": "bytes"}
    response = cluster.http.post("/v1/embeddings", json=body)
    assert len(json.loads(response.headers["metadata"])["data"]) == 3
    assert_near(np.frombuffer(response.content, np.float32).reshape(3, -1).copy(), VECTORS)


def test_the_pooling_route_gives_the_same_vectors(cluster):
    assert_near([entry["data"] for entry in post(cluster, "/pooling", "embedder", input=TEXTS)["data"]], VECTORS)


def test_input_type_adds_the_training_prefix(cluster, folders):
    assert_near(embed(cluster, input=QUERY, input_type="query"), VECTORS[1:2])
    assert_near(embed(cluster, messages=[{"role": "user", "content": QUERY}], input_type="query"), VECTORS[1:2])
    expected = embedded(folders["embedder"], [f"passage: {passage}" for passage in PASSAGES])
    assert_near(embed(cluster, input=PASSAGES, input_type="passage"), expected)


@pytest.mark.parametrize(
    ("body", "cause"),
    [({"input": IDS, "input_type": "query"}, "not text"), ({"input": "x", "input_type": "q"}, "must be")],
    ids=["with token ids", "unknown"],
)
def test_an_input_type_that_cannot_be_applied_is_refused(cluster, body, cause):
    response = cluster.http.post("/v1/embeddings", json={"model": "embedder", **body})
    assert response.status_code == 400, response.text
    assert cause in response.text


def test_an_input_is_truncated_only_on_request(cluster):
    too_long = IDS[2] * 20
    with pytest.raises(openai.BadRequestError, match="512"):
        cluster.openai.embeddings.create(model="embedder", input=[too_long])
    assert_near(embed(cluster, input=too_long, truncate="END"), embed(cluster, input=too_long[:512]))
    assert_near(embed(cluster, input=f"{TEXTS[0]} and more", truncate_prompt_tokens=len(IDS[0])), VECTORS[:1])


def test_a_long_shared_prefix_is_not_taken_from_a_cache(cluster, folders):
    """With attention both ways, a prefix cached from the first text would be wrong for the second."""
    texts = [TEXTS[2] * 6 + ending for ending in (TEXTS[0], TEXTS[1])]
    assert_near([embed(cluster, input=text)[0] for text in texts], embedded(folders["embedder"], texts))


def test_an_adapter_changes_its_own_vectors_and_not_the_bases(cluster, folders):
    expected = embedded(folders["embedder"], TEXTS, folders["adapter"])
    assert (expected - VECTORS).abs().max() > 0.01
    assert_near(embed(cluster, "embedder:tuned", input=TEXTS), expected)
    assert_near(embed(cluster, input=TEXTS), VECTORS)


@pytest.mark.parametrize("inputs", [TEXTS, IDS], ids=["texts", "token ids"])
def test_the_reranker_gives_the_reference_scores(cluster, inputs):
    assert_near([entry["probs"] for entry in post(cluster, "/classify", "reranker", input=inputs)["data"]], SCORES)


def test_the_reranker_gets_its_training_template(cluster, folders):
    templated = [f"question:{QUERY} \n \n passage:{passage}" for passage in PASSAGES]
    expected = scored(folders["reranker"], templated)[:, 0]
    scores = post(cluster, "/score", "reranker", queries=QUERY, documents=PASSAGES)["data"]
    assert_near([entry["score"] for entry in scores], expected)
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        results = post(cluster, path, "reranker", query=QUERY, documents=PASSAGES)["results"]
        assert [result["index"] for result in results] == expected.argsort(descending=True).tolist(), path
        assert_near([result["relevance_score"] for result in results], expected.sort(descending=True).values)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/chat/completions", {"model": "embedder", **CHAT}, "Its routes are: /v1/embeddings, /v2/embed, /pooling"),
        ("/v1/embeddings", {"model": "reranker", "input": "x"}, "/classify, /score"),
        ("/v1/embeddings", {"model": "embedder", **CHAT, "chat_template": "x"}, "trust_request_chat_template"),
        ("/v2/rerank", {"query": "x"}, "must name a `model`"),
    ],
    ids=["a chat with the embedder", "vectors from the reranker", "a client's template", "no model"],
)
def test_refusals_name_their_cause(cluster, path, body, cause):
    response = cluster.http.post(path, json=body)
    assert response.status_code == 400, response.text
    assert cause in response.json()["error"]["message"]


def test_tritons_generate_route_refuses_an_embedder_and_names_its_routes(cluster):
    response = cluster.http.post("/v2/models/embedder/generate", json={"text_input": "x"})
    assert response.status_code == 400, response.text
    assert "/v1/embeddings" in response.json()["error"]
