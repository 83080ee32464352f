"""`nemoserve check`: all that can be known before a replica starts. It downloads no model and reads no weight."""

import os
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nemoserve.checkpoint import hub
from nemoserve.checkpoint.archives import is_gzipped
from nemoserve.checkpoint.blobs import Blob
from nemoserve.checkpoint.locations import locate, without_download
from nemoserve.cli.common import size_text
from nemoserve.config import Device, ModelArgs, cache_root
from nemoserve.conversion.adapters.base import Base
from nemoserve.conversion.adapters.planning import plan_adapter
from nemoserve.conversion.adapters.sources import conflict_message, list_sources
from nemoserve.conversion.planning import Options, make_plan, resolve_options
from nemoserve.engine.devices import resolve_device
from nemoserve.engine.options import GPU_MEMORY_SHARE, cpu_kv_cache_bytes, lora_options
from nemoserve.engine.preparation import conversion_options
from nemoserve.engine.shapes import ModelShape
from nemoserve.errors import ConfigError, NemoserveError, SourceUnavailableError
from nemoserve_ray.hardware import Hardware, survey
from nemoserve_ray.placement import Placement, Resources, describe, plan_placement, total
from nemoserve_ray.serve_config import models_of, read_serve_config

_MAX_GZIP_BYTES = 256 * 2**20  # Listing a gzipped archive inflates all of it.


def run(arguments: Namespace) -> None:
    check_config(read_serve_config(arguments.config), arguments.address)
    print(f"{arguments.config} has no mistakes.")


def check_config(config: dict[str, Any], address: str | None) -> None:
    models = models_of(config)
    mistakes = []
    found: dict[str, tuple[Device, ModelShape | str]] = {}
    for name, args in models.items():
        try:
            device = resolve_device(args)
            _check_cache(args)
            shape, base = _read_checkpoint(args)
            mistakes += [f"{name}: {problem}" for problem in _adapter_problems(args, shape, base)]
            if isinstance(shape, ModelShape):
                shape.check(args, device)
            found[name] = device, shape
        except NemoserveError as error:
            mistakes.append(f"{name}: {error}")
    if mistakes:
        raise ConfigError("\n".join(mistakes))

    hardware = survey(address)
    placements = {name: plan_placement(args, found[name][0], hardware.nodes) for name, args in models.items()}
    for name, (device, shape) in found.items():
        args = models[name]
        replicas = f"{args.autoscaling.min_replicas} to {args.autoscaling.most_replicas} replicas"
        layout = f"TP {args.tensor_parallel_size} x PP {args.pipeline_parallel_size} on {device}"
        print(f"{name}: {layout}, {replicas} of {describe(placements[name].needed)}")
        try:
            print(f"  {_memory(args, device, shape, hardware) if isinstance(shape, ModelShape) else shape}")
        except ConfigError as error:
            mistakes.append(f"{name}: {error}")
    for line in _resources(models, placements, hardware):
        print(line)
    if mistakes:
        raise ConfigError("\n".join(mistakes))


