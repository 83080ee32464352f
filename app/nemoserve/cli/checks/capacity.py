"""What the models need, beside what the hardware has."""

from nemoserve.cli.checks.findings import Findings
from nemoserve.cli.common import size_text
from nemoserve.config import Device, ModelArgs
from nemoserve.engine.options import GPU_MEMORY_SHARE, cpu_kv_cache_bytes, lora_options
from nemoserve.engine.sizing.model_shape import ModelShape
from nemoserve_ray.hardware import Hardware
from nemoserve_ray.model.placement import Placement, Resources, describe, total


def check_memory(args: ModelArgs, device: Device, shape: ModelShape, hardware: Hardware, findings: Findings) -> None:
    length = shape.served_length(args)
    weights, cache = shape.worker_weight_bytes(args), shape.worker_kv_bytes(args)
    if lora := lora_options(args, shape):
        weights += lora["max_loras"] * shape.worker_adapter_bytes(args, lora["max_lora_rank"])
    chosen_cache = args.engine.get("kv_cache_memory_bytes")
    if type(chosen_cache) is int and chosen_cache < cache:  # No mistake, since an encoder keeps no cache.
        findings.warn(
            f"args.engine.kv_cache_memory_bytes: one sequence of {length} tokens takes {size_text(cache)}, "
            "and vLLM does not start with less. Raise it, or lower max_model_len."
        )
    if device == "cpu":
        cache = max(cache, cpu_kv_cache_bytes(args, shape))
    need = f"each worker holds {size_text(weights)} of weights and {size_text(cache)} of KV cache (context {length})"
    memory = hardware.device_memory(device, args.accelerator_type)
    if memory is None:
        print(f"  {need}; the device's memory is not known here{' (set accelerator_type)' if device == 'cuda' else ''}")
        return
    if device == "cuda":
        memory *= args.engine.get("gpu_memory_utilization", GPU_MEMORY_SHARE * args.gpu_fraction)
    if weights + cache > memory and not args.engine.get("cpu_offload_gb"):
        findings.mistake(
            f"args.max_model_len: {need}, but its device has {size_text(memory)} of memory to use. "
            "Lower max_model_len, or raise tensor_parallel_size or pipeline_parallel_size."
        )
    else:
        print(f"  {need}, in {size_text(memory)} of memory")


def check_resources(
    models: dict[str, ModelArgs], placements: dict[str, Placement], hardware: Hardware, findings: Findings
) -> None:
    """Shortages are warnings, since a cluster may add nodes when they are asked for."""

    def needed(replicas: dict[str, int]) -> Resources:
        return total(
            {key: amount * replicas[name] for key, amount in placements[name].needed.items()} for name in models
        )

    fewest = needed({name: args.autoscaling.min_replicas for name, args in models.items()})
    most = needed({name: args.autoscaling.most_replicas for name, args in models.items()})
    if not most:
        return
    print(f"Needed: {describe(fewest)} at min_replicas, {describe(most)} at max_replicas.")
    if not hardware.nodes:
        findings.skip("whether the cluster has that. Name the cluster by --address.")
        return
    has = {key: total(hardware.nodes).get(key, 0) for key in most}
    print(f"Available: {hardware.name} has {describe(has)}.")
    for name, placement in placements.items():
        if not placement.fits(hardware.nodes):
            findings.warn(f"{name} will wait for more nodes: {placement.shortage(hardware.nodes)}.")
    if any(fewest[key] > has[key] for key in has):
        findings.warn("the models' min_replicas do not all fit at once.")
    elif any(most[key] > has[key] for key in has):
        findings.warn("the models cannot all reach max_replicas at once.")
