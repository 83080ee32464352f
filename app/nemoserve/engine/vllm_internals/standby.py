"""Start the engine core's process first, so that it imports vLLM while this process does, and not afterwards.

vLLM offers a fork server for this, but its CPU build and its start inside Ray both switch that off. So two functions
are wrapped, once and for good. Each wrapper acts only in a thread that is starting an engine of ours.
"""

import glob
import multiprocessing
import os
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from multiprocessing import spawn
from multiprocessing.connection import Connection
from multiprocessing.context import SpawnProcess
from typing import TYPE_CHECKING

from nemoserve.engine.options import EngineSpec
from nemoserve.versions import require_pinned_versions

if TYPE_CHECKING:
    from nemoserve.engine.vllm_internals.server import VllmServer

# A process reads these only as it starts, so a standby is of no use once one of them has changed.
_READ_AT_START = ("LD_PRELOAD", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")
_WORKER_MODULES = {"cpu": "vllm.v1.worker.cpu_worker", "cuda": "vllm.v1.worker.gpu_worker"}

_starting_an_engine: ContextVar[bool] = ContextVar("starting_an_engine", default=False)
_offered_standby: "ContextVar[_Standby | None]" = ContextVar("offered_standby", default=None)


def launch_engine(spec: EngineSpec, name: str) -> "VllmServer":
    """Start vLLM's processes and load the model. This blocks, and needs no event loop.

    vLLM reads the environment as it is imported, so the caller sets that first.
    """
    require_pinned_versions()
    return copy_context().run(_launch_engine, spec, name)


def _launch_engine(spec: EngineSpec, name: str) -> "VllmServer":
    if spec.device == "cpu":
        os.environ.setdefault("LD_PRELOAD", _cpu_libraries())
    _let_children_skip_main()
    _starting_an_engine.set(True)
    core_holds_the_model = spec.options["distributed_executor_backend"] == "uni"
    standby = _Standby(_WORKER_MODULES.get(spec.device) if core_holds_the_model else None)
    try:
        from nemoserve.engine.vllm_internals.server import VllmServer

        starts_its_own_way = spec.options.get("numa_bind") or spec.device == "neuron"
        if not starts_its_own_way:
            _let_vllm_take_a_standby()
            _offered_standby.set(standby)
        return VllmServer(spec.options | {"served_model_name": name}, trusts_embeddings=spec.trusts_embeddings)
    finally:
        standby.dismiss()


@cache
def _let_children_skip_main() -> None:
    """A spawned process runs its parent's main script again, and NeMo's scripts have no guard against that."""
    usual_preparation_data = spawn.get_preparation_data

    def preparation_data(name: str) -> dict[str, object]:
        data = usual_preparation_data(name)
        if _starting_an_engine.get():
            return {key: value for key, value in data.items() if not key.startswith("init_main_")}
        return data

    spawn.get_preparation_data = preparation_data


@cache
def _let_vllm_take_a_standby() -> None:
    from vllm.v1.engine import utils

    usual_context = utils.get_mp_context
    utils.get_mp_context = lambda: _offered_standby.get() or usual_context()


def _cpu_libraries() -> str:
    """The libraries that vLLM's CPU platform would preload into the core, as a value for LD_PRELOAD."""
    found = []
    for package, pattern in (("vllm", "libs/libtcmalloc_minimal*.so*"), ("torch", "lib/libgomp*.so*")):
        origin = getattr(find_spec(package), "origin", None) or ""
        found += glob.glob(os.path.join(glob.escape(os.path.dirname(origin)), pattern))[:1]
    return ":".join(found)


class _Standby:
    """A process that waits to become the engine core. To vLLM, this object is its multiprocessing context."""

    def __init__(self, worker_module: str | None) -> None:
        self._context = multiprocessing.get_context("spawn")
        receiving_end, self._orders = self._context.Pipe(duplex=False)
        self._environment = _environment_read_at_start()
        self._process = self._context.Process(target=_stand_by, args=(receiving_end, worker_module), name="EngineCore")
        self._process.start()
        self._taken = False
        receiving_end.close()

    def __getattr__(self, name: str) -> object:
        return getattr(self._context, name)

    def Process(self, *, target: Callable[..., None], name: str, kwargs: dict[str, object]) -> SpawnProcess:
        """Give vLLM the waiting process if it will do, and else a new one."""
        environment_changed = self._environment != _environment_read_at_start()
        needs_a_queue = bool(kwargs.get("tensor_queue"))  # A queue can be passed only to a new process.
        if self._taken or environment_changed or needs_a_queue:
            return self._context.Process(target=target, name=name, kwargs=kwargs)

        def send_orders_instead_of_starting() -> None:
            del self._process.start
            self._orders.send((dict(os.environ), target, kwargs))

        self._taken = True
        self._process.start = send_orders_instead_of_starting  # type: ignore[method-assign]
        return self._process

    def dismiss(self) -> None:
        """End the process, unless vLLM has taken it."""
        self._orders.close()
        if not self._taken:
            self._process.kill()
            self._process.join()


def _environment_read_at_start() -> list[str | None]:
    return [os.environ.get(name) for name in _READ_AT_START]


def _stand_by(orders: Connection, worker_module: str | None) -> None:
    """Runs in the standby process: import vLLM, then wait to be told what to run."""
    from setproctitle import getproctitle

    getproctitle()  # It finds room for a title only while the first variable is untouched, and vLLM rewrites several.
    from vllm.plugins import load_general_plugins

    import_module("vllm.v1.engine.core")
    load_general_plugins()
    if worker_module:
        import_module(worker_module)
    with orders:
        environment, target, kwargs = orders.recv()
    os.environ.update(environment)
    target(**kwargs)
