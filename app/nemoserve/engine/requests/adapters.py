"""Prepare a request for an adapter: load its weights, and use its own prompt format in place of the base model's."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

from cachetools import LRUCache

from nemoserve.adapters.base import AdapterBase
from nemoserve.adapters.peft import PROMPT_FILE, has_virtual_tokens
from nemoserve.checkpoint.prompts import PromptFormat
from nemoserve.config import node_cache_root
from nemoserve.engine.adapter_pool import AdapterLoader, AdapterPool
from nemoserve.engine.fetching import Fetcher, FetchingLoader, ThisNode, adapter_folder
from nemoserve.engine.options import EngineSpec
from nemoserve.engine.requests.bodies import brings_template
from nemoserve.engine.requests.generation import ChatFormat
from nemoserve.errors import ReplicaLostError
from nemoserve.json_types import JsonObject
from nemoserve.protocol.calls import BATCHED_CHAT_PATH, MESSAGES_PATH, RESPONSES_PATH, AdapterRef
from nemoserve.storage.node_cache import NodeCache

_PATHS_WITHOUT_FORMAT_FIELDS = (RESPONSES_PATH, MESSAGES_PATH, BATCHED_CHAT_PATH)
_CACHED_DESCRIPTIONS = 1024
_LOADED_VIRTUAL_TABLES = 512  # They are small, and take no slot in a batch.


class _Description(NamedTuple):
    """What must be known of an adapter before it is loaded."""

    prompt_format: PromptFormat
    has_virtual_tokens: bool


class PreparedRequest(NamedTuple):
    """A request as vLLM is to get it. The defaults are those of a request for the base model."""

    body: JsonObject
    stops: tuple[str, ...] | None = None  # None keeps the base model's stop strings.
    bos_id: int | None = None  # A token to put before the prompt, where the base model's tokenizer will not.
    adapter_was_loaded: bool = False  # Whether the engine held the adapter before this request.
    chat_format: ChatFormat | None = None


class AdapterRequests:
    """Prepares the requests for the adapters of one engine."""

    def __init__(self, engine: AdapterLoader, spec: EngineSpec, fetcher: Fetcher | None = None) -> None:
        self._fetcher = fetcher or ThisNode(NodeCache(node_cache_root()))
        loader = FetchingLoader(engine, self._fetcher)
        base = AdapterBase.from_folder(spec.folder)
        tokenizer = base.tokenizer
        self._base_fingerprint = (base.with_experts() if spec.adapts_experts else base).fingerprint
        self._missing_bos_id = None if tokenizer.adds_bos else tokenizer.role_id("bos_token")
        self._special_tokens = {content for content, token in tokenizer.added.items() if token["special"]}
        self._parses_reasoning = bool(spec.options.get("reasoning_parser"))
        self._descriptions: LRUCache[str, _Description] = LRUCache(_CACHED_DESCRIPTIONS)
        # The engine has room for one more than the pool, which loads a newcomer before it evicts.
        self._lora_pool = AdapterPool(loader, spec.options["max_loras"], spec.options["max_cpu_loras"] - 1)
        self._virtual_pool = AdapterPool(loader, _LOADED_VIRTUAL_TABLES, _LOADED_VIRTUAL_TABLES)

    @asynccontextmanager
    async def prepare(self, adapter: AdapterRef, body: JsonObject, path: str = "") -> AsyncIterator[PreparedRequest]:
        """The adapter stays loaded until the block ends."""
        if adapter.base_fingerprint != self._base_fingerprint:
            raise ReplicaLostError("the replica still runs a base that this adapter was not checked against")
        description = await self._description(adapter.folder)
        pool = self._virtual_pool if description.has_virtual_tokens else self._lora_pool
        async with pool.hold(adapter.version, adapter.folder) as was_loaded:
            # vLLM tells adapters apart by name, in a batch and in the prefix cache, so the name is the version.
            apply_format = (
                self._format_beside_body if path.startswith(_PATHS_WITHOUT_FORMAT_FIELDS) else self._apply_format
            )
            yield apply_format(body | {"model": adapter.version}, description.prompt_format, was_loaded)

    async def free_idle(self) -> None:
        await self._lora_pool.free_idle()
        await self._virtual_pool.free_idle()

    async def unload_all(self) -> None:
        await self._lora_pool.unload_all()
        await self._virtual_pool.unload_all()

    async def _description(self, folder: str) -> _Description:
        description: _Description | None = self._descriptions.get(folder)
        if description is None:
            # A shared disk may stall, and every stream of the replica is on this loop.
            async with adapter_folder(folder, self._fetcher) as local_folder:
                description = await asyncio.to_thread(_describe, local_folder)
            self._descriptions[folder] = description
        return description

    def _apply_format(self, body: JsonObject, prompt_format: PromptFormat, was_loaded: bool) -> PreparedRequest:
        """What the client chose for itself is left as it is."""
        additions: JsonObject = {}
        stops, bos_id = None, None

        needs_template = "messages" in body and body.get("chat_template") is None
        uses_adapters_template = needs_template and prompt_format.chat_template is not None
        if uses_adapters_template:
            additions["chat_template"] = prompt_format.chat_template
            additions |= self._without_reasoning(body)
            stops = prompt_format.stops
            if self._special_tokens.intersection(stops):
                additions["skip_special_tokens"] = False  # Or the stop string could never be seen.

        will_be_tokenized = uses_adapters_template or _has_text_prompt(body)
        if will_be_tokenized and prompt_format.add_bos is not None and body.get("add_special_tokens") is None:
            additions["add_special_tokens"] = prompt_format.add_bos
            if prompt_format.add_bos:
                bos_id = self._missing_bos_id

        return PreparedRequest(body | additions, stops, bos_id, was_loaded)

    def _format_beside_body(self, body: JsonObject, prompt_format: PromptFormat, was_loaded: bool) -> PreparedRequest:
        if prompt_format.chat_template is None or brings_template(body):
            return PreparedRequest(body, adapter_was_loaded=was_loaded)
        stops_at_special_token = bool(self._special_tokens.intersection(prompt_format.stops))
        chat_format = ChatFormat(prompt_format.chat_template, prompt_format.add_bos, stops_at_special_token)
        bos_id = self._missing_bos_id if prompt_format.add_bos else None
        return PreparedRequest(
            body | self._without_reasoning(body), prompt_format.stops, bos_id, was_loaded, chat_format
        )

    def _without_reasoning(self, body: JsonObject) -> JsonObject:
        """NeMo's formats have no place for reasoning, and the base's parser would take the whole answer for it."""
        if not self._parses_reasoning or body.get("chat_template_kwargs"):
            return {}
        return {"chat_template_kwargs": {"enable_thinking": False}}


def _has_text_prompt(body: JsonObject) -> bool:
    """A completion's prompt may also be token ids, or a list of either kind."""
    prompt = body.get("prompt")
    if isinstance(prompt, list) and prompt:
        prompt = prompt[0]
    return isinstance(prompt, str)


def _describe(folder: Path) -> _Description:
    try:
        prompt_format = PromptFormat.from_json(json.loads((folder / PROMPT_FILE).read_bytes()))
        return _Description(prompt_format, has_virtual_tokens(folder))
    except OSError as error:
        raise ReplicaLostError(f"its node cannot read {folder}: {error.strerror}; `cache_dir` must be shared") from None
