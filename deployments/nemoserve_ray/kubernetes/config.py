"""Rewrite a serve config that works on one machine into the one that a cluster's pods get."""

import copy

from nemoserve.config import IngressArgs, ModelArgs, parse
from nemoserve.errors import ConfigError
from nemoserve.json_types import JsonObject
from nemoserve_ray.kubernetes.paths import with_paths_on_volumes
from nemoserve_ray.kubernetes.settings import ManifestSettings, Note
from nemoserve_ray.kubernetes.shapes import INGRESS_POD, pod_shape, workers_per_pod
from nemoserve_ray.model.deployment_info import builder_name
from nemoserve_ray.model.placement import TOKEN_AMOUNT
from nemoserve_ray.serve_config import TRITON_SERVICER
from nemoserve_ray.serve_switches import LOCAL_SERVE_SWITCHES

HTTP_PORT = 8000
GRPC_PORT = 8001
_DRAINING_SWITCH = "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S"
_LOCAL_DRAINING_PERIODS = ("0", LOCAL_SERVE_SWITCHES[_DRAINING_SWITCH])  # Those of the default config, in any release.
_INGRESS_DEPLOYMENT = "Ingress"


def service_config(user_config: JsonObject, settings: ManifestSettings, note: Note) -> JsonObject:
    """The serve config to put in a RayService."""
    config = copy.deepcopy(user_config)
    _set_listeners(config, note)
    _set_serve_switches(config, note)
    _fit_models_to_pods(config["applications"], settings, note, take_turns=False)
    if not ingress_args(config).on_head:
        _pin_ingress_to_its_pods(_ingress_application(config))
    return config


def batch_config(user_config: JsonObject, settings: ManifestSettings, note: Note) -> JsonObject:
    """The config to give `nemoserve batch` in a RayJob. It runs without Serve, so only the applications are kept."""
    applications = copy.deepcopy(user_config["applications"])
    _fit_models_to_pods(applications, settings, note, take_turns=True)
    return {"applications": applications}


def ingress_args(config: JsonObject) -> IngressArgs:
    return parse(IngressArgs, _ingress_application(config).get("args") or {})


def _ingress_application(config: JsonObject) -> JsonObject:
    applications: list[JsonObject] = config["applications"]
    return next(entry for entry in applications if builder_name(entry["import_path"]) == "build_ingress")


def _set_listeners(config: JsonObject, note: Note) -> None:
    """Make Serve listen where Kubernetes sends the traffic."""

    def overwrite(section: JsonObject, dotted_key: str, value: str | int, reason: str) -> None:
        key = dotted_key.rpartition(".")[2]
        if section.get(key) not in (None, value):
            note(f"{dotted_key}: {section[key]} is written as {value}, {reason}.")
        section[key] = value

    overwrite(config, "proxy_location", "EveryNode", "since KubeRay's Service sends to every pod that is ready")
    http = config["http_options"] = config.get("http_options") or {}
    grpc = config["grpc_options"] = config.get("grpc_options") or {}
    if http.get("ssl_keyfile") or http.get("ssl_certfile"):
        raise ConfigError(
            "http_options: nemoserve speaks no TLS. Remove the `ssl_` keys, and end it in a load balancer."
        )
    overwrite(http, "http_options.host", "0.0.0.0", "so that the pod can be reached")
    overwrite(http, "http_options.port", HTTP_PORT, "which the Services and the NetworkPolicy name")
    overwrite(grpc, "grpc_options.port", GRPC_PORT, "which the Services and the NetworkPolicy name")
    servicers = [*grpc.get("grpc_servicer_functions", ()), TRITON_SERVICER]
    grpc["grpc_servicer_functions"] = list(dict.fromkeys(servicers))  # Each once, in order.


def _set_serve_switches(config: JsonObject, note: Note) -> None:
    """Give Serve's controller the environment variables that nemoserve needs, unless the user has set them."""
    controller_options = config.get("controller_options") or {}
    runtime_env = controller_options.get("runtime_env") or {}
    user_switches = runtime_env.get("env_vars") or {}
    switches = LOCAL_SERVE_SWITCHES | user_switches
    if str(switches[_DRAINING_SWITCH]) in _LOCAL_DRAINING_PERIODS:
        del switches[_DRAINING_SWITCH]
        if _DRAINING_SWITCH in user_switches:
            note(f"controller_options: {_DRAINING_SWITCH} is left out, since a Service needs time to stop sending.")
    config["controller_options"] = controller_options | {"runtime_env": runtime_env | {"env_vars": switches}}


def _pin_ingress_to_its_pods(application: JsonObject) -> None:
    """The ingress asks for a CPU, and would otherwise take one from the pod of a model that runs on CPUs.

    It is pinned by a placement group, because `ray_actor_options` here would replace all those that its builder sets.
    """
    deployments = application.setdefault("deployments", [])
    deployment = next((entry for entry in deployments if entry["name"] == _INGRESS_DEPLOYMENT), None)
    if deployment is None:
        deployment = {"name": _INGRESS_DEPLOYMENT}
        deployments.append(deployment)
    actor_options = deployment.get("ray_actor_options") or {}
    actor_bundle = {"CPU": actor_options.get("num_cpus") or 1, **(actor_options.get("resources") or {})}
    if actor_options.get("memory"):
        actor_bundle["memory"] = actor_options["memory"]
    bundles = deployment.get("placement_group_bundles") or [actor_bundle]
    deployment["placement_group_bundles"] = [bundle | {INGRESS_POD.ray_resource: TOKEN_AMOUNT} for bundle in bundles]


def _fit_models_to_pods(
    applications: list[JsonObject], settings: ManifestSettings, note: Note, *, take_turns: bool
) -> None:
    for application in applications:
        if builder_name(application["import_path"]) != "build_model":
            continue
        try:
            args = with_paths_on_volumes(application["name"], application["args"], settings, note)
            application["args"] = _pinned_to_its_pods(args, settings, take_turns=take_turns)
        except ConfigError as error:
            raise ConfigError(f"{application['name']}: {error}") from None


def _pinned_to_its_pods(user_args: JsonObject, settings: ManifestSettings, *, take_turns: bool) -> JsonObject:
    """A model's `args` with a definite device, and with the resource that only its own worker group offers."""
    device = parse(ModelArgs, user_args).device
    args = user_args | {"device": settings.device if device == "auto" else device}
    model = parse(ModelArgs, args)
    if model.workers > 1:  # So that placement goes by this model's pods, even while there are none.
        args["devices_per_node"] = workers_per_pod(model)
    args["node_resource"] = pod_shape(model, take_turns=take_turns).ray_resource
    if model.prefill and not take_turns:
        prefillers = model.for_prefillers()
        pinning: JsonObject = {"node_resource": pod_shape(prefillers).ray_resource}
        if prefillers.workers > 1:
            pinning["devices_per_node"] = workers_per_pod(prefillers)
        args["prefill"] = model.prefill.model_dump(exclude_unset=True) | pinning
    return args
