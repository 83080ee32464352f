"""From a serve config that works on one machine to the one that a cluster's pods get."""

import copy
import os
from pathlib import PurePosixPath

from nemoserve.config import IngressArgs, ModelArgs, parse
from nemoserve.errors import ConfigError
from nemoserve.storage.hub import parse_hub_path
from nemoserve_ray.kubernetes.settings import ADAPTERS, CACHE, CHECKPOINTS, Json, ManifestSettings, Note
from nemoserve_ray.kubernetes.shapes import INGRESS_POD, pod_shape, workers_per_pod
from nemoserve_ray.model.deployment_info import builder_name
from nemoserve_ray.model.placement import TRACE
from nemoserve_ray.serve_config import TRITON_SERVICER
from nemoserve_ray.serve_switches import LOCAL_SERVE_SWITCHES

HTTP_PORT, GRPC_PORT = 8000, 8001
_DRAINING_SWITCH = "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S"
_IN_THE_IMAGE = "examples/"


def service_config(given: Json, settings: ManifestSettings, note: Note) -> Json:
    config = copy.deepcopy(given)
    _set_listeners(config, note)
    _set_switches(config, note)
    _fit_models(config["applications"], settings, note, take_turns=False)
    ingress = ingress_entry(config)
    if not parse(IngressArgs, ingress.get("args") or {}).on_head:
        _keep_on_its_own_pods(ingress)
    return config


def batch_config(given: Json, settings: ManifestSettings, note: Note) -> Json:
    applications = copy.deepcopy(given["applications"])
    _fit_models(applications, settings, note, take_turns=True)
    return {"applications": applications}


def ingress_entry(config: Json) -> Json:
    entries: list[Json] = config["applications"]
    return next(entry for entry in entries if builder_name(entry["import_path"]) == "build_ingress")


def _set_listeners(config: Json, note: Note) -> None:
    def fix(section: Json, path: str, value: str | int, reason: str) -> None:
        key = path.rpartition(".")[2]
        if section.get(key) not in (None, value):
            note(f"{path}: {section[key]} is written as {value}, {reason}.")
        section[key] = value

    fix(config, "proxy_location", "EveryNode", "since KubeRay's Service sends to every pod that is ready")
    http = config["http_options"] = config.get("http_options") or {}
    grpc = config["grpc_options"] = config.get("grpc_options") or {}
    if http.get("ssl_keyfile") or http.get("ssl_certfile"):
        raise ConfigError(
            "http_options: nemoserve speaks no TLS. Remove the `ssl_` keys, and end it in a load balancer."
        )
    fix(http, "http_options.host", "0.0.0.0", "so that the pod can be reached")
    fix(http, "http_options.port", HTTP_PORT, "which the Services and the NetworkPolicy name")
    fix(grpc, "grpc_options.port", GRPC_PORT, "which the Services and the NetworkPolicy name")
    grpc["grpc_servicer_functions"] = list(dict.fromkeys([*grpc.get("grpc_servicer_functions", ()), TRITON_SERVICER]))


def _set_switches(config: Json, note: Note) -> None:
    controller = config.get("controller_options") or {}
    environment = controller.get("runtime_env") or {}
    given = environment.get("env_vars") or {}
    switches = LOCAL_SERVE_SWITCHES | given
    if str(switches[_DRAINING_SWITCH]) == "0":
        del switches[_DRAINING_SWITCH]
        if _DRAINING_SWITCH in given:
            note(f"controller_options: {_DRAINING_SWITCH} is left out, since a Service needs time to stop sending.")
    config["controller_options"] = controller | {"runtime_env": environment | {"env_vars": switches}}


def _keep_on_its_own_pods(ingress: Json) -> None:
    """It asks for a CPU, and would take one from the pod of a model that runs on CPUs."""
    deployments = ingress.setdefault("deployments", [])
    if not any(each["name"] == "Ingress" for each in deployments):
        deployments.append({"name": "Ingress"})
    deployment = next(each for each in deployments if each["name"] == "Ingress")
    # By a placement group, because `ray_actor_options` here would replace all of the builder's.
    actor = deployment.get("ray_actor_options") or {}
    needed = {"CPU": actor.get("num_cpus") or 1, **(actor.get("resources") or {})}
    if actor.get("memory"):
        needed["memory"] = actor["memory"]
    bundles = deployment.get("placement_group_bundles") or [needed]
    deployment["placement_group_bundles"] = [bundle | {INGRESS_POD.resource: TRACE} for bundle in bundles]


def _fit_models(applications: list[Json], settings: ManifestSettings, note: Note, *, take_turns: bool) -> None:
    for entry in applications:
        if builder_name(entry["import_path"]) == "build_model":
            try:
                args = _on_the_volumes(entry["name"], entry["args"], settings, note)
                entry["args"] = _on_its_own_pods(args, settings, take_turns)
            except ConfigError as error:
                raise ConfigError(f"{entry['name']}: {error}") from None


def _on_its_own_pods(given: Json, settings: ManifestSettings, take_turns: bool) -> Json:
    device = parse(ModelArgs, given).device
    args = given | {"device": settings.device if device == "auto" else device}
    model = parse(ModelArgs, args)
    if model.workers > 1:  # So that placement goes by this model's pods, even while there are none.
        args["devices_per_node"] = workers_per_pod(model)
    args["node_resource"] = pod_shape(model, take_turns=take_turns).resource
    return args


def _on_the_volumes(name: str, given: Json, settings: ManifestSettings, note: Note) -> Json:
    def moved(location: str, target: PurePosixPath) -> str:
        remote = "://" in location or parse_hub_path(location)
        in_the_image = location.startswith(_IN_THE_IMAGE) and os.path.exists(location)
        if remote or in_the_image or settings.volume_of(location):
            return location
        note(f"{name}: {location} is on no volume, so it is written as {target}. Copy it there, or add --volume.")
        return str(target)

    def checkpoint(location: str, kind: str) -> str:
        return moved(location, CHECKPOINTS / name / kind / os.path.basename(os.path.abspath(location)))

    model, args = parse(ModelArgs, given), dict(given)
    for key, folder in (("checkpoint", ""), ("tokenizer", "tokenizer"), ("training_config", "config")):
        if location := getattr(model, key):
            args[key] = checkpoint(location, folder)
    if model.adapters:
        args["adapters"] = {key: checkpoint(path, f"adapters/{key}") for key, path in sorted(model.adapters.items())}
    if model.adapter_dir:
        args["adapter_dir"] = moved(model.adapter_dir, ADAPTERS / name)
    if model.cache_dir:
        volume = settings.volume_of(model.cache_dir)
        if volume is None:
            del args["cache_dir"]
            note(
                f"{name}: cache_dir {model.cache_dir} is on no volume, and all pods must share the cache, so the one "
                f"in {CACHE} is used. To keep yours, add --volume."
            )
        elif volume.read_only:
            raise ConfigError(f"args.cache_dir: {volume.path} is read-only. Choose a folder in {CACHE}.")
    return args
