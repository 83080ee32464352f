"""What lies around the models: the addresses, the keys, Serve's switches and its overrides of deployments."""

import os
import socket
from collections.abc import Collection
from difflib import get_close_matches
from typing import Any

from ray.serve.schema import ServeDeploySchema

from nemoserve.cli.checks.findings import Findings, Target
from nemoserve.config import API_KEYS, IngressArgs, parse
from nemoserve.errors import ConfigError, did_you_mean
from nemoserve_ray.ingress.access import is_loopback, warnings_at_start
from nemoserve_ray.model.deployment_info import CONVERTER, INGRESS, REPLICA, builder_name
from nemoserve_ray.serve_config import TRITON_SERVICER
from nemoserve_ray.serve_switches import LOCAL_SERVE_SWITCHES

_DEPLOYMENTS = {"build_ingress": (INGRESS,), "build_model": (CONVERTER, REPLICA)}
_OPTIONAL_SWITCH = "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S"  # Behind a load balancer it is rightly left out.
_HIGHEST_PORT = 65535


def check_service(config: dict[str, Any], models: Collection[str], target: Target, findings: Findings) -> None:
    schema = parse(ServeDeploySchema, config, "")
    _check_ports(schema, target, findings)
    _check_servicers(schema.grpc_options.grpc_servicer_functions, findings)
    _check_switches(config, target, findings)
    if schema.proxy_location == "Disabled":
        findings.warn("proxy_location: with `Disabled` nothing listens, so no client can reach the ingress.")
    for application in schema.applications:
        builder = builder_name(application.import_path)
        if builder in _DEPLOYMENTS:
            _check_overrides(application.deployments, _DEPLOYMENTS[builder], findings.about(application.name))
        if builder == "build_ingress":
            _check_ingress(application, schema.http_options.host, models, target, findings.about(application.name))


def _check_ports(schema: Any, target: Target, findings: Findings) -> None:
    ports = {"http_options.port": schema.http_options.port}
    if schema.grpc_options.grpc_servicer_functions:  # Without one, Serve opens no port for gRPC.
        ports["grpc_options.port"] = schema.grpc_options.port
    if len(set(ports.values())) < len(ports):
        findings.mistake(f"grpc_options.port: {schema.grpc_options.port} is the HTTP port too. Choose another.")
    for key, port in ports.items():
        if not 0 <= port <= _HIGHEST_PORT:
            findings.mistake(f"{key}: {port} is not a port. Use one from 1 to {_HIGHEST_PORT}.")
        elif target.starts_here and (obstacle := _obstacle_to_listening(schema.http_options.host, port)):
            # No mistake, since it may be this very service that is running.
            findings.warn(f"{key}: a new service could not listen on {schema.http_options.host}:{port}: {obstacle}.")


def _obstacle_to_listening(host: str, port: int) -> str | None:
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind((host, port))
    except OSError as error:
        return error.strerror
    except TypeError:  # What `bind` raises for text that cannot be a host's name.
        return "that is not the name of a host"
    return None


def _check_servicers(functions: list[str], findings: Findings) -> None:
    for function in functions:
        package = function.partition(".")[0].lower().replace("-", "_")
        if package in ("nemoserve", "nemoserve_ray") and function.replace(":", ".") != TRITON_SERVICER:
            findings.mistake(
                f"grpc_options.grpc_servicer_functions: nemoserve has no {function!r}. Write {TRITON_SERVICER}."
            )


def _check_switches(config: dict[str, Any], target: Target, findings: Findings) -> None:
    runtime_env = (config.get("controller_options") or {}).get("runtime_env") or {}
    given = set(runtime_env.get("env_vars") or {})
    for name in sorted(given - LOCAL_SERVE_SWITCHES.keys()):
        if meant := get_close_matches(name.upper(), LOCAL_SERVE_SWITCHES.keys() - given, n=1, cutoff=0.93):
            findings.warn(f"controller_options: {name} looks misspelt. Did you mean {meant[0]!r}?")
    inherited = set(os.environ) if target.starts_here else set()
    if missing := [name for name in LOCAL_SERVE_SWITCHES if name not in {*given, *inherited, _OPTIONAL_SWITCH}]:
        lines = "".join(f'\n  {name}: "{LOCAL_SERVE_SWITCHES[name]}"' for name in missing)
        findings.warn(
            "controller_options.runtime_env.env_vars lacks switches that keep Serve fast and up. "
            f"nemoserve's own serve_config.yaml gives the reason for each. Add:{lines}"
        )


def _check_overrides(overrides: list[Any], known: tuple[str, ...], findings: Findings) -> None:
    for override in overrides:
        if override.name not in known:
            hint = did_you_mean(override.name, known) or f" It has: {', '.join(known)}."
            findings.mistake(f"deployments: this application has no {override.name!r}.{hint}")


def _check_ingress(application: Any, host: str, models: Collection[str], target: Target, findings: Findings) -> None:
    args = parse(IngressArgs, application.args)
    if application.route_prefix is None:
        findings.warn("route_prefix: with `null`, no HTTP request can reach the ingress. Leave it out.")
    for name in args.anonymous_triton_models:
        if name not in models:
            findings.warn(f"args.anonymous_triton_models: there is no model {name!r}.{did_you_mean(name, models)}")
    if target.starts_here:
        try:
            warnings_at_start(args, host)  # The ingress prints these itself.
        except ConfigError as error:
            findings.mistake(f"{error} For this machine alone, write `http_options: {{host: 127.0.0.1}}`.")
    elif not is_loopback(host) and not args.allow_anonymous:
        findings.skip(f"whether the cluster has {API_KEYS}. Without it, the ingress refuses to serve on {host}.")
