"""An engine that computes nothing and emits tokens at a GPU's pace, so that what lies around it is the limit."""

import asyncio
import time

import orjson

from nemoserve.engine.requests.asgi_call import current_generation
from tests.support.fake_engine import FakeEngine

TOKENS_A_SECOND = 50  # Of each stream.
_EVENT = (
    b'data: {"id":"cmpl-0123456789abcdef0123456789abcdef","object":"text_completion","created":1700000000,"model":"m",'
    b'"choices":[{"index":0,"text":"%s","logprobs":null,"finish_reason":null,"stop_reason":null}]}\n\n'
)
_END = b'data: {"choices":[],"usage":{"completion_tokens":%d}}\n\ndata: [DONE]\n\n'


class PacedEngine(FakeEngine):
    def __init__(self):
        super().__init__()
        self.app = self._complete
        self._step = asyncio.Event()
        self._stepping = asyncio.create_task(self._keep_stepping())

    async def _keep_stepping(self):
        while True:
            await asyncio.sleep(-time.monotonic() % (1 / TOKENS_A_SECOND))
            self._step.set()
            self._step.clear()

    async def _complete(self, scope, receive, send):
        """Each token is the prompt. As in vLLM, those that come while a send waits are merged into one event."""
        body, generation = orjson.loads((await receive())["body"]), current_generation.get()
        left, text, most = asyncio.create_task(receive()), body["prompt"].encode(), body["max_tokens"]
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        start, sent = time.monotonic(), 0
        while sent < most and not left.done():
            await self._step.wait()
            if count := min(most, 1 + int((time.monotonic() - start) * TOKENS_A_SECOND)) - sent:
                generation.token_ids += range(sent, sent := sent + count)
                generation.has_text, generation.finished = True, sent == most
                await send({"type": "http.response.body", "body": _EVENT % (text * count), "more_body": True})
        await send({"type": "http.response.body", "body": _END % most})


async def start_paced(spec, name):
    return PacedEngine()


def build_model(args):
    from nemoserve_ray.applications import build_model_on

    return build_model_on(start_paced, args)
