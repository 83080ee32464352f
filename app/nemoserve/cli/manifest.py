"""`nemoserve manifest`."""

import re
import sys
from argparse import Namespace
from collections import Counter
from dataclasses import replace
from pathlib import PurePosixPath

from nemoserve.errors import ConfigError
from nemoserve_ray.kubernetes.deployed import read_deployed
from nemoserve_ray.kubernetes.manifests import ray_job, ray_service, selftest_job, to_yaml
from nemoserve_ray.kubernetes.settings import Json, ManifestSettings, Volume
from nemoserve_ray.serve_config import models_of, read_serve_config

_PLAIN = ("name", "namespace", "image", "device", "service_account", "keys_secret", "secrets", "redis", "in_place")
_FOR_A_SERVICE = ("keys_secret", "redis", "in_place", "deployed")


def run(arguments: Namespace) -> None:
    settings = ManifestSettings(
        **{name: value for name in _PLAIN if (value := getattr(arguments, name)) is not None},
        node_selector=_pairs("--node-selector", arguments.node_selector),
        resources=_pairs("--resource", arguments.resource),
        tolerations=[_toleration(each) for each in arguments.toleration],
        claims=[_volume(each) for each in arguments.volume],
    )
    _note_repeats("--volume", [str(volume.path) for volume in settings.claims])
    if arguments.batch or arguments.selftest:
        for name in _FOR_A_SERVICE:
            if getattr(arguments, name):
                _note(f"--{name.replace('_', '-')} is for a RayService, and has no effect on a RayJob.")
    print(to_yaml(_manifest(arguments, settings)), end="")


def _manifest(arguments: Namespace, settings: ManifestSettings) -> Json:
    if arguments.selftest:
        if arguments.config:
            _note(f"{arguments.config} is not read, since the self-test makes a model of its own.")
        named = replace(settings, name=arguments.name or "nemoserve-selftest")
        return selftest_job(named, *arguments.selftest)
    config = read_serve_config(arguments.config or "serve_config.yaml")
    if arguments.device:
        for name, args in models_of(config, served=False).items():
            if args.device not in ("auto", arguments.device):
                _note(f"{name}: it stays on {args.device}, since --device is only for `device: auto`.")
    if arguments.batch:
        return ray_job(config, settings, arguments.batch, _note)
    deployed = read_deployed(arguments.deployed) if arguments.deployed else []
    return ray_service(config, settings, _note, deployed)


def _note(text: str) -> None:
    print(f"nemoserve: {text}", file=sys.stderr)


def _note_repeats(flag: str, names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            _note(f"{flag} gives {name} more than once, and only the last counts.")


def _parts(flag: str, text: str, pattern: str, form: str) -> re.Match[str]:
    if not (match := re.fullmatch(pattern, text)):
        raise ConfigError(f"{flag} {text!r} is not {form}.")
    return match


def _pairs(flag: str, texts: list[str]) -> dict[str, str]:
    matches = [_parts(flag, text, r"([\w./-]+)=([\w.-]*)", "NAME=VALUE") for text in texts]
    _note_repeats(flag, [match[1] for match in matches])
    return {match[1]: match[2] for match in matches}


def _toleration(text: str) -> dict[str, str]:
    pattern = r"(?P<key>[\w./-]+)(=(?P<value>[\w.-]+))?(:(?P<effect>NoSchedule|PreferNoSchedule|NoExecute))?"
    fields = _parts("--toleration", text, pattern, "KEY[=VALUE][:EFFECT], such as pool=llm:NoSchedule").groupdict()
    return {key: value for key, value in fields.items() if value} | {
        "operator": "Equal" if fields["value"] else "Exists"
    }


def _volume(text: str) -> Volume:
    match = _parts(
        "--volume", text, r"([a-z0-9.-]+):(/[^:]+)(:ro)?", "CLAIM:/PATH[:ro], such as models:/checkpoints:ro"
    )
    return Volume(match[1], PurePosixPath(match[2]), bool(match[3]))
