"""Run a batch on Ray, one model after another, so that each has all the devices."""

import logging
import os
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any

import ray
from tqdm import tqdm

from nemoserve.batch.journal import Journal
from nemoserve.batch.models import BatchModel, prepare_batch_model
from nemoserve.config import ModelArgs
from nemoserve.engine.model_folder import lease_from_cache
from nemoserve.engine.running import start_vllm
from nemoserve.errors import ConfigError, EngineError, NemoserveError, did_you_mean
from nemoserve.protocol.calls import AdapterRef
from nemoserve_ray.batch.pipeline import answers_of
from nemoserve_ray.hardware import require_reachable
from nemoserve_ray.model.placement import ON_THE_HEAD
from nemoserve_ray.model.supervised_engine import StartBackend

_LOCAL_STORE_BYTES = 512 * 2**20
# Whenever a local Ray takes a core from one thread of a CPU engine, all of its threads wait.
_QUIET_LOCAL_RAY = {
    "RAY_worker_niceness": "0",
    "RAY_enable_metrics_collection": "0",  # With no dashboard, nothing reads these or the task events.
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",  # There is no other node to tell.
    "RAY_raylet_check_gc_period_milliseconds": "1000",
}


def run_job(
    journal: Journal, configured: Mapping[str, ModelArgs], address: str | None, start_backend: StartBackend = start_vllm
) -> None:
    index, names = journal.index, journal.index.names()
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    with ExitStack() as cleanup:
        used = {model: args for model, args in configured.items() if any(model == each for each, _ in names)}
        if used:
            _connect(address)
            cleanup.callback(ray.shutdown)
        models = {
            model: _prepare(model, args, {adapter for each, adapter in names if each == model} - {None})
            for model, args in used.items()
        }
        for model in models.values():  # A model may wait hours for its turn, and must not be pruned meanwhile.
            adapters = [each for each in model.adapters.values() if isinstance(each, AdapterRef)]
            cleanup.enter_context(lease_from_cache(model.args, model.folder, adapters))
        journal.require_same_models(
            {_joined(*name): models[name[0]].fingerprint_of(name[1]) if name[0] in models else "" for name in names},
            {_joined(*name): done for name, (_, done) in names.items()},
        )
        counts, interval_s = (index.count("lines"), index.count("records")), 0.1 if sys.stderr.isatty() else 5
        bar = cleanup.enter_context(tqdm(total=counts[0], initial=counts[1], unit="line", mininterval=interval_s))
        for model in models.values():
            if count := sum(pending for (each, _), (pending, _) in names.items() if each == model.name):
                started_at, running_s = time.monotonic(), 0.0
                with closing(answers_of(model, index.path, count, address == "local", start_backend)) as answers:
                    for answered in answers:
                        journal.append(b"".join(answered.records))
                        bar.update(len(answered.records))
                        running_s, ended_at = max(running_s, answered.running_s), time.monotonic()
                start_up_s = ended_at - started_at - running_s
                bar.write(f"{model.name}: {count:,} lines in {running_s:.1f} s, after {start_up_s:.1f} s of start-up")
        journal.read_records()
        for line in index.pending():
            if line.problem is None and line.model in models:
                raise EngineError(f"Line {line.number} got no answer. The same command goes on from here.")
            known = f"The models are: {', '.join(configured) or 'none'}.{did_you_mean(line.model[:200], configured)}"
            unknown = "model_not_found", f"The model {line.model[:200]!r} does not exist. {known}"
            journal.append(line.refused(*(("invalid_line", line.problem) if line.problem else unknown)))
            bar.update()


def _joined(model: str, adapter: str | None) -> str:
    return model if adapter is None else f"{model}:{adapter}"


def _connect(address: str) -> None:
    require_reachable(address)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    for name, value in _QUIET_LOCAL_RAY.items() if address == "local" else ():
        os.environ.setdefault(name, value)
    local = {"include_dashboard": False, "object_store_memory": _LOCAL_STORE_BYTES} if address == "local" else {}
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **local)
    except (OSError, ValueError, RuntimeError) as error:
        raise ConfigError(f"Cannot reach Ray at {address}: {error}. Check --address or RAY_ADDRESS.") from None


def _prepare(name: str, args: ModelArgs, adapters: set[Any]) -> BatchModel:
    """Where the service converts too, and before any device is reserved."""
    try:
        model: BatchModel = ray.get(ray.remote(**ON_THE_HEAD)(prepare_batch_model).remote(name, args, adapters))
    except NemoserveError as error:
        raise NemoserveError(f"{name}: {getattr(error, 'cause', error)}") from None
    return model
