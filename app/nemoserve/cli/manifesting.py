"""`nemoserve manifest`."""

import re
import sys
from argparse import Namespace
from pathlib import PurePosixPath

from nemoserve.errors import ConfigError
from nemoserve_ray.kubernetes.manifests import ray_job, ray_service, to_yaml
from nemoserve_ray.kubernetes.settings import Settings, Volume
from nemoserve_ray.serve_config import read_serve_config

_PLAIN = ("name", "namespace", "image", "device", "service_account", "keys_secret", "secrets", "redis", "in_place")


def run(arguments: Namespace) -> None:
    settings = Settings(
        **{name: value for name in _PLAIN if (value := getattr(arguments, name)) is not None},
        node_selector=dict(_pair("--node-selector", each) for each in arguments.node_selector),
        resources=dict(_pair("--resource", each) for each in arguments.resource),
        tolerations=[_toleration(each) for each in arguments.toleration],
        claims=[_volume(each) for each in arguments.volume],
    )

    def note(text: str) -> None:
        print(f"nemoserve: {text}", file=sys.stderr)

    config = read_serve_config(arguments.config)
    manifest = (
        ray_job(config, settings, arguments.batch, note) if arguments.batch else ray_service(config, settings, note)
    )
    print(to_yaml(manifest), end="")


def _parts(flag: str, text: str, pattern: str, form: str) -> re.Match[str]:
    if not (match := re.fullmatch(pattern, text)):
        raise ConfigError(f"{flag} {text!r} is not {form}.")
    return match


def _pair(flag: str, text: str) -> tuple[str, str]:
    match = _parts(flag, text, r"([\w./-]+)=([\w.-]*)", "NAME=VALUE")
    return match[1], match[2]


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
