"""Check the parts of a serve config that belong to no model: ports, API keys, Serve's switches and the ingress."""

import os
import socket
from collections.abc import Mapping
from difflib import get_close_matches

from ray.serve.schema import ServeApplicationSchema, ServeDeploySchema

from nemoserve.aliases import require_known_targets
from nemoserve.cli.checks.findings import Findings, Target
from nemoserve.config import API_KEYS, KEYS_FILE, IngressArgs, ModelArgs, parse
from nemoserve.errors import ConfigError, did_you_mean
from nemoserve.json_types import JsonObject
from nemoserve_ray.ingress.access import is_loopback, warnings_at_start
from nemoserve_ray.ingress.teams.caller import Caller
from nemoserve_ray.ingress.teams.key_ring import KeyRing
from nemoserve_ray.model.deployment_info import CONVERTER, INGRESS, PREFILLER, REPLICA, builder_name
from nemoserve_ray.serve_config import TRITON_SERVICER
from nemoserve_ray.serve_switches import LOCAL_SERVE_SWITCHES

_DEPLOYMENTS_BY_BUILDER = {"build_ingress": (INGRESS,), "build_model": (CONVERTER, REPLICA, PREFILLER)}
_OPTIONAL_SWITCH = "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S"  # Behind a load balancer it is rightly left out.
_KEYS_OF_SERVES_ROUTING = {"max_ongoing_requests", "max_queued_requests", "request_router_config"}
_MIN_SWITCH_SIMILARITY = 0.93  # From 0 to 1. It is high, since the names of Serve's switches are all much alike.
_HIGHEST_PORT = 65535


def check_service(config: JsonObject, models: Mapping[str, ModelArgs], target: Target, findings: Findings) -> None:
    schema = parse(ServeDeploySchema, config, "")
    _check_ports(schema, target, findings)
    _check_grpc_servicers(schema.grpc_options.grpc_servicer_functions, findings)
    _check_switches(config, target, findings)
    if schema.proxy_location == "Disabled":
        findings.warn("proxy_location: with `Disabled` nothing listens, so no client can reach the ingress.")
    for application in schema.applications:
        builder = builder_name(application.import_path)
        application_findings = findings.about(application.name)
        if builder in _DEPLOYMENTS_BY_BUILDER:
            _check_deployment_overrides(application, _DEPLOYMENTS_BY_BUILDER[builder], application_findings)
        if builder == "build_ingress":
            _check_ingress(application, schema.http_options.host, models, target, application_findings)


def _check_ports(schema: ServeDeploySchema, target: Target, findings: Findings) -> None:
    host = schema.http_options.host
    ports = {"http_options.port": schema.http_options.port}
    if schema.grpc_options.grpc_servicer_functions:  # Without one, Serve opens no port for gRPC.
        ports["grpc_options.port"] = schema.grpc_options.port
        if schema.grpc_options.port == schema.http_options.port:
            findings.mistake(f"grpc_options.port: {schema.grpc_options.port} is the HTTP port too. Choose another.")
    for key, port in ports.items():
        if not 0 <= port <= _HIGHEST_PORT:
            findings.mistake(f"{key}: {port} is not a port. Use one from 1 to {_HIGHEST_PORT}.")
        elif target.starts_here:
            reason = _why_cannot_listen(host, port)
            if reason:  # It is no mistake, since it may be this very service that is running.
                findings.warn(f"{key}: a new service could not listen on {host}:{port}: {reason}.")


def _why_cannot_listen(host: str, port: int) -> str | None:
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind((host, port))
    except OSError as error:
        return error.strerror
    except TypeError:  # What `bind` raises for text that cannot be a host's name.
        return "that is not the name of a host"
    return None


def _check_grpc_servicers(import_paths: list[str], findings: Findings) -> None:
    """Catch a misspelling of nemoserve's one gRPC servicer. Those of other packages are the user's own."""
    for import_path in import_paths:
        package = import_path.partition(".")[0].lower().replace("-", "_")
        if package in ("nemoserve", "nemoserve_ray") and import_path.replace(":", ".") != TRITON_SERVICER:
            findings.mistake(
                f"grpc_options.grpc_servicer_functions: nemoserve has no {import_path!r}. Write {TRITON_SERVICER}."
            )


