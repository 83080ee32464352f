"""Settings that are accepted, and then have no effect.

None of them is a mistake, since one config with `device: auto` rightly holds the settings of several devices.
"""

from collections.abc import Iterator

from nemoserve.config import Autoscaling, Device, ModelArgs

_LORA_OPTIONS = {"max_loras", "max_cpu_loras", "max_lora_rank", "lora_dtype", "fully_sharded_loras"}
_SOCKET_OPTIONS = ("ssl_", "enable_ssl_", "uvicorn_", "disable_uvicorn_", "disable_access_log_", "h11_", "grpc_port")
_REPLICA_COUNTS = {"min_replicas", "max_replicas", "initial_replicas", "policy"}


def idle_settings(args: ModelArgs, device: Device, *, only_generates: bool) -> Iterator[str]:
    for key, reason in _reasons(args, device, only_generates).items():
        if key in args.model_fields_set:
            yield f"args.{key} has no effect {reason}."
    for key in args.engine:
        if option_reason := _reason_of_option(key, args):
            yield f"args.engine.{key} has no effect {option_reason}."
    yield from _idle_autoscaling(args.autoscaling)


def _reasons(args: ModelArgs, device: Device, only_generates: bool) -> dict[str, str]:
    reasons = {}
    if device != "cuda":
        reasons["gpu_fraction"] = f"on {device}"
    if device != "cpu":
        reasons["cpus_per_worker"] = f"on {device}"
    if device == "cpu":
        reasons["accelerator_type"] = "on cpu"
    if args.workers == 1:
        reasons["devices_per_node"] = "on a model with one worker"
    elif device == "neuron":
        reasons["devices_per_node"] = "on neuron, where a replica is always on one node"
    if not args.adapter_dir:
        reasons["max_adapter_bytes"] = "without an adapter_dir, since it limits uploads"
    if only_generates and not args.engine.keys() & {"runner", "convert"}:
        reasons["input_prefixes"] = "on a model that generates, since they are for embedders"
    return reasons


def _reason_of_option(key: str, args: ModelArgs) -> str | None:
    if key in _LORA_OPTIONS and not args.has_adapters:
        return "without adapters or an adapter_dir"
    if key.startswith(_SOCKET_OPTIONS):
        return "since replicas open no port; see `http_options`"
    if key == "config":
        return "since vLLM's own config file is not read; write its options under `engine`"
    return None


def _idle_autoscaling(autoscaling: Autoscaling) -> Iterator[str]:
    given = autoscaling.model_fields_set
    if autoscaling.min_replicas == autoscaling.most_replicas:
        for key in sorted(given - _REPLICA_COUNTS):
            yield f"args.autoscaling.{key} has no effect until max_replicas is above min_replicas."
    elif autoscaling.min_replicas > 0 and "downscale_to_zero_delay_s" in given:
        yield "args.autoscaling.downscale_to_zero_delay_s has no effect unless min_replicas is 0."
