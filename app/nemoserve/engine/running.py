"""A running model: vLLM's engine and its OpenAI app, called without a socket."""

import json
import os
from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import Path
from typing import Protocol

import orjson
from starlette.types import ASGIApp

from nemoserve.engine.calls import Call, Frame
from nemoserve.engine.exchange import Exchange
from nemoserve.engine.options import EngineSpec
from nemoserve.engine.requests import why_not_resumable, with_stops
from nemoserve.engine.watchdog import Watched
from nemoserve.errors import ReplicaLostError


class Backend(Watched, Protocol):
    app: ASGIApp
    not_resumable: str | None
    processes: list[tuple[str | None, int]]  # Each one's Ray node (None for this one) and pid.

    async def close(self) -> None: ...


async def start_vllm(spec: EngineSpec, name: str) -> Backend:
    for key, value in spec.environment.items():
        os.environ.setdefault(key, value)
    from nemoserve.engine.vllm_internals.server import VllmServer  # It reads the environment as it loads.

    return await VllmServer.start(spec.options | {"served_model_name": name})


class RunningModel:
    def __init__(self, backend: Backend, spec: EngineSpec) -> None:
        self._backend = backend
        self._identity = spec.identity
        self._stops = _stop_strings(spec.folder)

    async def answer(self, call: Call) -> AsyncGenerator[Frame, None]:
        if call.resumption and call.resumption.engine_identity != self._identity:
            raise ReplicaLostError("the replica that took over serves other weights")
        body = orjson.loads(call.body or b"{}")
        if self._stops and "messages" in body:
            call = call._replace(body=orjson.dumps(with_stops(body, self._stops)))
        exchange = Exchange(call, self._identity, self._backend.not_resumable or why_not_resumable(body))
        async with aclosing(exchange.frames(self._backend.app)) as frames:
            async for frame in frames:
                if self._backend.dead:  # vLLM would report that to the client, as an error of the request.
                    raise ReplicaLostError("its engine died")
                yield frame


def _stop_strings(folder: Path) -> list[str]:
    """vLLM does not read these from `generation_config.json`."""
    path = folder / "generation_config.json"
    stops = json.loads(path.read_bytes()).get("stop_strings") if path.exists() else None
    return [stops] if isinstance(stops, str) else list(stops or [])
