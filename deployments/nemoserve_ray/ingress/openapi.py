"""`GET /openapi.json`, made from the routes themselves. vLLM's documents list the rest of its routes' fields."""

from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

from starlette.routing import Route

from nemoserve.config import Limits
from nemoserve.protocol.triton.schema import INPUTS
from nemoserve_ray.ingress.access import PROBES

Schema = dict[str, Any]

_TEXT: Schema = {"type": "string"}
_WHOLE: Schema = {"type": "integer"}
_NUMBER: Schema = {"type": "number"}
_FLAG: Schema = {"type": "boolean"}
_VERSION = version("nemoserve")  # Once, since it reads files.


class Body(NamedTuple):
    schema: Schema
    media_type: str = "application/json"
    names_a_model: bool = False


class DescribedRoute(Route):
    def __init__(
        self, method: str, path: str, endpoint: Callable[..., Any], summary: str, body: Body | None = None
    ) -> None:
        super().__init__(path, endpoint, methods=[method])
        self.method = method
        self.summary = summary
        self.body = body


def _list(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _object(*required: str, **properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(required)}


_KINDS = {"BYTES": _TEXT, "INT64": _WHOLE, "FP32": _NUMBER, "BOOL": _FLAG}
_TENSOR_FIELDS = {
    "name": {"enum": list(INPUTS)},
    "datatype": {"enum": list(_KINDS)},
    "shape": _list(_WHOLE),
    "data": _list({"anyOf": list(_KINDS.values())}),
}
TRITON_INFER = Body(_object("inputs", inputs=_list(_object(*_TENSOR_FIELDS, **_TENSOR_FIELDS))))
TRITON_GENERATE = Body(_object("prompts", **{name: _KINDS[kind] for name, kind in INPUTS.items()}))
UPLOAD = Body(_TEXT | {"format": "binary"}, "application/octet-stream")


def inference_body(path: str, limits: Limits) -> Body:
    return Body(_common_fields(limits).get(path, _object()), names_a_model=True)


def _common_fields(limits: Limits) -> dict[str, Schema]:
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


def document(routes: Sequence[DescribedRoute], models: list[str]) -> Schema:
    model = _TEXT | ({"enum": models} if models else {})
    paths: dict[str, Schema] = {}
    for route in routes:
        paths.setdefault(route.path_format, {})[route.method.lower()] = _operation(route, model)
    return {
        "openapi": "3.1.0",
        "info": {"title": "nemoserve", "version": _VERSION},
        "paths": paths,
        "components": {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}],
    }


def _operation(route: DescribedRoute, model: Schema) -> Schema:
    operation: Schema = {
        "summary": route.summary,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": model if name == "model" else _TEXT}
            for name in route.param_convertors
        ],
        "responses": {"200": {"description": "The answer"}, "default": {"description": "An error, with its cause"}},
    }
    if route.body:
        schema = route.body.schema
        if route.body.names_a_model:
            schema = _object("model", *schema["required"], model=model, **schema["properties"])
        operation["requestBody"] = {"required": True, "content": {route.body.media_type: {"schema": schema}}}
    if route.path in PROBES:
        operation["security"] = []
    return operation
