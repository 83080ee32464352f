"""`GET /openapi.json`. The inference routes take more fields than are listed, as vLLM's documents describe."""

from importlib.metadata import version
from typing import Any

from nemoserve.config import Limits
from nemoserve.engine.calls import INFERENCE_PATHS
from nemoserve.triton.schema import INPUTS

Schema = dict[str, Any]

_TEXT: Schema = {"type": "string"}
_WHOLE: Schema = {"type": "integer"}
_NUMBER: Schema = {"type": "number"}
_FLAG: Schema = {"type": "boolean"}


def _list(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _object(*required: str, **properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(required)}


def _operation(summary: str, body: Schema | None = None, kind: str = "application/json") -> Schema:
    responses = {"200": {"description": "The answer"}, "default": {"description": "An error, with its cause"}}
    content = {"requestBody": {"required": True, "content": {kind: {"schema": body}}}} if body else {}
    return {"summary": summary, "responses": responses, **content}


def _inference_bodies(limits: Limits) -> dict[str, Schema]:
    texts = {"anyOf": [_TEXT, _list(_TEXT)]}
    prompts = {"anyOf": [_TEXT, _list(_TEXT), _list(_WHOLE), _list(_list(_WHOLE))]}
    messages = _list(_object("role", "content", role={"enum": ["system", "user", "assistant"]}, content=_TEXT))
    sampling = {
        **dict.fromkeys(("max_tokens", "seed", "top_k", "priority"), _WHOLE),
        **dict.fromkeys(("temperature", "top_p", "presence_penalty", "frequency_penalty"), _NUMBER),
        "n": _WHOLE | {"minimum": 1, "maximum": limits.max_n},
        "stop": texts,
        "stream": _FLAG,
    }
    options = {"input_type": {"enum": ["query", "passage"]}, "truncate_prompt_tokens": _WHOLE}
    return {
        "/v1/chat/completions": _object("messages", messages=messages, **sampling),
        "/v1/completions": _object("prompt", prompt=prompts, logprobs=_WHOLE, echo=_FLAG, **sampling),
        **dict.fromkeys(("/v1/embeddings", "/pooling", "/classify"), _object("input", input=prompts, **options)),
        **dict.fromkeys(("/score", "/v1/score"), _object("queries", "documents", queries=texts, documents=texts)),
        **dict.fromkeys(
            ("/rerank", "/v1/rerank", "/v2/rerank"), _object("query", "documents", query=_TEXT, documents=texts)
        ),
        "/tokenize": _object("prompt", prompt=_TEXT),
        "/detokenize": _object("tokens", tokens=_list(_WHOLE)),
    }


def document(models: list[str], limits: Limits) -> Schema:
    model = _TEXT | ({"enum": models} if models else {})

    def named(*names: str) -> Schema:
        schemas = {name: model if name == "model" else _TEXT for name in names}
        return {
            "parameters": [{"name": name, "in": "path", "required": True, "schema": schemas[name]} for name in names]
        }

    paths: dict[str, Schema] = {}
    for path, body in _inference_bodies(limits).items():
        assert path in INFERENCE_PATHS
        asked = _object("model", *body["required"], model=model, **body["properties"])
        paths[path] = {"post": _operation("As in vLLM's own server", asked)}
    for path, summary in {
        "/v1/models": "The models and their adapters",
        "/status": "Each model's phase, replicas, queue and last error",
        "/v2": "Triton's server metadata",
    }.items():
        paths[path] = {"get": _operation(summary)}
    for path in ("/health", "/ready", "/v2/health/live", "/v2/health/ready"):
        paths[path] = {"get": _operation("A probe") | {"security": []}}
    paths["/v1/models/{model}"] = named("model") | {"get": _operation("One model or adapter")}
    paths["/v1/models/{model}/adapters/{name}"] = named("model", "name") | {
        "put": _operation("Add or replace an adapter", _TEXT | {"format": "binary"}, "application/octet-stream"),
        "delete": _operation("Remove an adapter"),
    }
    kinds = {"BYTES": _TEXT, "INT64": _WHOLE, "FP32": _NUMBER, "BOOL": _FLAG}
    data = _list({"anyOf": list(kinds.values())})
    fields = {"name": {"enum": list(INPUTS)}, "datatype": {"enum": list(kinds)}, "shape": _list(_WHOLE), "data": data}
    generate = _object("prompts", **{name: kinds[kind] for name, kind in INPUTS.items()})
    for suffix, operation in {
        **{each: {"get": _operation("As in Triton")} for each in ("", "/ready", "/config")},
        "/infer": {"post": _operation("As in Triton", _object("inputs", inputs=_list(_object(*fields, **fields))))},
        **{each: {"post": _operation("As in Triton", generate)} for each in ("/generate", "/generate_stream")},
    }.items():
        paths[f"/v2/models/{{model}}{suffix}"] = named("model") | operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "nemoserve", "version": version("nemoserve")},
        "paths": paths,
        "components": {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}],
    }
