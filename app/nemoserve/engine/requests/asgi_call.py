"""Passes one request through vLLM's ASGI app, with no socket, and gathers the answer into frames.

A frame is a piece of the response together with the tokens that it accounts for. Each frame costs a hop to the
ingress, so several events of a stream are joined into one. The first text and the end are never delayed.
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
_MANY_CALLS = 32
_VERY_MANY_CALLS = 256
# Beyond this the handler waits for a slow client, and vLLM merges the outputs that come meanwhile.
MAX_BUFFERED_BYTES = 32 * 2**10
CREATED = re.compile(rb'"created":\d+')  # An event's timestamp, which a resumed stream must keep.


@dataclass
class Generation:
    """What an `AsgiCall` and the engine tell each other about one request, past the HTTP handlers between them.

    A handler sends the events for an engine output before it next yields to the event loop. So whenever the `AsgiCall`
    runs, `token_ids` and the bytes that it has buffered account for the same tokens.
    """

    resume_from: list[int] | None = None  # The tokens that the client has had from another replica.
    not_resumable: str | None = None  # Why another replica could not continue this answer.
    bos_id: int | None = None  # To put before the prompt.
    token_ids: list[int] = field(default_factory=list)  # Generated, and not yet in a frame.
    started: bool = False
    has_text: bool = False
    finished: bool = False
    lost: bool = False  # Whether the engine aborted the request, as it does when it shuts down.


current_generation: ContextVar[Generation | None] = ContextVar("current_generation", default=None)
# The handlers' tasks. The event loop holds tasks weakly, and a handler outlives a client that left.
_handler_tasks: set[asyncio.Task[None]] = set()


def join_interval_s() -> float:
    """Returns how long a stream's events are gathered for one frame.

    That is longer with many streams, whose frames would otherwise take all the time of this process and of an ingress.
    """
    if len(_handler_tasks) < _MANY_CALLS:
        return JOIN_INTERVAL_S
    if len(_handler_tasks) < _VERY_MANY_CALLS:
        return 2 * JOIN_INTERVAL_S
    return 5 * JOIN_INTERVAL_S


class AsgiCall:
    """Plays the HTTP server's part for one request: the app's handler runs in a task, and `frames` reads its answer."""

    def __init__(self, call: Call, engine_identity: str, not_resumable: str | None, bos_id: int | None = None) -> None:
        self._call = call
        self._engine_identity = engine_identity
        resume_from = call.resumption.token_ids if call.resumption else None
        self._generation = Generation(resume_from, not_resumable, bos_id)
        self._loop = asyncio.get_running_loop()

        self._request_body_was_read = False
        self._client_left = asyncio.Event()

        self._status = 500
        self._content_type = b""
        self._extra_headers: tuple[tuple[bytes, bytes], ...] = ()
        self._response_is_complete = False
        # vLLM opens a chat with an event for the role, which the client of a resumed stream has had.
        self._skip_role_event = call.resumption is not None and call.path.endswith("/chat/completions")

        self._buffer: list[bytes] = []
        self._buffered_bytes = 0
        self._buffer_has_room = asyncio.Event()

        self._frame_is_due = asyncio.Event()
        self._frame_timer: asyncio.TimerHandle | None = None
        self._next_frame_at = 0.0

    async def frames(self, app: ASGIApp) -> AsyncGenerator[Frame, None]:
        """Yields the app's answer. Closing this generator aborts the request."""
        handler = self._start_handler(app)
        is_first = True
        try:
            while True:
                await self._frame_is_due.wait()
                if self._generation.lost:
                    raise ReplicaLostError("its engine stopped")
                if not self._response_is_complete:
                    if handler.done():
                        raise ReplicaLostError("its answer was cut short") from handler.exception()
                    if self._generation.finished and not self._generation.not_resumable:
                        # The finish reason waits for the end mark, since after it nothing is left to resume.
                        self._frame_is_due.clear()
                        continue
                frame = self._take_frame(is_first)
                is_first = False
                yield frame
                if frame.last:
                    return
        finally:
            self._client_left.set()  # vLLM aborts the request when it hears of this.
            self._buffer_has_room.set()
            if self._frame_timer:
                self._frame_timer.cancel()

    def _start_handler(self, app: ASGIApp) -> asyncio.Task[None]:
        context = copy_context()
        context.run(current_generation.set, self._generation)
        handler = asyncio.create_task(self._run_app(app), context=context)
        _handler_tasks.add(handler)
        handler.add_done_callback(_handler_tasks.discard)
        return handler

    def _take_frame(self, is_first: bool) -> Frame:
        """Empties the buffer into a frame, and sets the earliest time for the next one."""
        body = b"".join(self._buffer)
        if self._call.resumption:
            body = CREATED.sub(self._call.resumption.created, body)
        head = self._response_head() if is_first else None
        frame = Frame(head, body, self._generation.token_ids, self._response_is_complete)

        self._generation.token_ids = []
        self._buffer = []
        self._buffered_bytes = 0
        self._buffer_has_room.set()

        self._frame_is_due.clear()
        if self._frame_timer:
            self._frame_timer.cancel()
            self._frame_timer = None
        if self._generation.has_text:
            self._next_frame_at = self._loop.time() + join_interval_s()
        return frame

    def _response_head(self) -> ResponseHead:
        return ResponseHead(
            self._status,
            self._content_type,
            self._engine_identity,
            self._generation.not_resumable,
            more_headers=self._extra_headers,
        )

    async def _run_app(self, app: ASGIApp) -> None:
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
            self._frame_is_due.set()

    async def _receive(self) -> Message:
        if not self._request_body_was_read:
            self._request_body_was_read = True
            return {"type": "http.request", "body": self._call.body}
        await self._client_left.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start_response(message)
            return
        body = message.get("body", b"")
        if not (self._skip_role_event and b'"role":' in body):
            self._buffer.append(body)
            self._buffered_bytes += len(body)
        self._skip_role_event = False
        self._response_is_complete = not message.get("more_body", False)

        if self._response_is_complete:
            self._frame_is_due.set()
        elif not self._content_type.startswith(b"text/event-stream"):
            return  # An answer that is not a stream goes in one frame.
        elif self._loop.time() >= self._next_frame_at:
            self._frame_is_due.set()
        elif self._frame_timer is None:
            self._frame_timer = self._loop.call_at(self._next_frame_at, self._frame_is_due.set)

        if self._buffered_bytes > MAX_BUFFERED_BYTES:
            await self._wait_for_client()

    def _start_response(self, message: Message) -> None:
        headers = message["headers"]
        self._status = message["status"]
        self._content_type = dict(headers).get(b"content-type", b"application/json")
        # Embeddings that are sent as raw bytes are described in this header.
        self._extra_headers = tuple(header for header in headers if header[0] == b"metadata")

    async def _wait_for_client(self) -> None:
        """Pauses the handler until the full buffer has been taken."""
        if self._generation.finished or self._client_left.is_set():
            return
        self._buffer_has_room.clear()
        self._frame_is_due.set()
        await self._buffer_has_room.wait()