def _check_switches(config: JsonObject, target: Target, findings: Findings) -> None:
    """Warn of the environment variables that nemoserve wants on Serve's controller, if misspelt or left out."""
    controller_options = config.get("controller_options") or {}
    runtime_env = controller_options.get("runtime_env") or {}
    configured = set(runtime_env.get("env_vars") or {})
    left_out = [name for name in LOCAL_SERVE_SWITCHES if name not in configured]

    for name in sorted(configured - LOCAL_SERVE_SWITCHES.keys()):
        matches = get_close_matches(name.upper(), left_out, n=1, cutoff=_MIN_SWITCH_SIMILARITY)
        if matches:
            findings.warn(f"controller_options: {name} looks misspelt. Did you mean {matches[0]!r}?")

    inherited = set(os.environ) if target.starts_here else set()
    missing = [name for name in left_out if name not in inherited and name != _OPTIONAL_SWITCH]
    if missing:
        yaml_lines = "".join(f'\n  {name}: "{LOCAL_SERVE_SWITCHES[name]}"' for name in missing)
        findings.warn(
            "controller_options.runtime_env.env_vars lacks switches that keep Serve fast and up. "
            f"nemoserve's own serve_config.yaml gives the reason for each. Add:{yaml_lines}"
        )


def _check_deployment_overrides(
    application: ServeApplicationSchema, deployment_names: tuple[str, ...], findings: Findings
) -> None:
    """Each entry under an application's `deployments` must name a deployment that its builder makes."""
    for override in application.deployments:
        if override.name not in deployment_names:
            hint = did_you_mean(override.name, deployment_names) or f" It has: {', '.join(deployment_names)}."
            findings.mistake(f"deployments: this application has no {override.name!r}.{hint}")
        elif override.name != CONVERTER and isinstance(override.num_replicas, int):
            findings.warn(
                f"deployments: `num_replicas` has no effect on {override.name}, which scales by itself. "
                f"Write `autoscaling: {{min_replicas: {override.num_replicas}}}` in `args`."
            )
        if override.name in (REPLICA, PREFILLER):
            for key in sorted(override.model_fields_set & _KEYS_OF_SERVES_ROUTING):
                findings.warn(
                    f"deployments: `{key}` has no effect on {override.name}, whose requests do not pass through "
                    "Serve's router. Write `engine: {max_num_seqs: N}` or `max_queued_requests` in `args`."
                )


def _check_ingress(
    application: ServeApplicationSchema, host: str, models: Mapping[str, ModelArgs], target: Target, findings: Findings
) -> None:
    args = parse(IngressArgs, application.args)
    if application.route_prefix is None:
        findings.warn("route_prefix: with `null`, no HTTP request can reach the ingress. Leave it out.")
    for name in args.anonymous_triton_models:
        if name not in models and name not in args.aliases:
            findings.warn(f"args.anonymous_triton_models: there is no model {name!r}.{did_you_mean(name, models)}")
    _check_aliases(args, models, findings)
    if target.starts_here:
        try:
            warnings_at_start(args, host)  # Only its refusal matters here. The ingress prints the warnings itself.
        except ConfigError as error:
            hint = (
                "" if KEYS_FILE in os.environ else " For this machine alone, write `http_options: {host: 127.0.0.1}`."
            )
            findings.mistake(f"{error}{hint}")
        _check_keys_models(args, models, findings)
    elif not is_loopback(host) and not args.allow_anonymous:
        findings.skip(f"whether the cluster has {API_KEYS}. Without it, the ingress refuses to serve on {host}.")


def _check_aliases(args: IngressArgs, models: Mapping[str, ModelArgs], findings: Findings) -> None:
    adapters_by_model = {name: None if model.adapter_dir else model.adapters for name, model in models.items()}
    for alias in sorted(args.aliases):
        try:
            require_known_targets(args.aliases, alias, adapters_by_model)
        except ConfigError as error:
            findings.mistake(f"args.aliases: {error}")
        if alias in models:
            findings.warn(f"args.aliases: {alias!r} is a model too. Clients that send that name get the alias.")


def _check_keys_models(args: IngressArgs, models: Mapping[str, ModelArgs], findings: Findings) -> None:
    for rights in (KeyRing().rights or {}).values():
        for pattern in rights.models:
            caller = Caller(rights.name, rights.model_copy(update={"models": (pattern,)}))
            if pattern not in args.aliases and not any(map(caller.knows_of, models)):
                hint = did_you_mean(pattern, [*models, *args.aliases])
                findings.warn(f"the key {rights.name!r} lists {pattern!r}, which matches no model.{hint}")
