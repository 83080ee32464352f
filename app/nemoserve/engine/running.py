"""A running model: vLLM's engine and its OpenAI app, called without a socket."""

import json
import os
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, nullcontext
from pathlib import Path
from typing import Any, Protocol

import orjson
from starlette.types import ASGIApp

from nemoserve.engine.adapter_pool import Loader
from nemoserve.engine.options import EngineSpec
from nemoserve.engine.requests.adapters import Adapted, Adapters
from nemoserve.engine.requests.asgi_call import AsgiCall
from nemoserve.engine.requests.bodies import brings_template, refuse_what_vllm_trips_over, why_not_resumable, with_stops
from nemoserve.engine.requests.pooling import POOLING_PATHS, PoolingInputs, recorded_prefixes
from nemoserve.engine.supervision.watchdog import Watched
from nemoserve.engine.vllm_internals.standby import start_engine
from nemoserve.errors import RefusedError, ReplicaLostError
from nemoserve.protocol.calls import INFERENCE_PATHS, AdapterRef, Call, EngineStats, Frame


class Backend(Watched, Loader, Protocol):
    app: ASGIApp
    routes: list[str]  # Those of `INFERENCE_PATHS` that the model has.
    has_chat_template: bool
    not_resumable: str | None
    processes: list[tuple[str | None, int]]  # Each one's Ray node (None for this one) and pid.

    @property
    def stats(self) -> EngineStats: ...

    async def loaded_adapters(self) -> int: ...

    async def close(self) -> None: ...


async def start_vllm(spec: EngineSpec, name: str) -> Backend:
    for key, value in spec.environment.items():
        os.environ.setdefault(key, value)
    return await start_engine(spec, name).serve()


class RunningModel:
    def __init__(self, backend: Backend, spec: EngineSpec) -> None:
        self._backend = backend
        self._identity = spec.identity
        self._stops = _stop_strings(spec.folder)
        self._trusts_templates = spec.trusts_templates
        self._pooling = PoolingInputs(
            recorded_prefixes(spec.folder) | spec.input_prefixes, backend.has_chat_template and not spec.pairs_texts
        )
        self._adapters = Adapters(backend, spec) if spec.options.get("enable_lora") else None

    async def free_idle_adapters(self) -> None:
        if self._adapters:
            await self._adapters.pool.free_idle()

    @asynccontextmanager
    async def holding(self, adapter: AdapterRef | None) -> AsyncIterator[None]:
        """For a caller that goes to the engine itself."""
        async with self._adapted(adapter, {}):
            yield

    async def answer(self, call: Call) -> AsyncGenerator[Frame, None]:
        if call.resumption and call.resumption.engine_identity != self._identity:
            raise ReplicaLostError("the replica that took over serves other weights")
        if call.path in INFERENCE_PATHS and call.path not in self._backend.routes:
            message = f"The model does not answer {call.path}. Its routes are: {', '.join(self._backend.routes)}."
            raise RefusedError(message, 400, "unsupported_task")
        given = orjson.loads(call.body or b"{}")
        refuse_what_vllm_trips_over(given)
        if brings_template(given) and not self._trusts_templates:
            message = "A request may bring a chat template only to a model with `engine.trust_request_chat_template`."
            raise RefusedError(message, 400, "untrusted_chat_template")
        prepared = self._pooling.prepare(given) if call.path in POOLING_PATHS else given
        async with self._adapted(call.adapter, prepared) as (body, stops, bos_id, hit):
            if call.path.endswith("/chat/completions") and (stops := self._stops if stops is None else stops):
                body = with_stops(body, stops)
            if body is not given:
                call = call._replace(body=orjson.dumps(body))
            exchange = AsgiCall(call, self._identity, self._backend.not_resumable or why_not_resumable(given), bos_id)
            async with aclosing(exchange.frames(self._backend.app)) as frames:
                async for frame in frames:
                    if self._backend.dead:  # vLLM would report that to the client, as an error of the request.
                        raise ReplicaLostError("its engine died")
                    yield _under_its_name(frame, call.adapter, hit) if call.adapter else frame

    def _adapted(self, adapter: AdapterRef | None, body: dict[str, Any]) -> AbstractAsyncContextManager[Adapted]:
        if adapter is None:
            return nullcontext(Adapted(body, None, None, hit=False))
        if self._adapters is None:
            raise ReplicaLostError("the replica still runs a config that has no adapters")
        return self._adapters.hold(adapter, body)


def _under_its_name(frame: Frame, adapter: AdapterRef, hit: bool) -> Frame:
    body = frame.body.replace(b'"model":' + orjson.dumps(adapter.version), b'"model":' + orjson.dumps(adapter.name))
    return frame._replace(head=frame.head and frame.head._replace(adapter_hit=hit), body=body)


def _stop_strings(folder: Path) -> tuple[str, ...]:
    """vLLM does not read these from `generation_config.json`."""
    path = folder / "generation_config.json"
    stops = json.loads(path.read_bytes()).get("stop_strings") if path.exists() else None
    return (stops,) if isinstance(stops, str) else tuple(stops or ())
