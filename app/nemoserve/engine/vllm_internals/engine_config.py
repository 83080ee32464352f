"""From `vllm serve`'s arguments to the engine's config and its executor, following vLLM's own launcher."""

import copy
import pkgutil
from argparse import Namespace
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.usage.usage_lib import UsageContext
from vllm.v1.executor import Executor


class EngineConfig(NamedTuple):
    """The two things from which vLLM builds an engine."""

    vllm_config: VllmConfig
    executor_class: type[Executor]


def engine_config(args: Namespace) -> EngineConfig:
    """Builds the config. The executor backend may be one of vLLM's names, or the import path of our own executor."""
    own_executor = None
    is_import_path = "." in args.distributed_executor_backend
    if is_import_path:
        own_executor = pkgutil.resolve_name(args.distributed_executor_backend)
        # Ours is a Ray executor. Unless its config says so, a CUDA worker expects every GPU to be on its own node.
        args = copy.copy(args)
        args.distributed_executor_backend = "ray"
    config = AsyncEngineArgs.from_cli_args(args).create_engine_config(usage_context=UsageContext.OPENAI_API_SERVER)
    return EngineConfig(config, own_executor or Executor.get_class(config))
