"""What the benchmarks share: the service, vLLM set up exactly as nemoserve sets it up, and text to send."""

import contextlib
import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import psutil
import yaml

from benchmarks.load import KEY
from nemoserve.config import ModelArgs
from nemoserve.engine.devices import resolve_device
from nemoserve.engine.model_folder import prepare_folder
from nemoserve.engine.options import engine_spec
from nemoserve.engine.sizing.model_shape import ModelShape
from tests.support.ray_cluster import BIN, Terminal, free_port
from tests.support.references import ROOT, ZARR

TINY = {"checkpoint": str(ZARR.path), "dtype": "float32"}
SMOL = {"checkpoint": "HuggingFaceTB/SmolLM2-135M-Instruct", "dtype": "float32", "max_model_len": 1024}
WORDS = (
    "the a of to and in is it list class value name returns function model time year water house small first".split()
)


def words(chance, count):
    return " ".join(chance.choices(WORDS, k=count))


def spec_like_ours(args):
    """What a replica of this model would start vLLM with."""
    model = ModelArgs(**args)
    folder, device = prepare_folder(model).folder, resolve_device(model)
    spec = engine_spec(model, device, folder, ModelShape.from_folder(folder), stage_bundles=None)
    threads = {"OMP_NUM_THREADS": str(max(1, int(model.cpus_per_worker)))} if device == "cpu" else {}
    return replace(spec, environment=spec.environment | threads)


def engine_like_ours(args, name):
    """The same as command-line flags, less our hooks, and a whole environment."""
    spec, flags = spec_like_ours(args), []
    for key, value in (spec.options | {"served_model_name": name}).items():
        flag = key.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        elif key != "worker_extension_cls":
            each = value if isinstance(value, list) else [value]
            flags += [f"--{flag}", *(word if isinstance(word, str) else json.dumps(word) for word in each)]
    return flags, spec.environment | dict(os.environ)


@contextlib.contextmanager
def vllms_own_server(args, log):
    """Yields its URL as soon as it is started, which is long before it listens."""
    (flags, environment), port = engine_like_ours(args, "m"), free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry", *flags]
    command += ["--host=127.0.0.1", f"--port={port}", f"--api-key={KEY}"]
    with open(log, "wb") as file:
        process = psutil.Popen(command, env=environment, stdout=file, stderr=file)
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        family = [process, *process.children(recursive=True)]
        process.terminate()
        for each in psutil.wait_procs(family, timeout=20)[1]:
            each.kill()


def application(name, args, builder="nemoserve_ray:build_model", **more):
    return {"name": name, "import_path": builder, "route_prefix": None, "args": args} | more


def routed_by(router):
    return {"deployments": [{"name": "Replica", "request_router_config": {"request_router_class": router}}]}


@contextlib.contextmanager
def serving(*applications, **environment):
    """Bare `serve run` on the default config, with these applications in place of its models, and with a key."""
    service, config = Terminal(key=KEY), yaml.safe_load((ROOT / "serve_config.yaml").read_text())
    config["http_options"]["port"] = service.port
    config["grpc_options"]["port"] = service.grpc_port = free_port()
    config["applications"][1:] = applications
    with tempfile.TemporaryDirectory() as name:
        service.folder = folder = Path(name)
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        service.start([BIN / "serve", "run", folder / "config.yaml"], folder, NEMOSERVE_API_KEYS=KEY, **environment)
        try:
            yield service
        finally:
            service.interrupt()


def cpu_seconds(processes):
    seconds = 0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:2])
    return seconds


def resident_mb(processes):
    """With their descendants."""
    family = {each for process in processes for each in (process, *process.children(recursive=True))}
    return sum(each.memory_info().rss for each in family) / 1e6
