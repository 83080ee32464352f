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


class Service(Terminal):
    """A `serve run`, whose config, log and cache are in `folder`."""

    def __init__(self, folder: Path) -> None:
        super().__init__(key=API_KEY)
        self.folder = folder
        self.grpc_port: int = free_port()


def application(name: str, args: JsonObject, builder: str = "nemoserve_ray:build_model", **more: object) -> JsonObject:
    """An entry for the `applications` of a serve config."""
    return {"name": name, "import_path": builder, "route_prefix": None, "args": args} | more


def routed_by(router: str) -> JsonObject:
    """The keys of an application that replace nemoserve's router with the class at this import path."""
    return {"deployments": [{"name": "Replica", "request_router_config": {"request_router_class": router}}]}


@contextlib.contextmanager
def serving(*applications: JsonObject, **environment: str) -> Iterator[Service]:
    """Bare `serve run` on the default config, with these applications in place of its models, and with a key."""
    with tempfile.TemporaryDirectory() as scratch:
        service = Service(Path(scratch))
        config = yaml.safe_load((ROOT / "serve_config.yaml").read_text())
        config["http_options"]["port"] = service.port
        config["grpc_options"]["port"] = service.grpc_port
        ingress = config["applications"][0]
        config["applications"] = [ingress, *applications]
        config_file = service.folder / "config.yaml"
        config_file.write_text(yaml.safe_dump(config))
        service.start([BIN / "serve", "run", config_file], service.folder, NEMOSERVE_API_KEYS=API_KEY, **environment)
        try:
            yield service
        finally:
            service.interrupt()
