"""`nemoserve serve`: check a config for one model, then become `serve run` with it."""

import os
import re
import sys
from argparse import Namespace
from pathlib import PurePosixPath
from typing import Any

import yaml

from nemoserve.cli.checking import check_config
from nemoserve.cli.common import conversion_flags
from nemoserve.config import IngressArgs, parse
from nemoserve.errors import ConfigError
from nemoserve_ray.ingress.access import warnings_at_start
from nemoserve_ray.ray_internals import local_cluster_is_running
from nemoserve_ray.serve_config import single_model_config

_GENERIC_NAMES = re.compile(r"model|checkpoints?|(model_)?weights|iter_\d+|", re.IGNORECASE)
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
_ENGINE_FLAGS = ("device", "tensor_parallel_size", "pipeline_parallel_size", "max_model_len", "cpus_per_worker")


def run(arguments: Namespace) -> None:
    args = {"checkpoint": arguments.checkpoint, **conversion_flags(arguments)}
    args |= {name: getattr(arguments, name) for name in _ENGINE_FLAGS}
    args |= {"adapters": dict(arguments.lora), "adapter_dir": arguments.adapter_dir}
    if len(args["adapters"]) < len(arguments.lora):
        raise ConfigError("Two --lora flags give the same name. Rename one.")
    name = arguments.name or default_name(arguments.checkpoint)
    args["lora_uids"] = list(args["adapters"])
    address = arguments.host, arguments.port, arguments.grpc_port
    become_server(single_model_config(name, args, *address, allow_anonymous=arguments.allow_anonymous))


def become_server(config: dict[str, Any]) -> None:
    check_config(config, address=None)
    environment = {"RAY_USAGE_STATS_ENABLED": "0", "VLLM_NO_USAGE_STATS": "1", **os.environ}
    if (address := os.environ.get("RAY_ADDRESS")) == "local" or not (address or local_cluster_is_running()):
        environment = _ON_LOOPBACK | environment  # It starts Ray, and the ingress will have this environment.
        warnings_at_start(parse(IngressArgs, config["applications"][0]["args"]), config["http_options"]["host"])
    # A file in memory, so that nothing is left to remove however the server ends.
    descriptor = os.memfd_create("serve_config.yaml", 0)
    os.write(descriptor, yaml.safe_dump(config).encode())
    sys.stdout.flush()
    command = ["-c", "from ray.serve.scripts import cli; cli()", "run", f"/proc/self/fd/{descriptor}"]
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
