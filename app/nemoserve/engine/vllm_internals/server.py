"""Start vLLM as `vllm serve` does, less the socket.

vLLM has no public way to get its OpenAI app around an engine of one's own class, so this follows its launcher.
"""

import asyncio
import json
import os
from argparse import Namespace
from contextlib import AsyncExitStack
from types import SimpleNamespace
from typing import Any, NoReturn

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.entrypoints.launchers.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from nemoserve.engine.vllm_internals.generation import ResumableLLM
from nemoserve.errors import ConfigError, did_you_mean


class VllmServer:
    def __init__(self, engine: ResumableLLM, app: Any, args: Namespace, lifespan: AsyncExitStack) -> None:
        self._engine = engine
        self._lifespan = lifespan
        self.app = app
        self.processes: list[tuple[str | None, int]] = []
        # A parser's state lives in the handler, and middleware may part an output from its events.
        stateful = args.reasoning_parser or args.middleware or args.logits_processors
        self.not_resumable = "the model has a reasoning parser, middleware or logits processors" if stateful else None

    @classmethod
    async def start(cls, options: dict[str, Any]) -> "VllmServer":
        os.environ.pop("VLLM_API_KEY", None)  # It would lock the ingress out.
        args = parse_options(options)
        if args.tool_parser_plugin:
            ToolParserManager.import_tool_parser(args.tool_parser_plugin)
        if args.reasoning_parser_plugin:
            ReasoningParserManager.import_reasoning_parser(args.reasoning_parser_plugin)
        engine_args = AsyncEngineArgs.from_cli_args(args)
        engine = ResumableLLM.from_vllm_config(
            engine_args.create_engine_config(usage_context=UsageContext.OPENAI_API_SERVER),
            usage_context=UsageContext.OPENAI_API_SERVER,
            enable_log_requests=engine_args.enable_log_requests,
            disable_log_stats=engine_args.disable_log_stats,
        )
        tasks = await engine.get_supported_tasks()
        app = build_app(args, tasks, engine.model_config)
        await init_app_state(engine, app.state, args, tasks)
        app.state.server = SimpleNamespace()  # Its error handler sets `should_exit` on what it takes for uvicorn.
        lifespan = AsyncExitStack()
        await lifespan.enter_async_context(app.router.lifespan_context(app))
        server = cls(engine, app, args, lifespan)
        cores = engine.engine_core.resources.engine_manager.processes
        workers = await engine.collective_rpc("nemoserve_prepare")
        server.processes = list({(None, core.pid) for core in cores} | {(node, pid) for node, pid in workers})
        return server

    @property
    def steps(self) -> int:
        return self._engine.steps

    @property
    def dead(self) -> bool:
        return bool(self._engine.errored)

    async def ping(self) -> None:
        await self._engine.collective_rpc("check_health")

    async def close(self) -> None:
        await self._lifespan.aclose()
        await asyncio.to_thread(self._engine.shutdown)


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"args.engine: {message}.")


def parse_options(options: dict[str, Any]) -> Namespace:
    """Through vLLM's own command line, so that each option is read and checked exactly as it is there."""
    parser = make_arg_parser(_Parser())
    actions = parser._option_string_actions
    words: list[str] = []
    for key, value in options.items():
        flag = f"--{key.replace('_', '-')}"
        if flag not in actions:
            known = [name[2:].replace("-", "_") for name in actions if name.startswith("--")]
            raise ConfigError(f"args.engine.{key}: `vllm serve` has no such option.{did_you_mean(key, known)}")
        if isinstance(value, bool) and actions[flag].nargs == 0:
            words += [flag] if value else [negated for negated in [f"--no-{flag[2:]}"] if negated in actions]
        elif isinstance(value, list) and actions[flag].nargs in ("+", "*"):
            words += [flag, *map(_word, value)]
        else:
            words += [f"{flag}={_word(value)}"]
    args: Namespace = parser.parse_args(words)
    validate_parsed_serve_args(args)
    return args


def _word(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
