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
from typing import TYPE_CHECKING, Any

from nemoserve.engine.options import EngineSpec
from nemoserve.versions import require_pinned_versions

if TYPE_CHECKING:
    from nemoserve.engine.vllm_internals.server import StartedEngine

_READ_AT_START = ("LD_PRELOAD", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")
_WORKER_MODULES = {"cpu": "vllm.v1.worker.cpu_worker", "cuda": "vllm.v1.worker.gpu_worker"}

_starting_an_engine: ContextVar[bool] = ContextVar("starting_an_engine", default=False)
_offered_standby: "ContextVar[_Standby | None]" = ContextVar("offered_standby", default=None)


def start_engine(spec: EngineSpec, name: str) -> "StartedEngine":
    """It blocks, and needs no event loop. vLLM reads the environment as it loads, so set that first."""
    require_pinned_versions()
    return copy_context().run(_start_engine, spec, name)


def _start_engine(spec: EngineSpec, name: str) -> "StartedEngine":
    if spec.device == "cpu":
        os.environ.setdefault("LD_PRELOAD", _cpu_libraries())
    _let_children_skip_main()
    _starting_an_engine.set(True)
    holds_the_model = spec.options["distributed_executor_backend"] == "uni"
    standby = _Standby(_WORKER_MODULES.get(spec.device) if holds_the_model else None)
    try:
        from nemoserve.engine.vllm_internals.server import StartedEngine

        starts_its_own_way = spec.options.get("numa_bind") or spec.device == "neuron"
        if not starts_its_own_way:
            _let_vllm_take_a_standby()
            _offered_standby.set(standby)
        return StartedEngine(spec.options | {"served_model_name": name})
    finally:
        standby.dismiss()


@cache
def _let_children_skip_main() -> None:
    """A spawned process runs its parent's main script again, and NeMo's scripts have no guard against that."""
    describe = spawn.get_preparation_data

    def preparation_data(name: str) -> dict[str, Any]:
        data = describe(name)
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
    """Those that vLLM's CPU platform would preload into the core."""
    found = []
    for package, pattern in (("vllm", "libs/libtcmalloc_minimal*.so*"), ("torch", "lib/libgomp*.so*")):
        origin = getattr(find_spec(package), "origin", None) or ""
        found += glob.glob(os.path.join(glob.escape(os.path.dirname(origin)), pattern))[:1]
    return ":".join(found)


class _Standby:
    """Stands in for vLLM's multiprocessing context."""

    def __init__(self, worker_module: str | None) -> None:
        self._context = multiprocessing.get_context("spawn")
        theirs, self._orders = self._context.Pipe(duplex=False)
        self._environment = [os.environ.get(name) for name in _READ_AT_START]
        self._process = self._context.Process(target=_stand_by, args=(theirs, worker_module), name="EngineCore")
        self._process.start()
        self._called = False
        theirs.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def Process(self, *, target: Callable[..., None], name: str, kwargs: dict[str, Any]) -> Any:
        unchanged = self._environment == [os.environ.get(each) for each in _READ_AT_START]
        if self._called or not unchanged or kwargs.get("tensor_queue"):  # A queue passes only to a new process.
            return self._context.Process(target=target, name=name, kwargs=kwargs)

        def start() -> None:
            del self._process.start
            self._orders.send((dict(os.environ), target, kwargs))

        self._called, self._process.start = True, start  # type: ignore[method-assign]
        return self._process

    def dismiss(self) -> None:
        self._orders.close()
        if not self._called:
            self._process.kill()
            self._process.join()


def _stand_by(orders: Any, worker_module: str | None) -> None:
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
