"""vLLM as `vllm serve` runs it, but with no socket.

vLLM has no public way to get its OpenAI app around an engine of one's own class, so this follows its launcher.
"""

import asyncio
import itertools
import logging
import uuid
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch
from starlette.applications import Starlette
from starlette.routing import Match
from starlette.types import ASGIApp
from vllm import SamplingParams
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.lora.request import LoRARequest
from vllm.ray.lazy_utils import is_in_ray_actor
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.usage.usage_lib import UsageContext

from nemoserve.adapters.peft import has_virtual_tokens
from nemoserve.engine.interface import EngineProcess
from nemoserve.engine.virtual_tables import read_virtual_table
from nemoserve.engine.vllm_internals import split
from nemoserve.engine.vllm_internals.chat_formats import honour_chat_formats
from nemoserve.engine.vllm_internals.command_line import parse_options
from nemoserve.engine.vllm_internals.engine_config import engine_config
from nemoserve.engine.vllm_internals.fit_context import let_answers_end_with_the_context
from nemoserve.engine.vllm_internals.generation import ResumableLLM
from nemoserve.engine.vllm_internals.probe import probe
from nemoserve.engine.vllm_internals.statistics import LastStep, RayMetrics
from nemoserve.engine.vllm_internals.virtual_tokens import refusing_clients_embeddings
from nemoserve.errors import ArgumentError, EngineError, RefusedError, ReplicaLostError
from nemoserve.json_types import JsonObject
from nemoserve.protocol.calls import INFERENCE_PATHS, EngineStats
from nemoserve.protocol.prefill import Prompt

let_answers_end_with_the_context()


