"""Compare what the models need with what the hardware has: the memory of one device, and the cluster's resources."""

from nemoserve.cli.checks.findings import Findings
from nemoserve.cli.printing import size_text
from nemoserve.config import Device, ModelArgs
from nemoserve.engine.options import GPU_MEMORY_SHARE, cpu_kv_cache_bytes, lora_options
from nemoserve.engine.sizing.model_shape import ModelShape
from nemoserve_ray.hardware import Hardware
from nemoserve_ray.model.placement import Placement, Resources, describe_resources, total_resources


def check_memory(args: ModelArgs, device: Device, shape: ModelShape, hardware: Hardware, findings: Findings) -> None:
    """Check that a worker's weights, and the KV cache of one sequence of full length, fit on its device."""
    context_length = shape.served_length(args)
    weight_bytes = _weight_bytes_with_adapters(args, shape)
    kv_cache_bytes = shape.worker_kv_bytes(args)

    configured_bytes = args.engine.get("kv_cache_memory_bytes")
    if type(configured_bytes) is int and configured_bytes < kv_cache_bytes:
        findings.warn(  # It is no mistake, since an encoder keeps no cache.
            f"args.engine.kv_cache_memory_bytes: one sequence of {context_length} tokens takes "
            f"{size_text(kv_cache_bytes)}, and vLLM does not start with less. Raise it, or lower max_model_len."
        )
    if device == "cpu":
        kv_cache_bytes = max(kv_cache_bytes, cpu_kv_cache_bytes(args, shape))
    need = (
        f"each worker holds {size_text(weight_bytes)} of weights and {size_text(kv_cache_bytes)} of KV cache "
        f"(context {context_length})"
    )

    usable_bytes = _usable_device_memory(args, device, hardware)
    if usable_bytes is None:
        hint = " (set accelerator_type)" if device == "cuda" else ""
        print(f"  {need}; the device's memory is not known here{hint}")
    elif weight_bytes + kv_cache_bytes > usable_bytes and not args.engine.get("cpu_offload_gb"):
        findings.mistake(
            f"args.max_model_len: {need}, but its device has {size_text(usable_bytes)} of memory to use. "
            "Lower max_model_len, or raise tensor_parallel_size or pipeline_parallel_size."
        )
    else:
        print(f"  {need}, in {size_text(usable_bytes)} of memory")


def _weight_bytes_with_adapters(args: ModelArgs, shape: ModelShape) -> float:
    weight_bytes = shape.worker_weight_bytes(args)
    lora = lora_options(args, shape)
    if lora:
        weight_bytes += lora["max_loras"] * shape.worker_adapter_bytes(args, lora["max_lora_rank"])
    return weight_bytes


def _usable_device_memory(args: ModelArgs, device: Device, hardware: Hardware) -> float | None:
    """Return the bytes that one worker may use, or None if the device's memory is not known."""
    memory = hardware.device_memory(device, args.accelerator_type)
    if memory is None or device != "cuda":
        return memory
    share: float = args.engine.get("gpu_memory_utilization", GPU_MEMORY_SHARE * args.gpu_fraction)
    return memory * share


def check_resources(
    models: dict[str, ModelArgs], placements: dict[str, Placement], hardware: Hardware, findings: Findings
) -> None:
    """Check that the cluster has the GPUs, CPUs and other resources for the replicas of all the models together.

    A shortage is only a warning, since a cluster may add nodes when they are asked for.
    """
    min_replicas = {name: args.autoscaling.min_replicas for name, args in models.items()}
    max_replicas = {name: args.autoscaling.effective_max_replicas for name, args in models.items()}
    needed_at_min = _total_needed(placements, min_replicas)
    needed_at_max = _total_needed(placements, max_replicas)
    if not needed_at_max:
        return
    print(
        f"Needed: {describe_resources(needed_at_min)} at min_replicas, "
        f"{describe_resources(needed_at_max)} at max_replicas."
    )
    if not hardware.nodes:
        findings.skip("whether the cluster has that. Name the cluster by --address.")
        return

    in_cluster = total_resources(hardware.nodes)
    available = {resource: in_cluster.get(resource, 0) for resource in needed_at_max}
    print(f"Available: {hardware.name} has {describe_resources(available)}.")
    for name, placement in placements.items():
        if not placement.fits(hardware.nodes):
            findings.warn(f"{name} will wait for more nodes: {placement.shortage(hardware.nodes)}.")
    if _exceeds(needed_at_min, available):
        findings.warn("the models' min_replicas do not all fit at once.")
    elif _exceeds(needed_at_max, available):
        findings.warn("the models cannot all reach max_replicas at once.")


def _total_needed(placements: dict[str, Placement], replica_counts: dict[str, int]) -> Resources:
    needed_by_model = [
        {resource: amount * count for resource, amount in placements[name].needed.items()}
        for name, count in replica_counts.items()
    ]
    return total_resources(needed_by_model)


def _exceeds(needed: Resources, available: Resources) -> bool:
    return any(needed[resource] > amount for resource, amount in available.items())
