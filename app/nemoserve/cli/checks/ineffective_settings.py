"""Find the settings of a model that are accepted, and then have no effect.

None of them is a mistake, since one config with `device: auto` rightly holds the settings of several devices.
"""

from collections.abc import Iterator

from nemoserve.config import Autoscaling, Device, ModelArgs
from nemoserve.engine.model_kind import is_run_as_pooling

_LORA_OPTIONS = {"max_loras", "max_cpu_loras", "max_lora_rank", "lora_dtype", "fully_sharded_loras"}
# The options of vLLM's own HTTP server begin with these.
_SERVER_PREFIXES = ("ssl_", "enable_ssl_", "uvicorn_", "disable_uvicorn_", "disable_access_log_", "h11_", "grpc_port")
_AUTOSCALING_KEYS_ALWAYS_USED = {"min_replicas", "max_replicas", "initial_replicas", "policy"}


def ineffective_settings(args: ModelArgs, device: Device, *, only_generates: bool) -> Iterator[str]:
    """Yield a sentence for each setting that the user wrote to no effect."""
    for key, reason in _ignored_keys(args, device, only_generates).items():
        if key in args.model_fields_set:
            yield f"args.{key} has no effect {reason}."
    for option in args.engine:
        option_reason = _why_engine_option_is_ignored(option, args)
        if option_reason:
            yield f"args.engine.{option} has no effect {option_reason}."
    yield from _ineffective_autoscaling(args.autoscaling)


def _ignored_keys(args: ModelArgs, device: Device, only_generates: bool) -> dict[str, str]:
    """Return the keys of `args` that this model ignores, whether they are set or not, each with the reason."""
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
    if not args.has_adapters:
        reasons["adapt_experts"] = "without adapters or an adapter_dir"
    if not args.adapter_dir:
        reasons["max_adapter_bytes"] = "without an adapter_dir, since it limits uploads"
    if only_generates and not is_run_as_pooling(args.engine):
        reasons["input_prefixes"] = "on a model that generates, since they are for embedders"
    return reasons


def _why_engine_option_is_ignored(option: str, args: ModelArgs) -> str | None:
    if option in _LORA_OPTIONS and not args.has_adapters:
        return "without adapters or an adapter_dir"
    if option.startswith(_SERVER_PREFIXES):
        return "since replicas open no port; see `http_options`"
    if option == "config":
        return "since vLLM's own config file is not read; write its options under `engine`"
    return None


def _ineffective_autoscaling(autoscaling: Autoscaling) -> Iterator[str]:
    written_keys = autoscaling.model_fields_set
    if autoscaling.min_replicas == autoscaling.effective_max_replicas:
        for key in sorted(written_keys - _AUTOSCALING_KEYS_ALWAYS_USED):
            yield f"args.autoscaling.{key} has no effect until max_replicas is above min_replicas."
    elif autoscaling.min_replicas > 0 and "downscale_to_zero_delay_s" in written_keys:
        yield "args.autoscaling.downscale_to_zero_delay_s has no effect unless min_replicas is 0."
