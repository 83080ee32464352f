"""vLLM on its own, set up exactly as nemoserve sets it up, so that a comparison shows only what nemoserve adds."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import psutil

from benchmarks.load import API_KEY
from benchmarks.processes import with_descendants
from nemoserve.config import ModelArgs
from nemoserve.engine.devices import resolve_device
from nemoserve.engine.model_folder import prepare_folder
from nemoserve.engine.options import EngineSpec, engine_spec
from nemoserve.engine.sizing.model_shape import ModelShape
from nemoserve.json_types import JsonObject
from tests.support.ray_cluster import free_port


def spec_like_ours(args: JsonObject) -> EngineSpec:
    """What a replica of this model would start vLLM with."""
    model = ModelArgs(**args)
    folder = prepare_folder(model).folder
    device = resolve_device(model)
    spec = engine_spec(model, device, folder, ModelShape.from_folder(folder), stage_bundles=None)
    if device != "cpu":
        return spec
    threads = max(1, int(model.cpus_per_worker))
    return replace(spec, environment=spec.environment | {"OMP_NUM_THREADS": str(threads)})


def engine_like_ours(args: JsonObject, name: str) -> tuple[list[str], dict[str, str]]:
    """The same as command-line flags, less our hooks, and a whole environment."""
    spec = spec_like_ours(args)
    options = spec.options | {"served_model_name": name}
    options.pop("worker_extension_cls", None)
    flags = [word for option, value in options.items() for word in _as_flag(option, value)]
    return flags, spec.environment | dict(os.environ)


def _as_flag(option: str, value: object) -> list[str]:
    flag = option.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    items = value if isinstance(value, list) else [value]
    return [f"--{flag}", *(item if isinstance(item, str) else json.dumps(item) for item in items)]


@contextlib.contextmanager
def vllms_own_server(args: JsonObject, log: Path) -> Iterator[str]:
    """Yields its URL as soon as it is started, which is long before it listens."""
    flags, environment = engine_like_ours(args, "m")
    port = free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry", *flags]
    command += ["--host=127.0.0.1", f"--port={port}", f"--api-key={API_KEY}"]
    with open(log, "wb") as file:
        process = psutil.Popen(command, env=environment, stdout=file, stderr=file)
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        family = with_descendants(process)
        process.terminate()
        _, survivors = psutil.wait_procs(family, timeout=20)
        for survivor in survivors:
            survivor.kill()
