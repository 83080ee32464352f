"""`nemoserve manifest`: print the RayService or the RayJob that runs a serve config on Kubernetes.

The manifest goes to stdout and all notes go to stderr, so that the output can be piped to `kubectl apply`.
"""

import re
import sys
from argparse import Namespace
from collections import Counter
from dataclasses import replace
from pathlib import PurePosixPath

from nemoserve.cli.table_flags import as_flags, row_requests
from nemoserve.errors import ConfigError
from nemoserve.json_types import JsonObject
from nemoserve_ray.kubernetes.deployed import read_deployed
from nemoserve_ray.kubernetes.manifests import ray_job, ray_service, selftest_job, to_yaml
from nemoserve_ray.kubernetes.settings import ManifestSettings, Volume
from nemoserve_ray.serve_config import models_of, read_serve_config

# Each of these flags sets the field of `ManifestSettings` that has its name, with no parsing.
_VERBATIM_FLAGS = (
    "name",
    "namespace",
    "image",
    "device",
    "service_account",
    "keys_secret",
    "secrets",
    "redis",
    "in_place",
)
_RAY_SERVICE_ONLY_FLAGS = ("keys_secret", "redis", "in_place", "deployed")

_NAME_AND_VALUE = re.compile(r"(?P<name>[\w./-]+)=(?P<value>[\w.-]*)")
_TOLERATION = re.compile(
    r"(?P<key>[\w./-]+)(=(?P<value>[\w.-]+))?(:(?P<effect>NoSchedule|PreferNoSchedule|NoExecute))?"
)
_VOLUME = re.compile(r"(?P<claim>[a-z0-9.-]+):(?P<path>/[^:]+)(?P<read_only>:ro)?")


def run(arguments: Namespace) -> None:
    settings = _settings_from_flags(arguments)
    if arguments.batch or arguments.selftest:
        for name in _RAY_SERVICE_ONLY_FLAGS:
            if getattr(arguments, name):
                _note(f"--{name.replace('_', '-')} is for a RayService, and has no effect on a RayJob.")
    print(to_yaml(_build_manifest(arguments, settings)), end="")


def _settings_from_flags(arguments: Namespace) -> ManifestSettings:
    verbatim = {name: getattr(arguments, name) for name in _VERBATIM_FLAGS if getattr(arguments, name) is not None}
    settings = ManifestSettings(
        **verbatim,
        node_selector=_parse_pairs("--node-selector", arguments.node_selector),
        resources=_parse_pairs("--resource", arguments.resource),
        tolerations=[_parse_toleration(text) for text in arguments.toleration],
        claims=[_parse_volume(text) for text in arguments.volume],
    )
    _note_repeats("--volume", [str(volume.path) for volume in settings.claims])
    return settings


def _build_manifest(arguments: Namespace, settings: ManifestSettings) -> JsonObject:
    if arguments.selftest:
        if arguments.config:
            _note(f"{arguments.config} is not read, since the self-test makes a model of its own.")
        tensor_parallel_size, pipeline_parallel_size = arguments.selftest
        settings = replace(settings, name=arguments.name or "nemoserve-selftest")
        return selftest_job(settings, tensor_parallel_size, pipeline_parallel_size)

    config = read_serve_config(arguments.config or "serve_config.yaml")
    if arguments.device:
        for name, args in models_of(config, served=False).items():
            if args.device not in ("auto", arguments.device):
                _note(f"{name}: it stays on {args.device}, since --device is only for `device: auto`.")
    requests = row_requests(arguments, models_of(config, served=False))
    if requests and not arguments.batch:
        raise ConfigError("--model is for a batch over a table. Add --batch INPUT OUTPUT, or leave it out.")
    if arguments.batch:
        return ray_job(config, settings, arguments.batch, _note, as_flags(requests) if requests else ())
    deployed = read_deployed(arguments.deployed) if arguments.deployed else []
    return ray_service(config, settings, _note, deployed)


def _parse_pairs(flag: str, texts: list[str]) -> dict[str, str]:
    matches = [_require_match(flag, text, _NAME_AND_VALUE, "NAME=VALUE") for text in texts]
    _note_repeats(flag, [match["name"] for match in matches])
    return {match["name"]: match["value"] for match in matches}


def _parse_toleration(text: str) -> dict[str, str]:
    match = _require_match("--toleration", text, _TOLERATION, "KEY[=VALUE][:EFFECT], such as pool=llm:NoSchedule")
    toleration = {field: value for field, value in match.groupdict().items() if value}
    toleration["operator"] = "Equal" if match["value"] else "Exists"
    return toleration


def _parse_volume(text: str) -> Volume:
    match = _require_match("--volume", text, _VOLUME, "CLAIM:/PATH[:ro], such as models:/checkpoints:ro")
    return Volume(match["claim"], PurePosixPath(match["path"]), read_only=bool(match["read_only"]))


def _require_match(flag: str, text: str, pattern: re.Pattern[str], expected_form: str) -> re.Match[str]:
    match = pattern.fullmatch(text)
    if not match:
        raise ConfigError(f"{flag} {text!r} is not {expected_form}.")
    return match


def _note_repeats(flag: str, names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            _note(f"{flag} gives {name} more than once, and only the last counts.")


def _note(text: str) -> None:
    print(f"nemoserve: {text}", file=sys.stderr)
