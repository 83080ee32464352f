"""`nemoserve deploy-triton`: the flags of NeMo's `deploy_vllm_triton.py`, turned into a serve config."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from nemoserve.cli.common import refuse_serve_config
from nemoserve.cli.serve import become_server
from nemoserve.engine.devices import installed_device
from nemoserve.errors import ConfigError
from nemoserve.local.exporter import CACHE_FOLDER
from nemoserve_ray.serve_config import single_model_config


def run(arguments: Namespace) -> None:
    refuse_serve_config(arguments.nemo_checkpoint)
    if arguments.debug_mode:
        os.environ["VLLM_LOGGING_LEVEL"] = "DEBUG"
    become_server(serve_config(arguments))


def serve_config(flags: Namespace) -> dict[str, Any]:
    if flags.dtype in ("fp8", "int8"):
        raise ConfigError(f"--dtype {flags.dtype} is not a type that vLLM computes in. For FP8, use `-q fp8`.")
    adapters = {str(position): path for position, path in enumerate(flags.lora_ckpt)}
    engine = {"max_num_seqs": flags.max_batch_size}
    if installed_device() == "cuda":  # On CPU it would claim that much RAM.
        engine["gpu_memory_utilization"] = flags.gpu_memory_utilization
    args = {
        "checkpoint": flags.nemo_checkpoint,
        "model_type": flags.model_type,
        "cache_dir": flags.triton_model_repository and str(Path(flags.triton_model_repository, CACHE_FOLDER)),
        "tensor_parallel_size": flags.tensor_parallelism_size,
        "dtype": flags.dtype,
        "max_model_len": flags.max_model_len,
        "weight_storage": flags.weight_storage,
        "quantization": flags.quantization,
        "adapters": adapters,
        "lora_uids": list(adapters),
        "triton": {"version": flags.triton_model_version, "decoupled": flags.enable_streaming},
        "engine": engine,
    }
    name, address = flags.triton_model_name, (flags.triton_http_address, flags.triton_port, flags.grpc_port)
    # As open as the server that it replaces, since NeMo's clients cannot send a key. The ingress warns of it.
    return single_model_config(name, args, *address, allow_anonymous=True, anonymous_triton_models=[name])
