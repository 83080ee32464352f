"""The commonest fields of each inference route, for `/openapi.json`. vLLM accepts more, and does the checking."""

from nemoserve.config import Limits
from nemoserve_ray.ingress.openapi import BOOLEAN, INTEGER, NUMBER, STRING, RequestBody, Schema, array_of, object_with

_TEXTS = {"anyOf": [STRING, array_of(STRING)]}
_TOKEN_IDS = array_of(INTEGER)
_PROMPTS = {"anyOf": [STRING, array_of(STRING), _TOKEN_IDS, array_of(_TOKEN_IDS)]}
_MESSAGE = object_with(
    {"role": {"enum": ["system", "user", "assistant"]}, "content": STRING}, required=["role", "content"]
)

_POOLING = object_with(
    {"input": _PROMPTS, "input_type": {"enum": ["query", "passage"]}, "truncate_prompt_tokens": INTEGER},
    required=["input"],
)
_SCORE = object_with({"queries": _TEXTS, "documents": _TEXTS}, required=["queries", "documents"])
_RERANK = object_with({"query": STRING, "documents": _TEXTS}, required=["query", "documents"])


def inference_body(path: str, limits: Limits) -> RequestBody:
    """The description of the body that the inference route at `path` takes."""
    sampling = _sampling_fields(limits)
    schemas = {
        "/v1/chat/completions": object_with({"messages": array_of(_MESSAGE), **sampling}, required=["messages"]),
        "/v1/completions": object_with(
            {"prompt": _PROMPTS, "logprobs": INTEGER, "echo": BOOLEAN, **sampling}, required=["prompt"]
        ),
        "/v1/embeddings": _POOLING,
        "/pooling": _POOLING,
        "/classify": _POOLING,
        "/score": _SCORE,
        "/v1/score": _SCORE,
        "/rerank": _RERANK,
        "/v1/rerank": _RERANK,
        "/v2/rerank": _RERANK,
        "/tokenize": object_with({"prompt": STRING}, required=["prompt"]),
        "/detokenize": object_with({"tokens": _TOKEN_IDS}, required=["tokens"]),
    }
    any_object = object_with({}, required=[])
    return RequestBody(schemas.get(path, any_object), names_a_model=True)


def _sampling_fields(limits: Limits) -> dict[str, Schema]:
    return {
        "max_tokens": INTEGER,
        "seed": INTEGER,
        "top_k": INTEGER,
        "priority": INTEGER,
        "temperature": NUMBER,
        "top_p": NUMBER,
        "presence_penalty": NUMBER,
        "frequency_penalty": NUMBER,
        "n": INTEGER | {"minimum": 1, "maximum": limits.max_n},
        "stop": _TEXTS,
        "stream": BOOLEAN,
    }
