"""`nemoserve serve`: check a config, or make one for a single model, then become `serve run` with it."""

import os
import re
import sys
from argparse import Namespace
from pathlib import PurePosixPath
from typing import Any

import yaml

from nemoserve.cli.check import check_config
from nemoserve.cli.common import conversion_flags, is_serve_config
from nemoserve.errors import ConfigError
from nemoserve_ray.hardware import cluster_to_join
from nemoserve_ray.serve_config import read_serve_config, single_model_config

_GENERIC_NAMES = re.compile(r"model|checkpoints?|(model_)?weights|iter_\d+|", re.IGNORECASE)
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
_ENGINE_FLAGS = ("device", "tensor_parallel_size", "pipeline_parallel_size", "max_model_len", "cpus_per_worker")


def run(arguments: Namespace) -> None:
    if is_serve_config(arguments.checkpoint):
        _refuse_flags(arguments)
        become_server(read_serve_config(arguments.checkpoint))
    else:
        become_server(_config_of_flags(arguments))


def _refuse_flags(arguments: Namespace) -> None:
    given = [
        "--set" if name == "overrides" else f"--{name.replace('_', '-')}"
        for name, value in vars(arguments).items()
        if name not in ("handler", "checkpoint") and value is not False and value not in (None, [])
    ]
    if given:
        raise ConfigError(
            f"{arguments.checkpoint} is a serve config, which takes no flags. "
            f"Leave out {', '.join(given)}, and write the same settings in the file."
        )


def _config_of_flags(arguments: Namespace) -> dict[str, Any]:
    args = {"checkpoint": arguments.checkpoint, **conversion_flags(arguments)}
    args |= {name: getattr(arguments, name) for name in _ENGINE_FLAGS}
    args |= {"adapters": dict(arguments.lora), "adapter_dir": arguments.adapter_dir}
    if len(args["adapters"]) < len(arguments.lora):
        raise ConfigError("Two --lora flags give the same name. Rename one.")
    name = arguments.name or default_name(arguments.checkpoint)
    args["lora_uids"] = list(args["adapters"])
    host = "127.0.0.1" if arguments.host is None else arguments.host
    port = 8000 if arguments.port is None else arguments.port
    grpc_port = 8001 if arguments.grpc_port is None else arguments.grpc_port
    return single_model_config(name, args, host, port, grpc_port, allow_anonymous=arguments.allow_anonymous)


def become_server(config: dict[str, Any]) -> None:
    # Taken first, since the check may import vLLM, which sets variables of its own.
    environment = {"RAY_USAGE_STATS_ENABLED": "0", "VLLM_NO_USAGE_STATS": "1", **os.environ}
    address = cluster_to_join()
    check_config(config, address)  # It gives up in seconds on a cluster that `serve run` would wait minutes for.
    if address == "local":
        environment = _ON_LOOPBACK | environment
    # A file in memory, so that nothing is left to remove however the server ends.
    descriptor = os.memfd_create("serve_config.yaml", 0)
    os.write(descriptor, yaml.safe_dump(config, sort_keys=False).encode())
    sys.stdout.flush()
    command = ["-c", "from ray.serve.scripts import cli; cli()", "run", f"/proc/self/fd/{descriptor}"]
    if address == "local":  # Else Ray would wait for a cluster that has died and left its address behind.
        command += ["--address", "local"]
    os.execve(sys.executable, [sys.executable, *command], environment)


def default_name(checkpoint: str) -> str:
    """The last part of the path that says something: `llama/model.nemo` is `llama`."""
    path = os.path.abspath(checkpoint) if os.path.exists(checkpoint) else checkpoint
    parts = (
        re.sub(r"\.(nemo|tar|tar\.gz|tgz)$", "", part, flags=re.IGNORECASE)
        for part in reversed(PurePosixPath(path).parts)
    )
    names = (re.sub(r"[^A-Za-z0-9._-]+", "-", part).strip("-") for part in parts)
    return next((name for name in names if not _GENERIC_NAMES.fullmatch(name)), "model")
