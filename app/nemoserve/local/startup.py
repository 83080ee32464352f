"""Start an engine inside a program that is not ours, which may start several and has other work."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from nemoserve.engine.options import EngineSpec
from nemoserve.engine.vllm_internals.standby import start_engine

if TYPE_CHECKING:
    from nemoserve.engine.vllm_internals.server import StartedEngine

# A process has one environment, and an engine that starts on a GPU is charged whatever else takes memory meanwhile.
_one_at_a_time = threading.Lock()


def start_in_turn(spec: EngineSpec, name: str, environment: Mapping[str, str]) -> "StartedEngine":
    """It blocks. `environment` holds defaults for the engine's processes."""
    with _one_at_a_time, _engine_environment(environment):
        return start_engine(spec, name)


@contextmanager
def _engine_environment(defaults: Mapping[str, str]) -> Iterator[None]:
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
