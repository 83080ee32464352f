"""An engine that computes nothing and emits tokens at a GPU's pace, so that what lies around it is the limit."""

import asyncio
import time
from typing import TYPE_CHECKING

import orjson
from starlette.types import Receive, Scope, Send

from nemoserve.engine.options import EngineSpec
from nemoserve.engine.requests.generation import current_generation
from nemoserve.json_types import JsonObject
from tests.support.fake_engine import FakeEngine

if TYPE_CHECKING:
    from ray.serve import Application

TOKENS_A_SECOND = 50  # Of each stream.
_STEP_S = 1 / TOKENS_A_SECOND
_EVENT = (
    b'data: {"id":"cmpl-0123456789abcdef0123456789abcdef","object":"text_completion","created":1700000000,"model":"m",'
    b'"choices":[{"index":0,"text":"%s","logprobs":null,"finish_reason":null,"stop_reason":null}]}\n\n'
)
_END = b'data: {"choices":[],"usage":{"completion_tokens":%d}}\n\ndata: [DONE]\n\n'


class PacedEngine(FakeEngine):
    """All streams get their tokens at the same moments, as they do from a batch on a GPU."""

    def __init__(self) -> None:
        super().__init__()
        self.app = self._complete  # type: ignore[assignment]  # Any ASGI app will do.
        self._step = asyncio.Event()
        self._stepping = asyncio.create_task(self._keep_stepping())

    async def _keep_stepping(self) -> None:
        while True:
            until_next_step_s = -time.monotonic() % _STEP_S
            await asyncio.sleep(until_next_step_s)
            self._step.set()
            self._step.clear()

    async def _complete(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Each token is the prompt. As in vLLM, those that come while a send waits are merged into one event."""
        request = await receive()
        body = orjson.loads(request["body"])
        token_text, max_tokens = body["prompt"].encode(), body["max_tokens"]
        generation = current_generation.get()
        assert generation is not None, "only nemoserve calls this app"
        disconnect = asyncio.ensure_future(receive())
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        start = time.monotonic()
        sent = 0
        while sent < max_tokens and not disconnect.done():
            await self._step.wait()
            due = min(max_tokens, 1 + int((time.monotonic() - start) * TOKENS_A_SECOND))
            if due > sent:
                event = _EVENT % (token_text * (due - sent))
                generation.record_streamed(range(sent, due))
                generation.has_text = True
                generation.finished = due == max_tokens
                sent = due
                await send({"type": "http.response.body", "body": event, "more_body": True})
        await send({"type": "http.response.body", "body": _END % max_tokens})


async def start_paced(spec: EngineSpec, name: str) -> PacedEngine:
    return PacedEngine()


def build_model(args: JsonObject) -> "Application":
    """Stands for `nemoserve_ray:build_model` in a serve config."""
    from nemoserve_ray.applications import build_model_on

    return build_model_on(start_paced, args)  # type: ignore[arg-type]  # It has no statistics and no adapters.
