"""Embed and score in the caller's process. Each prompt is a request of its own, so each may have its own options."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

import orjson

from nemoserve.engine.requests.pooling import is_chat
from nemoserve.errors import ArgumentError, did_you_mean
from nemoserve.local.model import LocalModel
from nemoserve.protocol.calls import whole_answer
from nemoserve.protocol.completions import checked

_SHARED_PARAMETERS = "truncate_prompt_tokens truncation_side use_activation"
_PARAMETERS = {
    "score": "max_tokens_per_query max_tokens_per_doc instruction",
    "encode": "input_type truncate dimensions add_special_tokens",
}


async def encode(model: LocalModel, prompts: Any, params: Any, adapter: Any, priority: Any) -> Any:
    prompts = _plain(prompts)
    single = isinstance(prompts, str) or (bool(prompts) and not isinstance(prompts[0], str | list))
    bodies = [{"messages" if is_chat(each) else "input": each} for each in ([prompts] if single else prompts)]
    path, key = ("/v1/embeddings", "embedding") if "/v1/embeddings" in model.server.routes else ("/pooling", "data")
    results = await _ask_each(model, path, key, "encode", bodies, params, adapter, priority)
    return results[0] if single else results


async def score(model: LocalModel, queries: Any, documents: Any, params: Any, adapter: Any, priority: Any) -> Any:
    single = isinstance(queries, str) and isinstance(documents, str)
    count = 1 if single else len(queries if isinstance(documents, str) else documents)
    pairs = zip(
        _for_each("queries", queries, count, "documents"), _for_each("documents", documents, count), strict=True
    )
    bodies = [{"queries": query, "documents": document} for query, document in pairs]
    results = await _ask_each(model, "/score", "score", "score", bodies, params, adapter, priority)
    return results[0] if single else results


async def _ask_each(
    model: LocalModel, path: str, key: str, call: str, bodies: list[Any], params: Any, adapter: Any, priority: Any
) -> list[Any]:
    given = {"params": params, "adapter": adapter, "priority": priority}
    rows = list(zip(bodies, *(_for_each(name, value, len(bodies)) for name, value in given.items()), strict=True))
    for _, options, name, _ in rows:
        model.adapter(name)
        _check_parameters(options, f"{_SHARED_PARAMETERS} {_PARAMETERS[call]}".split())

    async def ask(body: dict[str, Any], options: Any, name: str | None, priority: int | None) -> Any:
        status, answer = await whole_answer(
            model.ask(path, {**body, **(options or {}), "priority": priority or 0}, name)
        )
        results = checked(orjson.loads(answer), status)["data"]
        if len(results) != 1:
            raise ArgumentError("A prompt is one text, one list of token ids or one list of messages.")
        return results[0][key]

    tasks = [asyncio.create_task(ask(*row)) for row in rows]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _check_parameters(options: Any, known: list[str]) -> None:
    if not isinstance(options, Mapping | None):
        raise ArgumentError(f"params must be a dict, or one for each prompt, with keys among: {', '.join(known)}.")
    if unknown := [str(name) for name in options or () if name not in known]:
        hint = did_you_mean(unknown[0], known) or f" They are: {', '.join(known)}."
        raise ArgumentError(f"There is no parameter {unknown[0]!r}.{hint}")


def _for_each(name: str, value: Any, count: int, counted: str = "prompts") -> list[Any]:
    if not isinstance(value := _plain(value), list):
        return [value] * count
    if len(value) != count:
        raise ArgumentError(f"{name} has {len(value)} entries for {count} {counted}. Give one, or as many.")
    return value


def _plain(value: Any) -> Any:
    """Tuples and arrays as new lists."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return [_plain(each) for each in value] if isinstance(value, Sequence) and not isinstance(value, str) else value
