"""Requests for an adapter: its weights held in the engine, and its own prompt format in place of the base's."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

from cachetools import LRUCache

from nemoserve.adapters.base import AdapterBase
from nemoserve.adapters.peft import PROMPT_FILE
from nemoserve.checkpoint.prompts import PromptFormat
from nemoserve.engine.adapter_pool import AdapterPool, Loader
from nemoserve.engine.options import EngineSpec
from nemoserve.errors import ReplicaLostError
from nemoserve.protocol.calls import AdapterRef


class Adapted(NamedTuple):
    body: dict[str, Any]
    stops: tuple[str, ...] | None  # None keeps the base's.
    bos_id: int | None  # To put before the prompt, where the base's tokenizer will not.
    hit: bool


class Adapters:
    def __init__(self, loader: Loader, spec: EngineSpec) -> None:
        base = AdapterBase.from_folder(spec.folder)
        self._base_fingerprint = base.fingerprint
        self._missing_bos = None if base.tokenizer.adds_bos else base.tokenizer.role_id("bos_token")
        self._special_tokens = {content for content, token in base.tokenizer.added.items() if token["special"]}
        self._prompt_formats: LRUCache[str, PromptFormat] = LRUCache(1024)
        # The engine has room for one more than the pool, which loads a newcomer before it evicts.
        self.pool = AdapterPool(loader, spec.options["max_loras"], spec.options["max_cpu_loras"] - 1)

    @asynccontextmanager
    async def hold(self, adapter: AdapterRef, body: dict[str, Any]) -> AsyncIterator[Adapted]:
        if adapter.base_fingerprint != self._base_fingerprint:
            raise ReplicaLostError("the replica still runs a base that this adapter was not checked against")
        prompt = await self._prompt_format(adapter.folder)
        async with self.pool.hold(adapter.version, Path(adapter.folder)) as hit:
            # vLLM tells adapters apart by name, in a batch and in the prefix cache, so the name is the version.
            yield self._in_format(body | {"model": adapter.version}, prompt, hit)

    async def _prompt_format(self, folder: str) -> PromptFormat:
        prompt: PromptFormat | None = self._prompt_formats.get(folder)
        if prompt is None:  # A shared disk may stall, and every stream of the replica is on this loop.
            prompt = self._prompt_formats[folder] = await asyncio.to_thread(_read_prompt_format, folder)
        return prompt

    def _in_format(self, body: dict[str, Any], prompt: PromptFormat, hit: bool) -> Adapted:
        chat = "messages" in body
        own_chat = chat and prompt.chat_template is not None and body.get("chat_template") is None
        ours: dict[str, Any] = {"chat_template": prompt.chat_template} if own_chat else {}
        if own_chat and self._special_tokens.intersection(prompt.stops):
            ours["skip_special_tokens"] = False  # Or the stop string could never be seen.
        given = body.get("prompt")
        text = isinstance(given[0] if isinstance(given, list) and given else given, str)
        decides_bos = prompt.add_bos is not None and (own_chat or text) and body.get("add_special_tokens") is None
        if decides_bos:
            ours["add_special_tokens"] = prompt.add_bos
        bos_id = self._missing_bos if decides_bos and prompt.add_bos else None
        return Adapted(body | ours, prompt.stops if own_chat else None, bos_id, hit)


def _read_prompt_format(folder: str) -> PromptFormat:
    try:
        return PromptFormat.from_json(json.loads(Path(folder, PROMPT_FILE).read_bytes()))
    except OSError as error:
        raise ReplicaLostError(f"its node cannot read {folder}: {error.strerror}; `cache_dir` must be shared") from None
