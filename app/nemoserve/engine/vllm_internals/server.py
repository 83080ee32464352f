"""Start vLLM as `vllm serve` does, less the socket.

vLLM has no public way to get its OpenAI app around an engine of one's own class, so this follows its launcher.
"""

import asyncio
import itertools
import uuid
from argparse import Namespace
from contextlib import AsyncExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from starlette.routing import Match
from vllm import SamplingParams
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.lora.request import LoRARequest
from vllm.ray.lazy_utils import is_in_ray_actor
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.usage.usage_lib import UsageContext

from nemoserve.engine.vllm_internals.command_line import parse_options
from nemoserve.engine.vllm_internals.engine_config import engine_config
from nemoserve.engine.vllm_internals.generation import ResumableLLM, let_answers_end_with_the_context
from nemoserve.engine.vllm_internals.statistics import LastStep, RayMetrics
from nemoserve.errors import ArgumentError, RefusedError, ReplicaLostError
from nemoserve.protocol.calls import INFERENCE_PATHS, EngineStats

let_answers_end_with_the_context()


class StartedEngine:
    """The part of start-up that blocks. It needs no event loop, so a thread may do it."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._args = args = parse_options(options)
        if args.tool_parser_plugin:
            ToolParserManager.import_tool_parser(args.tool_parser_plugin)
        if args.reasoning_parser_plugin:
            ReasoningParserManager.import_reasoning_parser(args.reasoning_parser_plugin)
        args.api_key = [""]  # No key. Else vLLM would take $VLLM_API_KEY, and lock the ingress out.
        config = engine_config(args)
        self._last_step = LastStep()
        self._engine = ResumableLLM(
            config.vllm_config,
            config.executor_class,
            log_stats=not args.disable_log_stats,
            log_requests=args.enable_log_requests,
            usage_context=UsageContext.OPENAI_API_SERVER,
            stat_loggers=[lambda *_, **__: self._last_step, *([RayMetrics] if is_in_ray_actor() else [])],
        )

    async def serve(self) -> "VllmServer":
        engine, args = self._engine, self._args
        try:
            tasks = await engine.get_supported_tasks()
            app = build_app(args, tasks, engine.model_config)
            await init_app_state(engine, app.state, args, tasks)
            app.state.server = SimpleNamespace()  # Its error handler sets `should_exit` on what it takes for uvicorn.
            lifespan = AsyncExitStack()
            await lifespan.enter_async_context(app.router.lifespan_context(app))
            workers = await engine.collective_rpc("nemoserve_prepare")
        except BaseException:
            engine.shutdown()
            raise
        server = VllmServer(engine, app, args, lifespan, self._last_step)
        cores = engine.engine_core.resources.engine_manager.processes
        server.processes = list({(None, core.pid) for core in cores} | {(node, pid) for node, pid in workers})
        return server


class VllmServer:
    def __init__(
        self, engine: ResumableLLM, app: Any, args: Namespace, lifespan: AsyncExitStack, last_step: LastStep
    ) -> None:
        self._engine = engine
        self._lifespan = lifespan
        self._last_step = last_step
        self._adapter_ids = itertools.count(1)
        self.app = app
        self.routes = [path for path in INFERENCE_PATHS if _has_route(app, path)]
        self.has_chat_template = bool(
            args.chat_template
            or engine.model_config.is_multimodal_model
            or getattr(engine.renderer.tokenizer, "chat_template", None)
        )
        self.processes: list[tuple[str | None, int]] = []
        # A parser's state lives in the handler, and middleware may part an output from its events.
        stateful = args.reasoning_parser or args.middleware or args.logits_processors
        self.not_resumable = "the model has a reasoning parser, middleware or logits processors" if stateful else None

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

    async def load_adapter(self, version: str, folder: Path) -> None:
        """Before any request uses it: an adapter that failed to load in the middle of a step would end the engine."""
        request = LoRARequest(version, next(self._adapter_ids), str(folder))
        try:
            failures = await self._engine.collective_rpc(
                "nemoserve_add_adapter", args=(version, request.lora_int_id, str(folder))
            )
        except Exception as error:
            raise ReplicaLostError("its engine died") from error
        if failure := next(filter(None, failures), None):
            await self._engine.remove_lora(request.lora_int_id)  # Some workers may have taken it.
            raise RefusedError(f"vLLM could not load the adapter: {failure}", 422, "invalid_adapter")
        self.app.state.openai_serving_models.lora_requests[version] = request

    async def unload_adapter(self, version: str) -> None:
        """vLLM's own unload route only forgets the name."""
        request = self.app.state.openai_serving_models.lora_requests.pop(version)
        await self._engine.remove_lora(request.lora_int_id)

    async def loaded_adapters(self) -> int:
        """As the workers count them."""
        return len(await self._engine.list_loras())

    async def score_prompts_as_logits(self) -> None:
        """From now on. The scores of generated tokens stay log probabilities."""
        await self._engine.collective_rpc("nemoserve_score_prompts_as_logits")

    async def prompt_scores(self, token_ids: list[int], adapter_version: str | None) -> Any:
        """Of the whole vocabulary after each token but the last, as one tensor."""
        if len(token_ids) >= self._engine.model_config.max_model_len:
            raise ArgumentError(
                "Logits need one token of room after the answer. Ask for fewer, or raise max_model_len."
            )
        params = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=-1, flat_logprobs=True, detokenize=False)
        adapter = adapter_version and self.app.state.openai_serving_models.lora_requests[adapter_version]
        prompt = {"type": "token", "prompt_token_ids": token_ids}
        outputs = self._engine.generate(prompt, params, uuid.uuid4().hex, lora_request=adapter)
        scores = [output.prompt_logprobs async for output in outputs][-1]
        ids, values = (torch.tensor(each).view(len(token_ids) - 1, -1) for each in (scores.token_ids, scores.logprobs))
        return torch.empty(len(ids), self._engine.model_config.get_vocab_size()).scatter_(1, ids, values)

    def shut_down(self) -> None:
        self._engine.shutdown()

    async def close(self) -> None:
        await self._lifespan.aclose()
        await asyncio.to_thread(self.shut_down)


def _has_route(app: Any, path: str) -> bool:
    scope = {"type": "http", "method": "POST", "path": path, "headers": []}
    return any(route.matches(scope)[0] is Match.FULL for route in app.routes)
