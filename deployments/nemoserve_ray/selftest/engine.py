"""The engine under test: vLLM as every replica starts it, but with one stream that waits for its replica to be killed.

A GPU could otherwise finish so small a model's answer before any signal arrived.
"""

import asyncio
import json
import os
from pathlib import Path

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nemoserve.engine.interface import Engine
from nemoserve.engine.options import EngineSpec
from nemoserve.engine.requests.generation import current_generation
from nemoserve.engine.startup import start_vllm
from nemoserve_ray.selftest.client import text_of
from nemoserve_ray.selftest.scratch import engine_environment

HELD_REQUEST_ID = "selftest-held-stream"
HELD_AFTER_TOKENS = 8


async def start_engine_in(folder: Path, spec: EngineSpec, name: str) -> Engine:
    """Start vLLM, with all its own files in the run's folder."""
    os.environ.update(engine_environment(folder))
    engine = await start_vllm(spec, name)
    engine.app = _HoldOneStream(engine.app)
    return engine


class _HoldOneStream:
    """Middleware that stalls the stream with `HELD_REQUEST_ID` after its first tokens, unless it is a resumed one."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation = current_generation.get()
        is_resumed = generation is not None and generation.resumption
        is_held = (b"x-request-id", HELD_REQUEST_ID.encode()) in scope["headers"] and not is_resumed
        await self._app(scope, receive, _holding(send) if is_held else send)


def _holding(send: Send) -> Send:
    events = []

    async def send_then_hold(message: Message) -> None:
        await send(message)
        body = message.get("body", b"")
        if body.startswith(b"data: {"):
            events.append(json.loads(body.removeprefix(b"data: ")))
        if len(text_of(events).split()) >= HELD_AFTER_TOKENS:
            await asyncio.Event().wait()

    return send_then_hold
