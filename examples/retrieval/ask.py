"""Answer a question from a few passages, using the three models of the serve_config.yaml beside this file.

Usage: python examples/retrieval/ask.py [QUESTION] [URL]
"""

import sys

import numpy as np
from openai import OpenAI

PASSAGES = [
    "The ferry to the island leaves at 7:40 every morning.",
    "The lighthouse on the island was built in 1871.",
    "The harbour museum was built in 1964, and is closed on Mondays.",
    "Puffins nest on the northern cliffs from April to August.",
    "The lighthouse is painted white, with two red bands.",
]
question = sys.argv[1] if len(sys.argv) > 1 else "In which year was the lighthouse built?"
client = OpenAI(base_url=(sys.argv[2] if len(sys.argv) > 2 else "http://127.0.0.1:8000") + "/v1", api_key="none")


def embed(texts, input_type):
    reply = client.embeddings.create(model="embedder", input=texts, extra_body={"input_type": input_type})
    return np.array([each.embedding for each in reply.data])


# The embedder finds the three passages that are closest to the question.
similarity = embed(PASSAGES, "passage") @ embed([question], "query")[0]
nearest = [PASSAGES[index] for index in np.argsort(-similarity)[:3]]

# The reranker picks the best of those. OpenAI's client has no method for this route, so it is called by its path.
ranking = {"model": "reranker", "query": question, "documents": nearest, "top_n": 1}
best = client.post("/rerank", body=ranking, cast_to=object)["results"][0]["document"]["text"]
print("Passage:", best)

# The chat model answers from that passage.
messages = [{"role": "user", "content": f"{best}\n\n{question}"}]
reply = client.chat.completions.create(model="generator", messages=messages, temperature=0, max_tokens=40)
print("Answer:", reply.choices[0].message.content)