def _check_cache(args: ModelArgs) -> None:
    root = cache_root(args.cache_dir)
    existing = next(path for path in (root, *root.parents) if os.path.exists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise ConfigError(f"args.cache_dir: {existing} is not a folder that can be written. Choose another.")


def _read_checkpoint(args: ModelArgs) -> tuple[ModelShape | str, Base | None]:
    """The model's sizes, or why they cannot be known yet; and what its adapters are checked against."""
    later = "its shapes are checked when it starts"
    key = "checkpoint"
    try:
        for key in ("model_type", "training_config", "tokenizer"):
            resolve_options(**{key: getattr(args, key)})
        key = "checkpoint"
        if (location := without_download(args.checkpoint)) is None:
            return f"{args.checkpoint} is no local path, so it will be fetched from the Hub; {later}", None
        located = locate(location, accept_hugging_face=True)
        if located.hugging_face and "://" in located.name:
            return f"it is in an object store; {later}", None
        if located.hugging_face:
            folder = Path(located.name)
            return ModelShape.from_folder(folder), Base.from_folder(folder) if args.has_adapters else None
        content = located.content
        if isinstance(content, Blob) and content.size > _MAX_GZIP_BYTES and is_gzipped(content):
            return f"it is a large gzipped archive; {later}", None
        plan = make_plan(located, conversion_options(args), for_listing=True)
        return ModelShape.from_config(plan.config, plan.weight_bytes), Base.from_plan(plan)
    except SourceUnavailableError as error:
        return f"warning: {error}", None
    except NemoserveError as error:
        raise ConfigError(f"args.{key}: {error}") from None


def _adapter_problems(args: ModelArgs, shape: ModelShape | str, base: Base | None) -> Iterator[str]:
    """Of the adapters that the config names. Those in `adapter_dir` come and go, and are checked as they do."""
    try:
        claims = list_sources(args.adapters, args.adapter_dir)
    except SourceUnavailableError as error:
        print(f"warning: {error}")
        return
    if args.adapter_dir and "://" not in args.adapter_dir and not Path(args.adapter_dir).expanduser().is_dir():
        print(f"warning: the adapter_dir {args.adapter_dir} does not exist yet.")
    for name, (source, *others) in sorted(claims.items()):
        if others:
            yield f"args.adapter_dir: {conflict_message(name, [source, *others])}"
        elif source.configured and not hub.parse_hub_path(source.location):
            try:
                located = source.locate()
                if base and isinstance(shape, ModelShape):
                    plan_adapter(located, base, Options(), max_rank=lora_options(args, shape)["max_lora_rank"])
            except NemoserveError as error:
                yield f"args.adapters.{name}: {error}"


def _memory(args: ModelArgs, device: Device, shape: ModelShape, hardware: Hardware) -> str:
    length = shape.served_length(args)
    weights, cache = shape.worker_weight_bytes(args), shape.worker_kv_bytes_per_token(args) * length
    if lora := lora_options(args, shape):
        weights += lora["max_loras"] * shape.worker_adapter_bytes(args, lora["max_lora_rank"])
    if device == "cpu":
        cache = max(cache, cpu_kv_cache_bytes(args, shape))
    need = f"each worker holds {size_text(weights)} of weights and {size_text(cache)} of KV cache (context {length})"
    memory = hardware.device_memory(device, args.accelerator_type)
    if memory is None:
        return f"{need}; the device's memory is not known here{' (set accelerator_type)' if device == 'cuda' else ''}"
    if device == "cuda":
        memory *= args.engine.get("gpu_memory_utilization", GPU_MEMORY_SHARE * args.gpu_fraction)
    if weights + cache > memory and not args.engine.get("cpu_offload_gb"):
        raise ConfigError(
            f"args.max_model_len: {need}, but its device has {size_text(memory)} of memory to use. "
            "Lower max_model_len, or raise tensor_parallel_size or pipeline_parallel_size."
        )
    return f"{need}, in {size_text(memory)} of memory"


def _resources(models: dict[str, ModelArgs], placements: dict[str, Placement], hardware: Hardware) -> Iterator[str]:
    """Shortages are warnings, since a cluster may add nodes when they are asked for."""

    def needed(replicas: dict[str, int]) -> Resources:
        return total(
            {key: amount * replicas[name] for key, amount in placements[name].needed.items()} for name in models
        )

    fewest = needed({name: args.autoscaling.min_replicas for name, args in models.items()})
    most = needed({name: args.autoscaling.most_replicas for name, args in models.items()})
    has = {key: total(hardware.nodes).get(key, 0) for key in most}
    if most:
        yield f"Needed: {describe(fewest)} at min_replicas, {describe(most)} at max_replicas."
        yield f"Available: {hardware.name} has {describe(has)}."
    for name, placement in placements.items():
        if not placement.fits(hardware.nodes):
            yield f"warning: {name} will wait for more nodes: {placement.shortage(hardware.nodes)}."
    if any(fewest[key] > has[key] for key in has):
        yield "warning: the models' min_replicas do not all fit at once."
    elif any(most[key] > has[key] for key in has):
        yield "warning: the models cannot all reach max_replicas at once."
