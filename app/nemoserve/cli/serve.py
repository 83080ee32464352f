"""`nemoserve serve`: check a serve config, or make one for a single model, and hand it to Ray's `serve run`."""

import os
import re
import sys
from argparse import Namespace
from pathlib import PurePosixPath

import yaml

from nemoserve.cli.check import check_config
from nemoserve.cli.checkpoint_arguments import conversion_flags, is_serve_config
from nemoserve.errors import ConfigError
from nemoserve.json_types import JsonObject
from nemoserve_ray.hardware import cluster_to_join
from nemoserve_ray.serve_config import read_serve_config, single_model_config

_DEFAULT_HOST = "127.0.0.1"
_DEFAULT_HTTP_PORT = 8000
_DEFAULT_GRPC_PORT = 8001

_NO_USAGE_STATS = {"RAY_USAGE_STATS_ENABLED": "0", "VLLM_NO_USAGE_STATS": "1"}
# These keep the internal ports of Ray, vLLM and Gloo off the network, for a cluster of this machine alone.
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}

_ARCHIVE_SUFFIX = re.compile(r"\.(nemo|tar|tar\.gz|tgz)$", re.IGNORECASE)
_NOT_ALLOWED_IN_A_NAME = re.compile(r"[^A-Za-z0-9._-]+")
_GENERIC_NAME = re.compile(r"model|checkpoints?|(model_)?weights|iter_\d+", re.IGNORECASE)


def run(arguments: Namespace) -> None:
    if is_serve_config(arguments.checkpoint):
        _refuse_flags_beside_config(arguments)
        become_server(read_serve_config(arguments.checkpoint))
    else:
        become_server(_config_from_flags(arguments))


def become_server(config: JsonObject) -> None:
    """Check the config, and then replace this process with `serve run`."""
    # Copied first, since the check may import vLLM, which sets variables of its own.
    environment = {**_NO_USAGE_STATS, **os.environ}
    address = cluster_to_join()
    check_config(config, address)  # It gives up in seconds on a cluster that `serve run` would wait minutes for.

    command = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()", "run", _write_to_memory(config)]
    if address == "local":
        environment = _LOOPBACK_ONLY | environment
        # Otherwise Ray would wait for a cluster that has died and left its address behind.
        command += ["--address", "local"]
    sys.stdout.flush()
    os.execve(sys.executable, command, environment)


def _write_to_memory(config: JsonObject) -> str:
    """Return the path of a file in memory with the config, so that nothing is left behind however the server ends."""
    descriptor = os.memfd_create("serve_config.yaml", 0)  # With no flags, it stays open across `execve`.
    os.write(descriptor, yaml.safe_dump(config, sort_keys=False).encode())
    return f"/proc/self/fd/{descriptor}"


def _refuse_flags_beside_config(arguments: Namespace) -> None:
    flags = []
    for name, value in vars(arguments).items():
        left_out = value is None or value is False or value == []  # `--port 0` is not left out.
        if left_out or name in ("command", "checkpoint"):
            continue
        flags.append("--set" if name == "overrides" else f"--{name.replace('_', '-')}")
    if flags:
        raise ConfigError(
            f"{arguments.checkpoint} is a serve config, which takes no flags. "
            f"Leave out {', '.join(flags)}, and write the same settings in the file."
        )


def _config_from_flags(arguments: Namespace) -> JsonObject:
    adapters = dict(arguments.lora)
    if len(adapters) < len(arguments.lora):
        raise ConfigError("Two --lora flags give the same name. Rename one.")
    model_args = {
        "checkpoint": arguments.checkpoint,
        **conversion_flags(arguments),
        "device": arguments.device,
        "tensor_parallel_size": arguments.tensor_parallel_size,
        "pipeline_parallel_size": arguments.pipeline_parallel_size,
        "max_model_len": arguments.max_model_len,
        "cpus_per_worker": arguments.cpus_per_worker,
        "adapters": adapters,
        "adapter_dir": arguments.adapter_dir,
        "lora_uids": list(adapters),
    }
    name = arguments.name or default_name(arguments.checkpoint)
    host = _DEFAULT_HOST if arguments.host is None else arguments.host
    port = _DEFAULT_HTTP_PORT if arguments.port is None else arguments.port
    grpc_port = _DEFAULT_GRPC_PORT if arguments.grpc_port is None else arguments.grpc_port
    return single_model_config(name, model_args, host, port, grpc_port, allow_anonymous=arguments.allow_anonymous)


def default_name(checkpoint: str) -> str:
    """Name a model after the last part of its path that says something: `llama/model.nemo` is `llama`."""
    path = os.path.abspath(checkpoint) if os.path.exists(checkpoint) else checkpoint
    for part in reversed(PurePosixPath(path).parts):
        stem = _ARCHIVE_SUFFIX.sub("", part)
        name = _NOT_ALLOWED_IN_A_NAME.sub("-", stem).strip("-")
        if name and not _GENERIC_NAME.fullmatch(name):
            return name
    return "model"