class VllmServer:
    """vLLM's engine and its OpenAI app. It is ready once it has been constructed and `start_app` has returned."""

    def __init__(self, options: JsonObject, *, trusts_embeddings: bool) -> None:
        """Start the engine. This blocks and needs no event loop, so a thread may do it."""
        args = parse_options(options)
        if args.tool_parser_plugin:
            ToolParserManager.import_tool_parser(args.tool_parser_plugin)
        if args.reasoning_parser_plugin:
            ReasoningParserManager.import_reasoning_parser(args.reasoning_parser_plugin)
        args.api_key = [""]  # No key. Else vLLM would take $VLLM_API_KEY, and lock the ingress out.
        args.enable_tokenizer_info_endpoint = True
        self._args = args
        self._adapter_ids = itertools.count(1)
        self._lifespan = AsyncExitStack()
        self._last_step = LastStep()

        stat_loggers: list[Callable[..., object]] = [lambda *_, **__: self._last_step]
        if is_in_ray_actor():
            stat_loggers.append(RayMetrics)
        config = engine_config(args)
        model_config = config.vllm_config.model_config
        self.rebuilds_to_swap: bool = config.vllm_config.device_config.device_type == "cpu"
        self._takes_embeddings = model_config.enable_prompt_embeds and model_config.runner_type == "generate"
        with nullcontext() if trusts_embeddings else refusing_clients_embeddings(model_config):
            self._engine = ResumableLLM(
                config.vllm_config,
                config.executor_class,
                log_stats=not args.disable_log_stats,
                log_requests=args.enable_log_requests,
                usage_context=UsageContext.OPENAI_API_SERVER,
                stat_loggers=stat_loggers,
            )

    async def start_app(self) -> None:
        """Build the OpenAI app, on the event loop that will run it. If that fails, the engine is shut down."""
        engine, args = self._engine, self._args
        try:
            honour_chat_formats(engine.renderer)
            tasks = await engine.get_supported_tasks()
            with _keeping_log_level():
                app = build_app(args, tasks, engine.model_config)
            await init_app_state(engine, app.state, args, tasks)
            app.state.server = SimpleNamespace()  # Its error handler sets `should_exit` on what it takes for uvicorn.
            await self._lifespan.enter_async_context(app.router.lifespan_context(app))
            workers = await engine.collective_rpc("nemoserve_prepare")
        except BaseException:
            engine.shutdown()
            raise
        self.app: ASGIApp = app
        self._app_state = app.state
        self.routes = [path for path in INFERENCE_PATHS if _has_route(app, path)]
        self.has_chat_template = bool(
            args.chat_template
            or engine.model_config.is_multimodal_model
            or getattr(engine.renderer.tokenizer, "chat_template", None)
        )
        cores = engine.engine_core.resources.engine_manager.processes
        core_processes = {EngineProcess(None, core.pid) for core in cores}
        worker_processes = {EngineProcess(node_id, pid) for node_id, pid in workers}
        self.processes = list(core_processes | worker_processes)  # A single worker lives in the core's process.
        # Middleware may part an output from its events, and a logits processor may count where the prompt ended.
        has_plugins = args.middleware or args.logits_processors or args.tool_server
        self.not_resumable = "the model has middleware, logits processors or a tool server" if has_plugins else None

    @property
    def _lora_requests(self) -> dict[str, LoRARequest]:
        """The adapters that vLLM's handlers know, by the name that a request gives as its `model`."""
        known: dict[str, LoRARequest] = self._app_state.openai_serving_models.lora_requests
        return known

    @property
    def stats(self) -> EngineStats:
        return self._last_step.stats

    @property
    def steps(self) -> int:
        return self._engine.steps

    @property
    def dead(self) -> bool:
        return bool(self._engine.errored)

    async def ping(self) -> None:
        await self._engine.collective_rpc("check_health")

    async def load_adapter(self, version: str, folder: str) -> None:
        """Load an adapter before any request uses it. A load that failed in the middle of a step would end vLLM."""
        # By this vLLM's handlers know an adapter of either kind. The workers see it only if it is LoRA.
        request = LoRARequest(version, next(self._adapter_ids), folder)
        if await asyncio.to_thread(has_virtual_tokens, Path(folder)):
            await self._load_virtual_tokens(version, Path(folder))
        else:
            await self._load_lora(request)
        self._lora_requests[version] = request

    async def _load_virtual_tokens(self, version: str, folder: Path) -> None:
        if not self._takes_embeddings:
            raise RefusedError("The model's engine takes no virtual tokens.", 422, "invalid_adapter")
        config = self._engine.model_config
        try:
            table = await asyncio.to_thread(read_virtual_table, folder, Path(config.model), config.dtype)
        except Exception as error:
            raise RefusedError(f"The adapter could not be loaded: {error}", 422, "invalid_adapter") from error
        self._engine.virtual_tables[version] = table

    async def _load_lora(self, request: LoRARequest) -> None:
        try:
            failures = await self._engine.collective_rpc(
                "nemoserve_add_adapter", args=(request.lora_name, request.lora_int_id, request.lora_path)
            )
        except Exception as error:
            raise ReplicaLostError("its engine died") from error
        if failure := next(filter(None, failures), None):
            await self._engine.remove_lora(request.lora_int_id)  # Some workers may have taken it.
            raise RefusedError(f"vLLM could not load the adapter: {failure}", 422, "invalid_adapter")

    async def unload_adapter(self, version: str) -> None:
        """vLLM's own unload route only forgets the name."""
        request = self._lora_requests.pop(version)
        if self._engine.virtual_tables.pop(version, None) is None:
            await self._engine.remove_lora(request.lora_int_id)

    async def loaded_adapters(self) -> int:
        """The number of adapters that the engine holds."""
        loras = await self._engine.list_loras() if self._engine.vllm_config.lora_config else ()
        return len(loras) + len(self._engine.virtual_tables)

    async def swap_weights(self, folder: Path) -> None:
        engine = self._engine
        await engine.pause_generation(mode="abort")
        if not await engine.reset_prefix_cache():  # The pause does so too, but says nothing if blocks are still held.
            raise EngineError("vLLM could not empty its prefix cache.")
        failures = await engine.collective_rpc("nemoserve_swap_weights", args=(str(folder), self.rebuilds_to_swap))
        if failure := next(filter(None, failures), None):
            raise EngineError(f"vLLM could not load the weights: {failure}")
        engine.model_config.model = str(folder)  # The earlier folder may be removed.
        await engine.resume_generation()

    async def prefill(self, prompt: Prompt, adapter_version: str | None, request_id: str) -> bytes:
        adapter = self._lora_requests[adapter_version] if adapter_version else None
        return await split.prefill(self._engine, prompt, adapter, request_id)

    async def release_blocks(self, request_id: str) -> None:
        await split.release_blocks(self._engine, request_id)

    async def answers_finitely(self) -> bool:
        return await probe(self._engine)

    async def score_prompts_as_logits(self) -> None:
        """Have `prompt_scores` give raw logits. The scores of generated tokens stay log probabilities."""
        await self._engine.collective_rpc("nemoserve_score_prompts_as_logits")

    async def prompt_scores(self, token_ids: list[int], adapter_version: str | None) -> torch.Tensor:
        """Score the whole vocabulary after each token but the last. The result has a row for each such token."""
        if len(token_ids) >= self._engine.model_config.max_model_len:
            raise ArgumentError(
                "Logits need one token of room after the answer. Ask for fewer, or raise max_model_len."
            )
        params = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=-1, flat_logprobs=True, detokenize=False)
        adapter = self._lora_requests[adapter_version] if adapter_version else None
        prompt = {"type": "token", "prompt_token_ids": token_ids}
        outputs = self._engine.generate(prompt, params, uuid.uuid4().hex, lora_request=adapter)
        scores = [output.prompt_logprobs async for output in outputs][-1]
        # vLLM lists each row's scores in an order of its own, beside their token ids.
        rows = len(token_ids) - 1
        scored_ids = torch.tensor(scores.token_ids).view(rows, -1)
        values = torch.tensor(scores.logprobs).view(rows, -1)
        return torch.empty(rows, self._engine.model_config.get_vocab_size()).scatter_(1, scored_ids, values)

    def shut_down(self) -> None:
        self._engine.shutdown()

    async def close(self) -> None:
        await self._lifespan.aclose()
        await asyncio.to_thread(self.shut_down)


@contextmanager
def _keeping_log_level() -> Iterator[None]:
    """vLLM's SageMaker routes import a library that sets the root logger to ERROR, in the user's own program too."""
    root = logging.getLogger()
    level = root.level
    try:
        yield
    finally:
        root.setLevel(level)


def _has_route(app: Starlette, path: str) -> bool:
    scope = {"type": "http", "method": "POST", "path": path, "headers": []}
    return any(route.matches(scope)[0] is Match.FULL for route in app.routes)
