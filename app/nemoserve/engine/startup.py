"""Start vLLM, either in a process that exists to run it or inside a user's own program."""

import asyncio
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from nemoserve.engine.interface import Engine
from nemoserve.engine.options import EngineSpec
from nemoserve.engine.vllm_internals.standby import launch_engine

if TYPE_CHECKING:
    from nemoserve.engine.vllm_internals.server import VllmServer

# A process has one environment, and an engine that starts on a GPU is charged whatever else takes memory meanwhile.
_one_start_at_a_time = threading.Lock()


async def start_vllm(spec: EngineSpec, name: str) -> Engine:
    """Start the only engine of this process. That blocks the event loop, and changes the environment for good."""
    for variable, value in spec.environment.items():
        os.environ.setdefault(variable, value)
    server = launch_engine(spec, name)
    await server.start_app()
    return server


async def start_vllm_in_users_program(spec: EngineSpec, name: str, environment: Mapping[str, str]) -> "VllmServer":
    """Start an engine in a program that has other work, and may start more engines.

    `environment` holds defaults for the engine's processes. The caller's event loop goes on meanwhile.
    """
    server = await asyncio.to_thread(_launch_in_turn, spec, name, environment)
    await server.start_app()
    return server


def _launch_in_turn(spec: EngineSpec, name: str, environment: Mapping[str, str]) -> "VllmServer":
    with _one_start_at_a_time, _temporary_environment(environment):
        return launch_engine(spec, name)


@contextmanager
def _temporary_environment(defaults: Mapping[str, str]) -> Iterator[None]:
    """vLLM takes these settings only from the environment, and writes more there for its children.

    Left in place they would reach the next engine, and whatever else the program starts.
    """
    before = os.environ.copy()
    os.environ.update({name: value for name, value in defaults.items() if name not in before})
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
