"""Run nemoserve for a benchmark, as a user would run it."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import yaml

from benchmarks.load import API_KEY
from nemoserve.json_types import JsonObject
from tests.support.ray_cluster import BIN, Terminal, free_port
from tests.support.references import ROOT

# They are checked for every request, and never reached.
_LIMITS = {"requests_per_minute": 10**8, "tokens_per_minute": 10**10, "max_concurrent": 10**5}


class Service(Terminal):
    """A `serve run`, whose config, log and cache are in `folder`."""

    def __init__(self, folder: Path) -> None:
        super().__init__(key=API_KEY)
        self.folder = folder
        self.grpc_port: int = free_port()


def application(name: str, args: JsonObject, builder: str = "nemoserve_ray:build_model", **more: object) -> JsonObject:
    """An entry for the `applications` of a serve config."""
    return {"name": name, "import_path": builder, "route_prefix": None, "args": args} | more


@contextlib.contextmanager
def serving(*applications: JsonObject, ingress: JsonObject | None = None, **environment: str) -> Iterator[Service]:
    """Bare `serve run` on the default config, with these applications in place of its models, and a key with limits.

    `ingress` has further keys for the ingress's application.
    """
    with tempfile.TemporaryDirectory() as scratch:
        service = Service(Path(scratch))
        config = yaml.safe_load((ROOT / "serve_config.yaml").read_text())
        config["http_options"]["port"] = service.port
        config["grpc_options"]["port"] = service.grpc_port
        config["applications"] = [config["applications"][0] | (ingress or {}), *applications]
        config_file = service.folder / "config.yaml"
        config_file.write_text(yaml.safe_dump(config))
        keys_file = service.folder / "keys.yaml"
        keys_file.write_text(yaml.safe_dump({"keys": [{"name": "benchmark", "key": API_KEY, **_LIMITS}]}))
        environment.setdefault("NEMOSERVE_KEYS_FILE", str(keys_file))
        service.start([BIN / "serve", "run", config_file], service.folder, **environment)
        try:
            yield service
        finally:
            service.interrupt()
