"""Pass a replica's answer on unread, and have another replica take over if that one is lost."""

import asyncio
import logging
import time
from array import array
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing, contextmanager
from typing import Any

from starlette.types import Send

from nemoserve.engine.requests.asgi_call import CREATED
from nemoserve.errors import ReplicaLostError
from nemoserve.protocol.calls import Call, Frame, ResponseHead, Resumption
from nemoserve_ray.ingress.models.served_model import ServedModel
from nemoserve_ray.ingress.responses import ApiError
from nemoserve_ray.ingress.routing.affinity import Prefixes, prefixes_of

logger = logging.getLogger("ray.serve")


class Relay:
    def __init__(self, model: ServedModel, call: Call, body: Mapping[str, Any], route: str | None = None) -> None:
        """`body` is the call's, parsed. `route` is what the metrics call it, if not its path."""
        self._model = model
        self._call = call
        self._route = route or call.path
        self._prefixes = prefixes_of(body) if model.seen.running > 1 else Prefixes()
        self._arrived_at = time.monotonic()
        self._status = 499  # Until the answer has ended, it is the client that leaves.
        self._head: ResponseHead | None = None  # Set once the client has had part of the answer.
        self._created = b""
        self._token_ids = array("i")

    async def respond(self, adapter_name: str | None, send: Send) -> None:
        """Raises `ApiError` if nothing has been sent. After that, an error is the stream's last event."""
        try:
            async with aclosing(self.frames(adapter_name)) as frames:
                async for frame in frames:
                    if frame.head:
                        headers = [(b"content-type", frame.head.content_type), *frame.head.more_headers]
                        if frame.last:
                            headers.append((b"content-length", b"%d" % len(frame.body)))
                        await send({"type": "http.response.start", "status": frame.head.status, "headers": headers})
                    await send({"type": "http.response.body", "body": frame.body, "more_body": not frame.last})
        except ApiError as error:
            if self._head is None:
                raise
            await send({"type": "http.response.body", "body": error.event()})

    async def frames(self, adapter_name: str | None) -> AsyncGenerator[Frame, None]:
        """One answer, however many replicas it takes."""
        model, retries = self._model, 0
        with self._counted(), model.admit(for_base=adapter_name is None):
            async with model.using_adapter(adapter_name) as adapter:
                key = model.affinity.key_for(adapter and adapter.version, self._prefixes, model.seen.running)
                call = self._call._replace(adapter=adapter, affinity=key)
                while True:
                    try:
                        async with aclosing(model.call_replica(call)) as frames:
                            frame = await self._first(frames)
                            while frame is not None:
                                yield self._noted(frame)
                                if frame.last:
                                    return
                                frame = await anext(frames, None)
                        raise ReplicaLostError("its answer was cut short")
                    except ReplicaLostError as error:
                        call = self._retry(call, error, retries)
                        retries += 1

    @contextmanager
    def _counted(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._status = error.status if isinstance(error, ApiError) else 500
            raise
        finally:
            self._model.metrics.ended(self._route, self._status)

    async def _first(self, frames: AsyncGenerator[Frame, None]) -> Frame | None:
        try:
            async with self._model.waiting_for_replica():
                return await anext(frames, None)
        except asyncio.CancelledError:
            self._model.keep_waking()
            raise

    def _retry(self, call: Call, error: ReplicaLostError, retries: int) -> Call:
        logger.warning("Request %s lost a replica of %r: %s.", call.request_id, self._model.name, error)
        refusal = self._head.not_resumable if self._head else None
        if refusal or retries >= self._model.max_retries:  # The request may be what kills them.
            why = f"cannot be continued exactly, since {refusal}" if refusal else "has used up its retries"
            message = f"The replica was lost ({error}), and the request {why}. Send it again."
            raise ApiError(503, "replica_lost", message, retry_after_s=1) from None
        if self._head is None:
            self._model.retried += 1
            self._model.metrics.moved("retried")
            return call
        self._model.resumed += 1
        self._model.metrics.moved("resumed")
        return call._replace(resumption=Resumption(list(self._token_ids), self._head.engine_identity, self._created))

    def _noted(self, frame: Frame) -> Frame:
        """Only the first replica's head goes on."""
        if frame.token_ids and not self._token_ids:
            self._model.metrics.first_token(time.monotonic() - self._arrived_at)
        self._token_ids.extend(frame.token_ids)
        if frame.last and (head := self._head or frame.head):
            self._status = head.status
        if frame.head is None:
            return frame
        if self._head is None:
            self._head = frame.head
            if (hit := frame.head.adapter_hit) is not None:
                self._model.adapters.count(hit)
                self._model.metrics.adapter(hit)
            if not frame.last and (created := CREATED.search(frame.body)):
                self._created = created[0]
            return frame
        if frame.head.status != 200:
            cause = frame.body[:500].decode(errors="replace")
            raise ApiError(503, "replica_lost", f"The replica was lost, and another refused to continue: {cause}")
        return frame._replace(head=None)
