"""Answer a question from a few passages, using the three models of the serve_config.yaml beside this file.

Usage: python examples/retrieval/ask.py [QUESTION] [URL]
"""

import sys
from typing import Any, cast

import numpy as np
from openai import OpenAI

PASSAGES = [
    "The ferry to the island leaves at 7:40 every morning.",
    "The lighthouse on the island was built in 1871.",
    "The harbour museum was built in 1964, and is closed on Mondays.",
    "Puffins nest on the northern cliffs from April to August.",
    "The lighthouse is painted white, with two red bands.",
]
DEFAULT_QUESTION = "In which year was the lighthouse built?"
DEFAULT_URL = "http://127.0.0.1:8000"


def embed(client: OpenAI, texts: list[str], input_type: str) -> np.ndarray:
    """A row for each text. `input_type` tells the embedder whether they are queries or passages."""
    reply = client.embeddings.create(model="embedder", input=texts, extra_body={"input_type": input_type})
    return np.array([item.embedding for item in reply.data])


def nearest_passages(client: OpenAI, question: str, count: int) -> list[str]:
    """The embedder finds the passages that are closest to the question."""
    passage_vectors = embed(client, PASSAGES, "passage")
    (question_vector,) = embed(client, [question], "query")
    similarities = passage_vectors @ question_vector
    closest_first = np.argsort(-similarities)
    return [PASSAGES[index] for index in closest_first[:count]]


def best_passage(client: OpenAI, question: str, passages: list[str]) -> str:
    """The reranker picks the best one. OpenAI's client has no method for this route, so it is called by its path."""
    body = {"model": "reranker", "query": question, "documents": passages, "top_n": 1}
    reply = cast(dict[str, Any], client.post("/rerank", body=body, cast_to=object))
    best = reply["results"][0]
    return str(best["document"]["text"])


def answer(client: OpenAI, question: str, passage: str) -> str | None:
    """The chat model answers from the passage."""
    reply = client.chat.completions.create(
        model="generator",
        messages=[{"role": "user", "content": f"{passage}\n\n{question}"}],
        temperature=0,
        max_tokens=40,
    )
    return reply.choices[0].message.content


def main() -> None:
    question = sys.argv[1] if len(sys.argv) > 1 else DEFAULT_QUESTION
    url = sys.argv[2] if len(sys.argv) > 2 else DEFAULT_URL
    client = OpenAI(base_url=f"{url}/v1", api_key="none")
    candidates = nearest_passages(client, question, count=3)
    passage = best_passage(client, question, candidates)
    print("Passage:", passage)
    print("Answer:", answer(client, question, passage))


if __name__ == "__main__":
    main()
