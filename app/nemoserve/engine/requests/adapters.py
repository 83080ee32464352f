"""Prepare a request for an adapter: load its weights, and use its own prompt format in place of the base model's."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

from cachetools import LRUCache

from nemoserve.adapters.base import AdapterBase
from nemoserve.adapters.peft import PROMPT_FILE
from nemoserve.checkpoint.prompts import PromptFormat
from nemoserve.engine.adapter_pool import AdapterLoader, AdapterPool
from nemoserve.engine.options import EngineSpec
from nemoserve.errors import ReplicaLostError
from nemoserve.json_types import JsonObject
from nemoserve.protocol.calls import AdapterRef

_CACHED_PROMPT_FORMATS = 1024


class PreparedRequest(NamedTuple):
    """A request as vLLM is to get it. The defaults are those of a request for the base model."""

    body: JsonObject
    stops: tuple[str, ...] | None = None  # None keeps the base model's stop strings.
    bos_id: int | None = None  # A token to put before the prompt, where the base model's tokenizer will not.
    adapter_was_loaded: bool = False  # Whether the engine held the adapter before this request.


class AdapterRequests:
    """Prepares the requests for the adapters of one engine."""

    def __init__(self, loader: AdapterLoader, spec: EngineSpec) -> None:
        base = AdapterBase.from_folder(spec.folder)
        tokenizer = base.tokenizer
        self._base_fingerprint = base.fingerprint
        self._missing_bos_id = None if tokenizer.adds_bos else tokenizer.role_id("bos_token")
        self._special_tokens = {content for content, token in tokenizer.added.items() if token["special"]}
        self._prompt_formats: LRUCache[str, PromptFormat] = LRUCache(_CACHED_PROMPT_FORMATS)
        # The engine has room for one more than the pool, which loads a newcomer before it evicts.
        self.pool = AdapterPool(loader, spec.options["max_loras"], spec.options["max_cpu_loras"] - 1)

    @asynccontextmanager
    async def prepare(self, adapter: AdapterRef, body: JsonObject) -> AsyncIterator[PreparedRequest]:
        """The adapter stays loaded until the block ends."""
        if adapter.base_fingerprint != self._base_fingerprint:
            raise ReplicaLostError("the replica still runs a base that this adapter was not checked against")
        prompt_format = await self._prompt_format(adapter.folder)
        async with self.pool.hold(adapter.version, Path(adapter.folder)) as was_loaded:
            # vLLM tells adapters apart by name, in a batch and in the prefix cache, so the name is the version.
            yield self._apply_format(body | {"model": adapter.version}, prompt_format, was_loaded)

    async def _prompt_format(self, folder: str) -> PromptFormat:
        prompt_format: PromptFormat | None = self._prompt_formats.get(folder)
        if prompt_format is None:
            # A shared disk may stall, and every stream of the replica is on this loop.
            prompt_format = await asyncio.to_thread(_read_prompt_format, folder)
            self._prompt_formats[folder] = prompt_format
        return prompt_format

    def _apply_format(self, body: JsonObject, prompt_format: PromptFormat, was_loaded: bool) -> PreparedRequest:
        """What the client chose for itself is left as it is."""
        additions: JsonObject = {}
        stops, bos_id = None, None

        needs_template = "messages" in body and body.get("chat_template") is None
        uses_adapters_template = needs_template and prompt_format.chat_template is not None
        if uses_adapters_template:
            additions["chat_template"] = prompt_format.chat_template
            stops = prompt_format.stops
            if self._special_tokens.intersection(stops):
                additions["skip_special_tokens"] = False  # Or the stop string could never be seen.

        will_be_tokenized = uses_adapters_template or _has_text_prompt(body)
        if will_be_tokenized and prompt_format.add_bos is not None and body.get("add_special_tokens") is None:
            additions["add_special_tokens"] = prompt_format.add_bos
            if prompt_format.add_bos:
                bos_id = self._missing_bos_id

        return PreparedRequest(body | additions, stops, bos_id, was_loaded)


def _has_text_prompt(body: JsonObject) -> bool:
    """A completion's prompt may also be token ids, or a list of either kind."""
    prompt = body.get("prompt")
    if isinstance(prompt, list) and prompt:
        prompt = prompt[0]
    return isinstance(prompt, str)


def _read_prompt_format(folder: str) -> PromptFormat:
    try:
        return PromptFormat.from_json(json.loads(Path(folder, PROMPT_FILE).read_bytes()))
    except OSError as error:
        raise ReplicaLostError(f"its node cannot read {folder}: {error.strerror}; `cache_dir` must be shared") from None
