"""`nemoserve deploy-triton`: turn the flags of NeMo's `deploy_vllm_triton.py` into a serve config, and serve it."""

import os
from argparse import Namespace
from pathlib import Path

from nemoserve.cli.checkpoint_arguments import refuse_serve_config
from nemoserve.cli.serve import become_server
from nemoserve.engine.devices import installed_device
from nemoserve.errors import ConfigError
from nemoserve.json_types import JsonObject
from nemoserve.local.exporter import CACHE_FOLDER
from nemoserve_ray.serve_config import single_model_config


def run(arguments: Namespace) -> None:
    refuse_serve_config(arguments.nemo_checkpoint)
    if arguments.debug_mode:
        os.environ["VLLM_LOGGING_LEVEL"] = "DEBUG"
    become_server(_config_from_flags(arguments))


def _config_from_flags(arguments: Namespace) -> JsonObject:
    return single_model_config(
        arguments.triton_model_name,
        _model_args(arguments),
        arguments.triton_http_address,
        arguments.triton_port,
        arguments.grpc_port,
        # As open as the server that it replaces, since NeMo's clients cannot send a key. The ingress warns of it.
        allow_anonymous=True,
        anonymous_triton_models=[arguments.triton_model_name],
    )


def _model_args(arguments: Namespace) -> JsonObject:
    """Return the model's `args`, as a user would write them in a serve config."""
    if arguments.dtype in ("fp8", "int8"):
        raise ConfigError(f"--dtype {arguments.dtype} is not a type that vLLM computes in. For FP8, use `-q fp8`.")
    adapters = {str(position): path for position, path in enumerate(arguments.lora_ckpt)}
    engine_options = {"max_num_seqs": arguments.max_batch_size}
    if installed_device() == "cuda":  # On CPU, vLLM would claim that share of the RAM.
        engine_options["gpu_memory_utilization"] = arguments.gpu_memory_utilization
    cache_dir = arguments.triton_model_repository
    if cache_dir:
        cache_dir = str(Path(cache_dir, CACHE_FOLDER))
    return {
        "checkpoint": arguments.nemo_checkpoint,
        "model_type": arguments.model_type,
        "cache_dir": cache_dir,
        "tensor_parallel_size": arguments.tensor_parallelism_size,
        "dtype": arguments.dtype,
        "max_model_len": arguments.max_model_len,
        "weight_storage": arguments.weight_storage,
        "quantization": arguments.quantization,
        "adapters": adapters,
        "lora_uids": list(adapters),
        "triton": {"version": arguments.triton_model_version, "decoupled": arguments.enable_streaming},
        "engine": engine_options,
    }
