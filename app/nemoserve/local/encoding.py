"""`AsyncEngine.encode` and `.score`. Each prompt is a request of its own, so each may have its own options."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar, cast

import orjson

from nemoserve.engine.requests.pooling import is_chat
from nemoserve.errors import ArgumentError, did_you_mean
from nemoserve.json_types import JsonObject
from nemoserve.local.model import LocalModel
from nemoserve.protocol.calls import whole_answer
from nemoserve.protocol.completions import require_success

T = TypeVar("T")
PerPrompt: TypeAlias = T | Sequence[T | None] | None  # Given once for all prompts, or as a list with one for each.

_SHARED_PARAMETERS = ("truncate_prompt_tokens", "truncation_side", "use_activation")
_ENCODE_PARAMETERS = (*_SHARED_PARAMETERS, "input_type", "truncate", "dimensions", "add_special_tokens")
_SCORE_PARAMETERS = (*_SHARED_PARAMETERS, "max_tokens_per_query", "max_tokens_per_doc", "instruction")


class PoolingOptions(NamedTuple):
    """The options of one call of `encode` or `score`, as the caller gave them."""

    params: PerPrompt[Mapping[str, object]]
    adapter: PerPrompt[str]
    priority: PerPrompt[int]


class _Route(NamedTuple):
    path: str
    result_key: str  # Where an item of the answer's `data` has its result.
    parameters: tuple[str, ...]  # The keys that `params` may have.


_EMBEDDINGS = _Route("/v1/embeddings", "embedding", _ENCODE_PARAMETERS)
_POOLING = _Route("/pooling", "data", _ENCODE_PARAMETERS)
_SCORE = _Route("/score", "score", _SCORE_PARAMETERS)


class _Request(NamedTuple):
    body: JsonObject
    adapter: str | None


async def encode(model: LocalModel, prompts: object, options: PoolingOptions) -> object:
    """Returns the vector of one prompt, or a list with the vector of each."""
    prompts = cast(str | list[object], _as_plain_lists(prompts))
    is_single = _is_one_prompt(prompts)
    batch = [prompts] if is_single else prompts
    inputs = [{"messages" if is_chat(prompt) else "input": prompt} for prompt in batch]
    route = _EMBEDDINGS if _EMBEDDINGS.path in model.server.routes else _POOLING
    results = await _send_all(model, route, inputs, options)
    return results[0] if is_single else results


async def score(
    model: LocalModel, queries: str | Sequence[str], documents: str | Sequence[str], options: PoolingOptions
) -> object:
    """Returns the score of one pair of texts, or a list with the score of each pair."""
    is_single = isinstance(queries, str) and isinstance(documents, str)
    if is_single:
        pair_count = 1
    elif isinstance(documents, str):
        pair_count = len(queries)
    else:
        pair_count = len(documents)
    pairs = zip(
        _one_for_each("queries", queries, pair_count, counted="documents"),
        _one_for_each("documents", documents, pair_count),
        strict=True,
    )
    inputs = [{"queries": query, "documents": document} for query, document in pairs]
    results = await _send_all(model, _SCORE, inputs, options)
    return results[0] if is_single else results


def _is_one_prompt(prompts: str | list[object]) -> bool:
    """One prompt is a text, or a list of token ids or of messages. A batch is a list of texts or of lists."""
    if isinstance(prompts, str):
        return True
    return bool(prompts) and not isinstance(prompts[0], str | list)


async def _send_all(
    model: LocalModel, route: _Route, inputs: Sequence[JsonObject], options: PoolingOptions
) -> list[object]:
    """Sends the requests together, so that the engine batches them. If one fails, the others are aborted."""
    requests = _checked_requests(model, route, inputs, options)
    tasks = [asyncio.create_task(_send(model, route, request)) for request in requests]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _checked_requests(
    model: LocalModel, route: _Route, inputs: Sequence[JsonObject], options: PoolingOptions
) -> list[_Request]:
    all_params = _one_for_each("params", options.params, len(inputs))
    adapters = cast(list[str | None], _one_for_each("adapter", options.adapter, len(inputs)))
    priorities = _one_for_each("priority", options.priority, len(inputs))
    requests = []
    for fields, params, adapter, priority in zip(inputs, all_params, adapters, priorities, strict=True):
        model.adapter(adapter)  # It raises for an unknown name, before any request is sent.
        body = {**fields, **_checked_params(params, route.parameters), "priority": priority or 0}
        requests.append(_Request(body, adapter))
    return requests


def _checked_params(params: object, known: Sequence[str]) -> Mapping[str, object]:
    if params is None:
        return {}
    if not isinstance(params, Mapping):
        raise ArgumentError(f"params must be a dict, or one for each prompt, with keys among: {', '.join(known)}.")
    if unknown := [str(name) for name in params if name not in known]:
        hint = did_you_mean(unknown[0], known) or f" They are: {', '.join(known)}."
        raise ArgumentError(f"There is no parameter {unknown[0]!r}.{hint}")
    return params


async def _send(model: LocalModel, route: _Route, request: _Request) -> object:
    status, answer = await whole_answer(model.ask(route.path, request.body, request.adapter))
    results = require_success(orjson.loads(answer), status)["data"]
    if len(results) != 1:
        raise ArgumentError("A prompt is one text, one list of token ids or one list of messages.")
    return results[0][route.result_key]


def _one_for_each(name: str, value: object, count: int, counted: str = "prompts") -> list[object]:
    """Repeats a single value `count` times, or checks that a list has that length."""
    value = _as_plain_lists(value)
    if not isinstance(value, list):
        return [value] * count
    if len(value) != count:
        raise ArgumentError(f"{name} has {len(value)} entries for {count} {counted}. Give one, or as many.")
    return value


def _as_plain_lists(value: object) -> object:
    """Copies tuples, arrays and tensors into lists, at every depth."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_as_plain_lists(item) for item in value]
    return value
