"""Pass a replica's answer on to the client unread, and have another replica take over if that one is lost."""

import asyncio
import logging
import time
from array import array
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager

from starlette.types import Message, Send

from nemoserve.engine.requests.asgi_call import CREATED
from nemoserve.errors import ReplicaLostError
from nemoserve.json_types import JsonObject
from nemoserve.protocol.calls import Call, Frame, ResponseHead, Resumption
from nemoserve_ray.ingress.models.served_model import ServedModel
from nemoserve_ray.ingress.responses import ApiError
from nemoserve_ray.ingress.routing.prefixes import Prefixes, prefixes_of

_CLIENT_LEFT = 499  # The status that the metrics give such a request, as nginx does.
_MAX_REFUSAL_BYTES_SHOWN = 500

logger = logging.getLogger("ray.serve")


class Relay:
    """Carries one request from the model's queue to its end.

    If its replica is lost before the client has had anything, the request is sent again ("retried"). If part of a
    stream has gone out, another replica is given the tokens so far and continues from there ("resumed").
    """

    def __init__(self, model: ServedModel, call: Call, body: JsonObject, route: str | None = None) -> None:
        """`body` is the call's body, parsed. `route` is what the metrics call the request, if not by its path."""
        self._model = model
        self._call = call
        self._route = route or call.path
        # With one replica there is nothing to choose, and hashing the prompt would be wasted.
        self._prefixes = prefixes_of(body) if model.state.running > 1 else Prefixes()
        self._arrived_at = time.monotonic()
        self._final_status = _CLIENT_LEFT  # Unless the answer ends, or an error comes first.
        self._sent_head: ResponseHead | None = None  # Set once the client has had part of the answer.
        self._sent_token_ids = array("i")
        self._created_field = b""  # The stream's `"created":N`, which a replica that takes over must repeat.

    async def respond(self, adapter_name: str | None, send: Send) -> None:
        """Send the answer as an HTTP response.

        Raises `ApiError` if nothing has been sent yet. After that, an error is the stream's last event.
        """
        try:
            async with aclosing(self.frames(adapter_name)) as frames:
                async for frame in frames:
                    if frame.head:
                        await send(_response_start(frame.head, frame))
                    await send({"type": "http.response.body", "body": frame.body, "more_body": not frame.last})
        except ApiError as error:
            if self._sent_head is None:
                raise
            await send({"type": "http.response.body", "body": error.event()})

    async def frames(self, adapter_name: str | None) -> AsyncGenerator[Frame, None]:
        """The frames of one answer, however many replicas it takes."""
        model = self._model
        with self._counted_in_metrics(), model.queue.admit(for_base=adapter_name is None):
            async with model.queue.using_adapter(adapter_name) as adapter:
                adapter_version = adapter.version if adapter else None
                key = model.key_chooser.key_for(adapter_version, self._prefixes, model.state.running)
                call = self._call._replace(adapter=adapter, affinity=key)
                retries = 0
                # One attempt is not a generator of its own, since every frame would pay for the extra layer.
                while True:
                    try:
                        async with aclosing(model.call_replica(call)) as frames:
                            frame = await self._first_frame(frames)
                            while frame is not None:
                                yield self._record_frame(frame)
                                if frame.last:
                                    return
                                frame = await anext(frames, None)
                        raise ReplicaLostError("its answer was cut short")
                    except ReplicaLostError as error:
                        call = self._call_for_next_replica(call, error, retries)
                        retries += 1

    @contextmanager
    def _counted_in_metrics(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._final_status = error.status if isinstance(error, ApiError) else 500
            raise
        finally:
            self._model.metrics.count_request(self._route, self._final_status)

    async def _first_frame(self, frames: AsyncGenerator[Frame, None]) -> Frame | None:
        try:
            async with self._model.queue.waiting_for_replica():
                return await anext(frames, None)
        except asyncio.CancelledError:  # The client has left.
            self._model.queue.keep_waking()
            raise

    def _call_for_next_replica(self, call: Call, error: ReplicaLostError, retries: int) -> Call:
        """The call that retries or resumes the request. Raises if it can be neither."""
        model = self._model
        head = self._sent_head
        logger.warning("Request %s lost a replica of %r: %s.", call.request_id, model.name, error)
        if head is not None and head.not_resumable:
            raise _replica_lost_error(error, f"cannot be continued exactly, since {head.not_resumable}") from None
        if retries >= model.request_limits.max_retries:  # The request may be what kills the replicas.
            raise _replica_lost_error(error, "has used up its retries") from None
        if head is None:
            model.retried += 1
            model.metrics.count_moved_request("retried")
            return call
        model.resumed += 1
        model.metrics.count_moved_request("resumed")
        resumption = Resumption(list(self._sent_token_ids), head.engine_identity, self._created_field)
        return call._replace(resumption=resumption)

    def _record_frame(self, frame: Frame) -> Frame:
        """Note what a frame gives the client, and return it as the client is to get it."""
        if frame.token_ids and not self._sent_token_ids:
            self._model.metrics.observe_first_token(time.monotonic() - self._arrived_at)
        self._sent_token_ids.extend(frame.token_ids)
        if frame.last:
            head = self._sent_head or frame.head
            if head:
                self._final_status = head.status
        if frame.head is None:
            return frame
        if self._sent_head is None:
            self._record_first_head(frame.head, frame)
            return frame
        # This replica has taken over. The client has a head already, and gets no second one.
        if frame.head.status != 200:
            cause = frame.body[:_MAX_REFUSAL_BYTES_SHOWN].decode(errors="replace")
            raise ApiError(503, "replica_lost", f"The replica was lost, and another refused to continue: {cause}")
        return frame._replace(head=None)

    def _record_first_head(self, head: ResponseHead, frame: Frame) -> None:
        self._sent_head = head
        if head.adapter_hit is not None:
            self._model.adapters.count_request(head.adapter_hit)
            self._model.metrics.count_adapter_request(head.adapter_hit)
        if not frame.last:
            created = CREATED.search(frame.body)
            if created:
                self._created_field = created[0]


def _response_start(head: ResponseHead, first_frame: Frame) -> Message:
    headers = [(b"content-type", head.content_type), *head.more_headers]
    if first_frame.last:
        headers.append((b"content-length", b"%d" % len(first_frame.body)))
    return {"type": "http.response.start", "status": head.status, "headers": headers}


def _replica_lost_error(error: ReplicaLostError, why_not_moved: str) -> ApiError:
    message = f"The replica was lost ({error}), and the request {why_not_moved}. Send it again."
    return ApiError(503, "replica_lost", message, retry_after_s=1)
