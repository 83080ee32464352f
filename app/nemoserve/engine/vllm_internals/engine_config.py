"""From `vllm serve`'s arguments to the engine's config and its executor, as vLLM's own launcher goes."""

import copy
import pkgutil
from argparse import Namespace
from typing import Any, NamedTuple

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.usage.usage_lib import UsageContext
from vllm.v1.executor import Executor


class EngineConfig(NamedTuple):
    vllm_config: Any
    executor_class: type


def engine_config(args: Namespace) -> EngineConfig:
    own_executor = None
    if "." in args.distributed_executor_backend:
        own_executor = pkgutil.resolve_name(args.distributed_executor_backend)
        # Ours is a Ray executor. Unless its config says so, a CUDA worker expects every GPU to be on its own node.
        args = copy.copy(args)
        args.distributed_executor_backend = "ray"
    config = AsyncEngineArgs.from_cli_args(args).create_engine_config(usage_context=UsageContext.OPENAI_API_SERVER)
    return EngineConfig(config, own_executor or Executor.get_class(config))
