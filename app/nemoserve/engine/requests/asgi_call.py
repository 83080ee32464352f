"""One call through an ASGI app with no socket, its answer gathered into frames.

Each frame costs a hop to the ingress, so a stream's events are joined; the first text and the end never wait.
"""

import asyncio
import re
from collections.abc import AsyncGenerator
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message

from nemoserve.errors import ReplicaLostError
from nemoserve.protocol.calls import Call, Frame, ResponseHead

JOIN_INTERVAL_S = 0.05
MAX_HELD_BYTES = 32 * 2**10  # Beyond this the handler waits for a slow client, and vLLM merges what comes meanwhile.
CREATED = re.compile(rb'"created":\d+')


@dataclass
class Generation:
    """What the engine tells the exchange, below the HTTP handlers.

    A handler sends the events for an engine output before it next yields to the event loop. So whenever the exchange
    runs, `token_ids` and the bytes that it holds account for the same tokens.
    """

    resume_from: list[int] | None = None
    not_resumable: str | None = None
    bos_id: int | None = None  # To put before the prompt.
    token_ids: list[int] = field(default_factory=list)  # Not yet in a frame.
    started: bool = False
    has_text: bool = False
    finished: bool = False
    lost: bool = False


current_generation: ContextVar[Generation | None] = ContextVar("current_generation", default=None)
_running: set[asyncio.Task[None]] = set()  # The event loop holds tasks weakly, and one outlives a client that left.


def join_interval_s() -> float:
    """Longer with many streams, whose frames would otherwise take all of this process and of an ingress."""
    return JOIN_INTERVAL_S * (1 if len(_running) < 32 else 2 if len(_running) < 256 else 5)


class AsgiCall:
    def __init__(self, call: Call, engine_identity: str, not_resumable: str | None, bos_id: int | None = None) -> None:
        self._call = call
        self._engine_identity = engine_identity
        self._generation = Generation(call.resumption and call.resumption.token_ids, not_resumable, bos_id)
        self._loop = asyncio.get_running_loop()
        self._body_taken = False
        self._client_left = asyncio.Event()
        self._status, self._content_type = 500, b""
        self._more: tuple[tuple[bytes, bytes], ...] = ()
        self._chunks: list[bytes] = []
        self._held_bytes = 0
        self._has_room = asyncio.Event()
        self._complete = False
        self._due = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._next_frame_at = 0.0
        # vLLM opens a chat with an event for the role, which the client has had.
        self._skip_event = call.resumption is not None and call.path.endswith("/chat/completions")

    async def frames(self, app: ASGIApp) -> AsyncGenerator[Frame, None]:
        context = copy_context()
        context.run(current_generation.set, self._generation)
        task = asyncio.create_task(self._run(app), context=context)
        _running.add(task)
        task.add_done_callback(_running.discard)
        first, last = True, False
        try:
            while not last:
                await self._due.wait()
                if self._generation.lost:
                    raise ReplicaLostError("its engine stopped")
                if task.done() and not self._complete:
                    raise ReplicaLostError("its answer was cut short") from task.exception()
                if self._generation.finished and not self._generation.not_resumable and not self._complete:
                    self._due.clear()  # A finish reason goes with the end mark: after it, nothing is left to resume.
                    continue
                frame = self._take_frame(first)
                first, last = False, frame.last
                yield frame
        finally:
            self._client_left.set()  # vLLM aborts the request when it hears of this.
            self._has_room.set()
            if self._timer:
                self._timer.cancel()

    def _take_frame(self, first: bool) -> Frame:
        generation = self._generation
        body = b"".join(self._chunks)
        if self._call.resumption:
            body = CREATED.sub(self._call.resumption.created, body)
        head = ResponseHead(
            self._status, self._content_type, self._engine_identity, generation.not_resumable, None, self._more
        )
        frame = Frame(head if first else None, body, generation.token_ids, self._complete)
        self._chunks, generation.token_ids, self._held_bytes = [], [], 0
        self._has_room.set()
        self._due.clear()
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if generation.has_text:
            self._next_frame_at = self._loop.time() + join_interval_s()
        return frame

    async def _run(self, app: ASGIApp) -> None:
        call = self._call
        scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},  # From 2.4, Starlette stops listening for a disconnect.
            "http_version": "1.1",
            "method": call.method,
            "scheme": "http",
            "path": call.path,
            "query_string": b"",
            "headers": [(b"content-type", b"application/json"), (b"x-request-id", call.request_id.encode("latin-1"))],
        }
        try:
            await app(scope, self._receive, self._send)
        finally:
            self._due.set()

    async def _receive(self) -> Message:
        if not self._body_taken:
            self._body_taken = True
            return {"type": "http.request", "body": self._call.body}
        await self._client_left.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status = message["status"]
            self._content_type = dict(message["headers"]).get(b"content-type", b"application/json")
            self._more = tuple(each for each in message["headers"] if each[0] == b"metadata")  # Of raw embeddings.
            return
        body = message.get("body", b"")
        if not (self._skip_event and b'"role":' in body):
            self._chunks.append(body)
            self._held_bytes += len(body)
        self._skip_event = False
        self._complete = not message.get("more_body", False)
        if self._complete:
            self._due.set()
        elif not self._content_type.startswith(b"text/event-stream"):
            return
        elif self._loop.time() >= self._next_frame_at:
            self._due.set()
        elif self._timer is None:
            self._timer = self._loop.call_at(self._next_frame_at, self._due.set)
        if self._held_bytes > MAX_HELD_BYTES and not (self._generation.finished or self._client_left.is_set()):
            self._has_room.clear()
            self._due.set()
            await self._has_room.wait()
