"""Join a Ray cluster, or start one of our own and end every process of it afterwards."""

import ctypes
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
import ray

from nemoserve.errors import ConfigError
from nemoserve_ray.hardware import require_reachable

_LOCAL_STORE_BYTES = 512 * 2**20
_PR_SET_CHILD_SUBREAPER = 36
_EXIT_LIMIT_S = 5


@contextmanager
def joined(address: str) -> Iterator[None]:
    if "://" in address:
        raise ConfigError(f"{address} is not Ray's own address. On a node of the cluster, use `--address auto`.")
    require_reachable(address)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        yield
    finally:
        ray.shutdown()


@contextmanager
def local_ray(cpus: int) -> Iterator[None]:
    # Orphans then become our children, so that `_end_descendants` finds them.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        ray.init(
            "local",
            num_cpus=cpus,
            include_dashboard=False,
            object_store_memory=_LOCAL_STORE_BYTES,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
        yield
    finally:
        ray.shutdown()
        _end_descendants()


def _end_descendants() -> None:
    """They get a moment first, in which an engine's janitor frees its shared memory."""
    _, running = psutil.wait_procs(psutil.Process().children(recursive=True), _EXIT_LIMIT_S)
    for process in running:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(running, _EXIT_LIMIT_S)
