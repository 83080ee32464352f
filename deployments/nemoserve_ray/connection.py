"""Join a Ray cluster from a command that does its work there, or start a local one for it."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import ray

from nemoserve.errors import ConfigError
from nemoserve_ray.hardware import require_reachable

_LOCAL_STORE_BYTES = 512 * 2**20
# Whenever a local Ray takes a core from one thread of a CPU engine, all of its threads wait.
_QUIET_LOCAL_RAY = {
    "RAY_worker_niceness": "0",
    "RAY_enable_metrics_collection": "0",  # With no dashboard, nothing reads these or the task events.
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",  # There is no other node to tell.
    "RAY_raylet_check_gc_period_milliseconds": "1000",
}


@contextmanager
def connected(address: str) -> Iterator[None]:
    require_reachable(address)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    local_options = {}
    if address == "local":
        for name, value in _QUIET_LOCAL_RAY.items():
            os.environ.setdefault(name, value)
        local_options = {"include_dashboard": False, "object_store_memory": _LOCAL_STORE_BYTES}
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **local_options)
    except (OSError, ValueError, RuntimeError) as error:
        raise ConfigError(f"Cannot reach Ray at {address}: {error}. Check --address or RAY_ADDRESS.") from None
    try:
        yield
    finally:
        ray.shutdown()
