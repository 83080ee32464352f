"""`nemoserve check`: find every mistake in a serve config that can be known before a replica starts.

It downloads no model and reads no weight. This module orders the checks, which are in `checks/`.
"""

import os
from argparse import Namespace
from collections.abc import Iterator
from typing import NamedTuple

from nemoserve.cli.checks.capacity import check_memory, check_resources
from nemoserve.cli.checks.checkpoints import CheckpointFacts, check_adapters, check_checkpoint
from nemoserve.cli.checks.engine_options import check_engine_options
from nemoserve.cli.checks.findings import Findings, Target
from nemoserve.cli.checks.ineffective_settings import ineffective_settings
from nemoserve.cli.checks.paths import check_cache_dir
from nemoserve.cli.checks.service import check_service
from nemoserve.config import Device, ModelArgs
from nemoserve.engine.devices import installed_device, resolve_device
from nemoserve.engine.prefill_options import require_nixl, require_splittable
from nemoserve.errors import ConfigError
from nemoserve.json_types import JsonObject
from nemoserve_ray.hardware import Hardware, cluster_to_join, find_hardware
from nemoserve_ray.model.placement import describe_resources, plan_placement
from nemoserve_ray.serve_config import models_of, read_serve_config

_FOR_CLUSTER_HINT = "If this config is for a cluster, `nemoserve check --for-cluster` skips what only the cluster has."


class _CheckedModel(NamedTuple):
    """What the checks of one model have learned, which is needed to size it."""

    device: Device | None  # None if it cannot be chosen, which is a mistake.
    checkpoint: CheckpointFacts


def run(arguments: Namespace) -> None:
    target = _target(arguments.address, for_cluster=arguments.for_cluster, device=arguments.device)
    findings = _run_checks(read_serve_config(arguments.config), target)
    if findings.mistakes:
        hints = [_FOR_CLUSTER_HINT] if findings.missing_here else []
        raise ConfigError("\n".join(findings.mistakes + hints))
    caveat = " in what was checked" if findings.skipped else ""
    print(f"{arguments.config} has no mistakes{caveat}.")


def check_config(config: JsonObject, address: str | None) -> None:
    """Check a config that is about to be served from this machine, and raise ConfigError with all its mistakes."""
    findings = _run_checks(config, _target(address))
    if findings.mistakes:
        raise ConfigError("\n".join(findings.mistakes))


def _target(address: str | None, *, for_cluster: bool = False, device: Device | None = None) -> Target:
    if for_cluster and device is None:
        device = "cuda"
    return Target(
        address=address or os.environ.get("RAY_ADDRESS") or "local",
        for_cluster=for_cluster,
        auto_device=device,
        starts_here=not for_cluster and (address or cluster_to_join()) == "local",
    )


def _run_checks(config: JsonObject, target: Target) -> Findings:
    findings = Findings()
    models = models_of(config)
    check_service(config, models, target, findings)
    checked_models = {name: _check_model(args, target, findings.about(name)) for name, args in models.items()}
    if not findings.mistakes:
        _check_capacity(models, checked_models, target, findings)
    return findings


def _check_model(args: ModelArgs, target: Target, findings: Findings) -> _CheckedModel:
    device = _check_device(args, target, findings)
    check_cache_dir(args, target, findings)
    checkpoint = check_checkpoint(args, target, findings)
    check_adapters(args, checkpoint, target, findings)
    check_engine_options(args.engine, target, findings)
    if device is None:
        return _CheckedModel(None, checkpoint)

    if checkpoint.shape:
        try:
            checkpoint.shape.check(args, device)
        except ConfigError as error:
            findings.mistake(error)
    if args.prefill:
        _check_prefill(args, device, checkpoint, target, findings)
    for sentence in ineffective_settings(args, device, only_generates=checkpoint.only_generates):
        findings.note(sentence)
    return _CheckedModel(device, checkpoint)


def _check_prefill(
    args: ModelArgs, device: Device, checkpoint: CheckpointFacts, target: Target, findings: Findings
) -> None:
    if args.prefill and args.prefill.engine:
        check_engine_options(args.for_prefillers().engine, target, findings.about("prefill"))
    try:
        require_splittable(args, device, checkpoint.shape, is_pooling=checkpoint.is_pooling)
        if not target.for_cluster:  # The image has it.
            require_nixl()
    except ConfigError as error:
        findings.mistake(error)


def _check_device(args: ModelArgs, target: Target, findings: Findings) -> Device | None:
    """Return the kind of device that the model would run on, or None after reporting why there is none."""
    if args.device == "auto" and target.auto_device:
        args = args.model_copy(update={"device": target.auto_device})
    try:
        installed = installed_device()
    except ConfigError:
        installed = None
    try:
        device = resolve_device(args)
    except ConfigError as error:
        if args.device == "auto" and installed is None:
            findings.missing_here.append("vLLM")
        findings.mistake(error)
        return None
    if target.starts_here and installed != device:
        reason = f"is built for {installed}" if installed else "is not installed"
        findings.warn(f"args.device: no replica can start on {device} here, since vLLM {reason}.")
    return device


def _check_capacity(
    models: dict[str, ModelArgs], checked_models: dict[str, _CheckedModel], target: Target, findings: Findings
) -> None:
    """Print what each model's replicas need, and compare that with what the hardware has."""
    cluster_is_unknown = target.for_cluster and target.address == "local"
    hardware = Hardware("the cluster", nodes=[]) if cluster_is_unknown else find_hardware(target.address)
    pools, placements = {}, {}
    for name, args, (device, checkpoint) in _pools_of(models, checked_models):
        pools[name] = args
        assert device, "a model with no device is a mistake, and then capacity is not checked"
        placements[name] = plan_placement(args, device, hardware.nodes)
        replicas = f"{args.autoscaling.min_replicas} to {args.autoscaling.effective_max_replicas} replicas"
        layout = f"TP {args.tensor_parallel_size} x PP {args.pipeline_parallel_size} on {device}"
        print(f"{name}: {layout}, {replicas} of {describe_resources(placements[name].needed)}")
        if checkpoint.shape:
            check_memory(args, device, checkpoint.shape, hardware, findings.about(name))
        else:
            print(f"  {checkpoint.why_no_shape}")
    check_resources(pools, placements, hardware, findings)


def _pools_of(
    models: dict[str, ModelArgs], checked_models: dict[str, _CheckedModel]
) -> Iterator[tuple[str, ModelArgs, _CheckedModel]]:
    """A model's prefillers are sized as a model of their own."""
    for name, args in models.items():
        yield name, args, checked_models[name]
        if args.prefill:
            yield f"{name} (prefill)", args.for_prefillers(), checked_models[name]
