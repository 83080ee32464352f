"""Pass a replica's answer on unread, and have another replica take over if that one is lost."""

import logging
from contextlib import aclosing

from starlette.types import Send

from nemoserve.engine.calls import Call, Frame, Head, Resumption
from nemoserve.engine.exchange import CREATED
from nemoserve.errors import ReplicaLostError
from nemoserve_ray.ingress.models import Model
from nemoserve_ray.ingress.responses import ApiError

logger = logging.getLogger("ray.serve")


class Relay:
    def __init__(self, model: Model, call: Call, send: Send) -> None:
        self._model = model
        self._call = call
        self._send = send
        self._head: Head | None = None  # Set once the client has had part of the answer.
        self._created = b""
        self._token_ids: list[int] = []

    async def run(self, adapter_name: str | None) -> None:
        """Raises `ApiError` if nothing has been sent. After that, an error is the stream's last event."""
        with self._model.admit():
            try:
                async with self._model.using_adapter(adapter_name) as adapter:
                    await self._attempt_until_done(self._call._replace(adapter=adapter))
            except ApiError as error:
                if self._head is None:
                    raise
                await self._send({"type": "http.response.body", "body": error.event()})

    async def _attempt_until_done(self, call: Call) -> None:
        retries = 0
        while True:
            try:
                return await self._attempt(call)
            except ReplicaLostError as error:
                logger.warning("Request %s lost a replica of %r: %s.", call.request_id, self._model.name, error)
                refusal = self._head.not_resumable if self._head else None
                if refusal or retries >= self._model.max_retries:  # The request may be what kills them.
                    why = f"cannot be continued exactly, since {refusal}" if refusal else "has used up its retries"
                    message = f"The replica was lost ({error}), and the request {why}. Send it again."
                    raise ApiError(503, "replica_lost", message, retry_after_s=1) from None
            retries += 1
            if self._head is None:
                self._model.retried += 1
            else:
                self._model.resumed += 1
                call = call._replace(
                    resumption=Resumption(list(self._token_ids), self._head.engine_identity, self._created)
                )

    async def _attempt(self, call: Call) -> None:
        async with aclosing(self._model.call_replica(call)) as frames:
            async with self._model.waiting_for_replica():
                frame = await anext(frames, None)
            while frame is not None:
                await self._forward(frame)
                if frame.last:
                    return
                frame = await anext(frames, None)
        raise ReplicaLostError("its answer was cut short")

    async def _forward(self, frame: Frame) -> None:
        if frame.head and self._head is None:
            self._head = frame.head
            self._model.adapters.count(frame.head.adapter_hit)
            headers = [(b"content-type", frame.head.content_type)]
            if frame.last:
                headers.append((b"content-length", b"%d" % len(frame.body)))
            elif created := CREATED.search(frame.body):
                self._created = created[0]
            await self._send({"type": "http.response.start", "status": frame.head.status, "headers": headers})
        elif frame.head and frame.head.status != 200:
            cause = frame.body[:500].decode(errors="replace")
            raise ApiError(503, "replica_lost", f"The replica was lost, and another refused to continue: {cause}")
        self._token_ids += frame.token_ids
        await self._send({"type": "http.response.body", "body": frame.body, "more_body": not frame.last})
