"""From a serve config that works on one machine to the one that a cluster's pods get."""

import copy
import os
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

from nemoserve.checkpoint.hub import parse_hub_path
from nemoserve.config import ModelArgs, parse
from nemoserve.engine.devices import resolve_device
from nemoserve.errors import ConfigError
from nemoserve_ray.cards import builder_name
from nemoserve_ray.kubernetes.settings import ADAPTERS, CHECKPOINTS, Settings
from nemoserve_ray.placement import USUAL_DEVICES_PER_NODE
from nemoserve_ray.serve_config import TRITON_SERVICER
from nemoserve_ray.serve_switches import LOCAL_SERVE_SWITCHES

HTTP_PORT, GRPC_PORT = 8000, 8001
_DRAINING_SWITCH = "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S"  # A load balancer needs Serve's default.
_IN_THE_IMAGE = "examples/"


def cluster_config(given: dict[str, Any], settings: Settings, note: Callable[[str], None]) -> dict[str, Any]:
    config = copy.deepcopy(given)
    config["proxy_location"] = "EveryNode"  # KubeRay's Service sends to every pod that is ready.
    config["http_options"] = (config.get("http_options") or {}) | {"host": "0.0.0.0", "port": HTTP_PORT}
    grpc = config.get("grpc_options") or {}
    servicers = list(dict.fromkeys([*grpc.get("grpc_servicer_functions", ()), TRITON_SERVICER]))
    config["grpc_options"] = grpc | {"port": GRPC_PORT, "grpc_servicer_functions": servicers}
    controller = config.get("controller_options") or {}
    environment = controller.get("runtime_env") or {}
    switches = LOCAL_SERVE_SWITCHES | (environment.get("env_vars") or {})
    if str(switches[_DRAINING_SWITCH]) == "0":
        del switches[_DRAINING_SWITCH]
    config["controller_options"] = controller | {"runtime_env": environment | {"env_vars": switches}}
    for entry in config["applications"]:
        if builder_name(entry["import_path"]) == "build_model":
            try:
                entry["args"] = _model_args(entry["name"], entry["args"], settings, note)
            except ConfigError as error:
                raise ConfigError(f"{entry['name']}: {error}") from None
    return config


def _model_args(name: str, given: dict[str, Any], settings: Settings, note: Callable[[str], None]) -> dict[str, Any]:
    def moved(location: str, target: PurePosixPath) -> str:
        remote = "://" in location or parse_hub_path(location)
        if remote or settings.mounts(location) or (location.startswith(_IN_THE_IMAGE) and os.path.exists(location)):
            return location
        note(f"{name}: {location} is on no volume, so it is written as {target}. Copy it there, or add --volume.")
        return str(target)

    def checkpoint(location: str, kind: str) -> str:
        return moved(location, CHECKPOINTS / name / kind / os.path.basename(os.path.abspath(location)))

    model, args = parse(ModelArgs, given), dict(given)
    args["device"] = settings.device if model.device == "auto" else model.device
    for key, folder in (("checkpoint", ""), ("tokenizer", "tokenizer"), ("training_config", "config")):
        if location := getattr(model, key):
            args[key] = checkpoint(location, folder)
    if model.adapters:
        args["adapters"] = {key: checkpoint(path, f"adapters/{key}") for key, path in sorted(model.adapters.items())}
    if model.adapter_dir:
        args["adapter_dir"] = moved(model.adapter_dir, ADAPTERS / name)
    if not settings.mounts(model.cache_dir or ""):
        args.pop("cache_dir", None)
    if model.workers > 1:  # So that placement goes by this model's pods, even while there are none.
        args["devices_per_node"] = workers_per_pod(parse(ModelArgs, args))
    resolve_device(parse(ModelArgs, args))
    return args


def workers_per_pod(args: ModelArgs) -> int:
    """A pipeline stage, or the largest even part of one that a node holds."""
    tp = args.tensor_parallel_size
    if args.device == "neuron":
        return tp
    return max(size for size in range(1, (args.devices_per_node or USUAL_DEVICES_PER_NODE) + 1) if tp % size == 0)
