"""What the benchmarks share: vLLM set up exactly as nemoserve sets it up, and text to send."""

import json
import os

from nemoserve.config import ModelArgs
from nemoserve.engine.devices import resolve_device
from nemoserve.engine.options import engine_spec
from nemoserve.engine.preparation import prepare_folder
from nemoserve.engine.shapes import ModelShape

WORDS = (
    "the a of to and in is it list class value name returns function model time year water house small first".split()
)


def words(chance, count):
    return " ".join(chance.choices(WORDS, k=count))


def spec_like_ours(args):
    """The options and the environment that a replica of this model would start vLLM with, less its hooks."""
    model = ModelArgs(**args)
    folder, device = prepare_folder(model).folder, resolve_device(model)
    spec = engine_spec(model, device, folder, ModelShape.from_folder(folder), stage_bundles=None)
    threads = {"OMP_NUM_THREADS": str(max(1, int(model.cpus_per_worker)))} if device == "cpu" else {}
    return {
        key: value for key, value in spec.options.items() if key != "worker_extension_cls"
    }, spec.environment | threads


def engine_like_ours(args, name):
    """The same as command-line flags, and a whole environment."""
    options, environment = spec_like_ours(args)
    flags = []
    for key, value in (options | {"served_model_name": name}).items():
        flag = key.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            flags.append(f"--{flag}={value if isinstance(value, str) else json.dumps(value)}")
    return flags, environment | dict(os.environ)
