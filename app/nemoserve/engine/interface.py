"""What the rest of nemoserve needs of an engine. `VllmServer` is the real one; tests and benchmarks have others."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple, Protocol

from starlette.types import ASGIApp

from nemoserve.engine.adapter_pool import AdapterLoader
from nemoserve.engine.options import EngineSpec
from nemoserve.engine.supervision.watchdog import WatchedEngine
from nemoserve.protocol.calls import EngineStats
from nemoserve.protocol.prefill import Prompt


class EngineProcess(NamedTuple):
    """The engine core, or one of the workers."""

    node_id: str | None  # Ray's id of its node, or None for this node.
    pid: int


class Engine(WatchedEngine, AdapterLoader, Protocol):
    """A running engine, with the OpenAI-compatible app that answers its requests."""

    app: ASGIApp
    routes: list[str]  # Those of `INFERENCE_PATHS` that this model answers.
    has_chat_template: bool
    not_resumable: str | None  # Why none of its streams can go on at another replica, if that is so.
    processes: list[EngineProcess]

    @property
    def stats(self) -> EngineStats: ...

    async def loaded_adapters(self) -> int: ...

    async def swap_weights(self, folder: Path) -> None:
        """Load those of a model that differs in nothing else. After an error the engine is of no more use."""

    async def answers_finitely(self) -> bool:
        """Whether a short prompt gives only finite numbers."""

    async def prefill(self, prompt: Prompt, adapter_version: str | None, request_id: str) -> bytes:
        """Compute a prompt's blocks for a decoder, and say where they are."""

    async def release_blocks(self, request_id: str) -> None: ...

    async def close(self) -> None: ...


# Starts an engine, which serves its model under the name given.
EngineStarter = Callable[[EngineSpec, str], Awaitable[Engine]]
