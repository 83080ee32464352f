"""Passes one request through vLLM's ASGI app, with no socket, and gathers the answer into frames.

A frame is a piece of the response together with the tokens that it accounts for. Each frame costs the ingress a
write to its client, so a busy engine joins several events of a stream into one. The first text and the end never wait.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextvars import copy_context

from starlette.types import ASGIApp, Message

from nemoserve.engine.requests.event_ledger import EventLedger, count_events
from nemoserve.engine.requests.generation import Generation, current_generation
from nemoserve.errors import ReplicaLostError
from nemoserve.protocol.calls import Call, Frame, ResponseHead

JOIN_INTERVAL_S = 0.045
MANY_CALLS = 16  # With fewer, nothing is joined.
# Beyond this the handler waits for a slow client, and vLLM merges the outputs that come meanwhile.
MAX_BUFFERED_BYTES = 32 * 2**10
_USAGE_REPORT_INTERVAL_S = 0.5  # While the client has had nothing, so that one who leaves is charged all the same.

# The handlers' tasks. The event loop holds tasks weakly, and a handler outlives a client that left.
_handler_tasks: set[asyncio.Task[None]] = set()


def join_interval_s() -> float:
    """Returns how long a stream's events are gathered for one frame."""
    return JOIN_INTERVAL_S if len(_handler_tasks) >= MANY_CALLS else 0


class AsgiCall:
    """Plays the HTTP server's part for one request: the app's handler runs in a task, and `frames` reads its answer."""

    def __init__(self, call: Call, engine_identity: str, generation: Generation) -> None:
        self._call = call
        self._engine_identity = engine_identity
        self._generation = generation
        self._ledger = EventLedger(call.resumption)
        self._loop = asyncio.get_running_loop()

        self._request_body_was_read = False
        self._client_left = asyncio.Event()

        self._status = 500
        self._content_type = b""
        self._extra_headers: tuple[tuple[bytes, bytes], ...] = ()
        self._response_is_complete = False

        self._buffer: list[bytes] = []
        self._buffered_bytes = 0
        self._buffer_has_room = asyncio.Event()

        self._frame_is_due = asyncio.Event()
        self._frame_timer: asyncio.TimerHandle | None = None
        self._next_frame_at = 0.0
        self._usage_timer: asyncio.TimerHandle | None = None

    async def frames(self, app: ASGIApp) -> AsyncGenerator[Frame, None]:
        """Yields the app's answer. Closing this generator aborts the request."""
        handler = self._start_handler(app)
        is_first = True
        self._plan_usage_report()
        try:
            while True:
                await self._frame_is_due.wait()
                if self._generation.lost:
                    raise ReplicaLostError("its engine stopped")
                if self._ledger.events_to_drop and (self._generation.token_ids or self._is_whole_stream):
                    raise ReplicaLostError("the replica that took over did not repeat its events")
                if not self._response_is_complete:
                    if handler.done():
                        raise ReplicaLostError("its answer was cut short") from handler.exception()
                    if is_first and not (self._is_stream and self._buffer):
                        yield self._usage_report()
                        continue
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
            for timer in (self._frame_timer, self._usage_timer):
                if timer:
                    timer.cancel()

    @property
    def _is_stream(self) -> bool:
        return self._content_type.startswith(b"text/event-stream")

    @property
    def _is_whole_stream(self) -> bool:
        return self._is_stream and self._response_is_complete

    def _plan_usage_report(self) -> None:
        if self._call.tenant:
            self._usage_timer = self._loop.call_later(_USAGE_REPORT_INTERVAL_S, self._frame_is_due.set)

    def _usage_report(self) -> Frame:
        self._frame_is_due.clear()
        self._plan_usage_report()
        generation = self._generation
        pending = sum(count() for count in generation.pending_counts)
        output_tokens = 0 if self._is_stream else generation.output_tokens + pending
        return Frame(None, b"", [], False, generation.prompt_tokens, output_tokens)

    def _start_handler(self, app: ASGIApp) -> asyncio.Task[None]:
        context = copy_context()
        context.run(current_generation.set, self._generation)
        handler = asyncio.create_task(self._run_app(app), context=context)
        _handler_tasks.add(handler)
        handler.add_done_callback(_handler_tasks.discard)
        return handler

    def _take_frame(self, is_first: bool) -> Frame:
        """Empties the buffer into a frame, and sets the earliest time for the next one."""
        generation = self._generation
        body = self._ledger.with_earlier_ids(b"".join(self._buffer))
        head = self._response_head() if is_first else None
        frame = Frame(
            head,
            body,
            generation.token_ids,
            self._response_is_complete,
            generation.prompt_tokens,
            generation.output_tokens,
        )
        if not frame.last:
            may_have_new_ids = not (generation.is_plain_text and self._ledger.knows_an_id)
            ids = self._ledger.new_ids_in(body) if may_have_new_ids else ()
            frame = frame._replace(output_sizes=generation.output_sizes, events=count_events(body), ids=ids)
        if is_first and self._usage_timer:
            self._usage_timer.cancel()

        generation.token_ids = []
        generation.output_sizes = []
        self._buffer = []
        self._buffered_bytes = 0
        self._buffer_has_room.set()

        self._frame_is_due.clear()
        if self._frame_timer:
            self._frame_timer.cancel()
            self._frame_timer = None
        if generation.has_text and not generation.is_merged:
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
        self._response_is_complete = not message.get("more_body", False)
        if self._ledger.events_to_drop and self._is_stream and not self._response_is_complete:
            if self._generation.token_ids:  # `frames` reports this.
                self._frame_is_due.set()
            else:
                self._ledger.drop(body)
            return
        self._buffer.append(body)
        self._buffered_bytes += len(body)

        if self._response_is_complete:
            self._frame_is_due.set()
        elif not self._is_stream:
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
