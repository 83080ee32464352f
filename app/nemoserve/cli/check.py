"""`nemoserve check`: all that can be known before a replica starts. It downloads no model and reads no weight."""

import os
from argparse import Namespace
from typing import Any

from nemoserve.cli.checks.capacity import check_memory, check_resources
from nemoserve.cli.checks.checkpoints import Model, check_adapters, read_model
from nemoserve.cli.checks.engine_options import check_engine_options
from nemoserve.cli.checks.findings import Findings, Target
from nemoserve.cli.checks.idle_settings import idle_settings
from nemoserve.cli.checks.paths import check_cache
from nemoserve.cli.checks.service import check_service
from nemoserve.config import Device, ModelArgs
from nemoserve.engine.devices import installed_device, resolve_device
from nemoserve.errors import ConfigError
from nemoserve_ray.hardware import Hardware, cluster_to_join, survey
from nemoserve_ray.model.placement import describe, plan_placement
from nemoserve_ray.serve_config import models_of, read_serve_config

_ELSEWHERE = "If this config is for a cluster, `nemoserve check --for-cluster` skips what only the cluster has."


def run(arguments: Namespace) -> None:
    target = _target(arguments.address, for_cluster=arguments.for_cluster, device=arguments.device)
    findings = _examine(read_serve_config(arguments.config), target)
    if findings.mistakes:
        raise ConfigError("\n".join([*findings.mistakes, _ELSEWHERE] if findings.missing_here else findings.mistakes))
    print(f"{arguments.config} has no mistakes{' in what was checked' if findings.skipped else ''}.")


def check_config(config: dict[str, Any], address: str | None) -> None:
    if mistakes := _examine(config, _target(address)).mistakes:
        raise ConfigError("\n".join(mistakes))


def _target(address: str | None, *, for_cluster: bool = False, device: Device | None = None) -> Target:
    return Target(
        address=address or os.environ.get("RAY_ADDRESS") or "local",
        for_cluster=for_cluster,
        device=device or ("cuda" if for_cluster else None),
        starts_here=not for_cluster and (address or cluster_to_join()) == "local",
    )


def _examine(config: dict[str, Any], target: Target) -> Findings:
    findings = Findings()
    models = models_of(config)
    check_service(config, models, target, findings)
    examined = {name: _examine_model(args, target, findings.about(name)) for name, args in models.items()}
    if findings.mistakes:
        return findings

    unknown_cluster = target.for_cluster and target.address == "local"
    hardware = Hardware("the cluster", nodes=[]) if unknown_cluster else survey(target.address)
    placements = {}
    for name, (device, model) in examined.items():
        assert device, "else there was a mistake"
        args = models[name]
        placements[name] = plan_placement(args, device, hardware.nodes)
        replicas = f"{args.autoscaling.min_replicas} to {args.autoscaling.most_replicas} replicas"
        layout = f"TP {args.tensor_parallel_size} x PP {args.pipeline_parallel_size} on {device}"
        print(f"{name}: {layout}, {replicas} of {describe(placements[name].needed)}")
        if model.shape:
            check_memory(args, device, model.shape, hardware, findings.about(name))
        else:
            print(f"  {model.why_no_shape}")
    check_resources(models, placements, hardware, findings)
    return findings


def _examine_model(args: ModelArgs, target: Target, findings: Findings) -> tuple[Device | None, Model]:
    device = _device_of(args, target, findings)
    check_cache(args, target, findings)
    model = read_model(args, target, findings)
    check_adapters(args, model, target, findings)
    check_engine_options(args.engine, target, findings)
    if device is None:
        return None, model
    try:
        if model.shape:
            model.shape.check(args, device)
    except ConfigError as error:
        findings.mistake(error)
    for setting in idle_settings(args, device, only_generates=model.only_generates):
        findings.note(setting)
    return device, model


def _device_of(args: ModelArgs, target: Target, findings: Findings) -> Device | None:
    if args.device == "auto" and target.device:
        args = args.model_copy(update={"device": target.device})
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
        build = f"is built for {installed}" if installed else "is not installed"
        findings.warn(f"args.device: no replica can start on {device} here, since vLLM {build}.")
    return device
