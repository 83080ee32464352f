"""Pass a replica's answer on to the client unread, and have another replica take over if that one is lost."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from http import HTTPStatus

from starlette.types import Message, Send

from nemoserve.errors import ReplicaLostError, TurnedAwayError
from nemoserve.json_types import JsonObject
from nemoserve.protocol.calls import Call, Frame, ResponseHead
from nemoserve_ray.ingress.models.names import Addressee
from nemoserve_ray.ingress.responses import VERSION_HEADER, ApiError
from nemoserve_ray.ingress.routing.prefixes import Prefixes, prefixes_of
from nemoserve_ray.ingress.routing.sent_answer import SentAnswer
from nemoserve_ray.ingress.teams.ticket import CLIENT_LEFT, Ticket

_MAX_REFUSAL_BYTES_SHOWN = 500
_MOST_EVICTIONS = 3
_ASK_AGAIN_AFTER_S = 0.25

logger = logging.getLogger("ray.serve")


class Relay:
    """Carries one request from the model's queue to its end.

    If its replica is lost before the client has had anything, the request is sent again ("retried"). If part of a
    stream has gone out, another replica is given the tokens so far and continues from there ("resumed").
    """

    def __init__(
        self, ticket: Ticket, addressee: Addressee, call: Call, body: JsonObject, route: str | None = None
    ) -> None:
        """`body` is the call's body, parsed. `route` is what the metrics call the request, if not by its path.

        Several relays may share a ticket. They then all get the version of the model that answers first.
        """
        self._ticket = ticket
        self._addressee = addressee
        self._model = addressee.model
        self._call = call
        self._route = route or call.path
        # With one replica there is nothing to choose, and hashing the prompt would be wasted.
        self._prefixes = prefixes_of(body) if self._model.state.running > 1 else Prefixes()
        self._evictions = 0
        self._turned_away_by: set[str] = set()
        self._version_wanted_since: float | None = None
        self._final_status = CLIENT_LEFT  # Unless the answer ends, or an error comes first.
        self._sent = SentAnswer()
        self._prompt_tokens = 0  # This and the next are what the ticket has been charged.
        self._output_tokens = 0

    async def respond(self, send: Send) -> None:
        """Send the answer as an HTTP response.

        Raises `ApiError` if nothing has been sent yet. After that, an error is the stream's last event.
        """
        try:
            async with aclosing(self.frames()) as frames:
                async for frame in frames:
                    if frame.head:
                        await send(_response_start(frame.head, frame))
                    await send({"type": "http.response.body", "body": frame.body, "more_body": not frame.last})
        except ApiError as error:
            if self._sent.head is None:
                raise
            await send({"type": "http.response.body", "body": error.event(self._call.path, self._sent.events)})

    async def frames(self) -> AsyncGenerator[Frame, None]:
        """The frames of one answer, however many replicas it takes."""
        model, addressee = self._model, self._addressee
        caller, queue = addressee.caller, model.queue
        with self._counted_in_metrics(), queue.admit(caller, for_base=addressee.adapter is None):
            using_adapter = queue.using_adapter(addressee.adapter, caller, addressee.shows_adapter)
            async with using_adapter as adapter, queue.taking_turn(caller):
                key = model.key_chooser.key_for(
                    adapter.version if adapter else None, self._prefixes, model.state.running
                )
                avoid = model.versions.replicas_to_avoid()
                call = self._call._replace(adapter=adapter, affinity=key, avoid=avoid, tenant=caller.tenant)
                retries = 0
                # One attempt is not a generator of its own, since every frame would pay for the extra layer.
                while True:
                    try:
                        async with aclosing(model.call_replica(call)) as frames:
                            frame = await self._first_frame(frames)
                            if self._is_of_another_version(frame):
                                call = call._replace(version=self._ticket.version, avoid=())
                                continue
                            while frame is not None:
                                yield self._record_frame(frame)
                                if frame.last:
                                    return
                                frame = await anext(frames, None)
                        raise ReplicaLostError("its answer was cut short")
                    except ReplicaLostError as error:
                        call = self._call_for_next_replica(call, error, retries)
                        retries += 1
                    except TurnedAwayError as refusal:
                        call = await self._call_after_being_turned_away(call, refusal)

    @contextmanager
    def _counted_in_metrics(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._final_status = error.status if isinstance(error, ApiError) else 500
            raise
        finally:
            if self._final_status != CLIENT_LEFT or self._ticket.status == HTTPStatus.OK:
                self._ticket.status = self._final_status
            self._model.metrics.count_request(self._route, self._final_status)
            if self._addressee.alias and self._addressee.side:
                self._model.metrics.count_alias_request(self._addressee.alias, self._addressee.side, self._final_status)

    async def _first_frame(self, frames: AsyncGenerator[Frame, None]) -> Frame | None:
        try:
            async with self._model.queue.waiting_for_replica():
                async for frame in frames:
                    if frame.head:
                        return frame
                    self._charge(frame)
                return None
        except asyncio.CancelledError:  # The client has left.
            self._model.queue.keep_waking()
            raise

    def _call_for_next_replica(self, call: Call, error: ReplicaLostError, retries: int) -> Call:
        """The call that retries or resumes the request. Raises if it can be neither."""
        model = self._model
        head = self._sent.head
        logger.warning("Request %s lost a replica of %r: %s.", call.request_id, model.name, error)
        if head is not None and head.not_resumable:
            raise _replica_lost_error(error, f"cannot be continued exactly, since {head.not_resumable}") from None
        if retries >= model.request_limits.max_retries:  # The request may be what kills the replicas.
            raise _replica_lost_error(error, "has used up its retries") from None
        if head is None:
            model.retried += 1
            model.metrics.count_moved_request("retried")
            return call
        return self._call_that_resumes(call, head)

    def _call_that_resumes(self, call: Call, head: ResponseHead) -> Call:
        self._model.resumed += 1
        self._model.metrics.count_moved_request("resumed")
        return call._replace(resumption=self._sent.resumption(head), version=head.version, avoid=())

    def _is_of_another_version(self, frame: Frame | None) -> bool:
        if frame is None or frame.head is None:
            return False
        self._ticket.version = self._ticket.version or frame.head.version
        return frame.head.version != self._ticket.version

    async def _call_after_being_turned_away(self, call: Call, refusal: TurnedAwayError) -> Call:
        """A replica is swapping its weights, or has other ones than the call needs. That uses up no retry."""
        if refusal.had_begun:
            self._evictions += 1
            head = self._sent.head
            if self._evictions > _MOST_EVICTIONS or (head and head.not_resumable):
                raise _outlasted_swap_error()
            call = self._call_that_resumes(call, head) if head else call
        if call.version is None:
            self._model.versions.note_swapping(refusal.replica)
            self._turned_away_by.add(refusal.replica)
            return call._replace(avoid=tuple(self._turned_away_by))
        if refusal.replica not in call.avoid:
            return call._replace(avoid=(*call.avoid, refusal.replica))
        await self._ask_for_version(call.version)  # No replica has it.
        return call._replace(avoid=())

    async def _ask_for_version(self, version: str) -> None:
        """Have a replica go back to the version that this request began on, and wait a moment for that."""
        if self._evictions:  # It would only hold up the swap again.
            raise _outlasted_swap_error()
        self._version_wanted_since = self._version_wanted_since or time.monotonic()
        is_overdue = time.monotonic() - self._version_wanted_since > self._model.request_limits.max_wait_s
        if is_overdue or not await self._model.versions.ask_for(version):
            message = f"The request began on the version {version}, and every replica has other weights. Send it again."
            raise ApiError(503, "replica_lost", message, retry_after_s=1)
        await asyncio.sleep(_ASK_AGAIN_AFTER_S)

    def _record_frame(self, frame: Frame) -> Frame:
        """Note what a frame gives the client, and return it as the client is to get it."""
        if frame.token_ids and self._ticket.first_token_s is None:
            self._ticket.first_token_s = time.monotonic() - self._ticket.arrived_at
            self._model.metrics.observe_first_token(self._ticket.first_token_s)
        self._sent.add(frame)
        self._charge(frame)
        if frame.last:
            head = self._sent.head or frame.head
            if head:
                self._final_status = head.status
        if frame.head is None:
            return frame
        if self._sent.head is None:
            self._record_first_head(frame.head)
            return frame
        # This replica has taken over. The client has a head already, and gets no second one.
        if frame.head.status != 200:
            cause = frame.body[:_MAX_REFUSAL_BYTES_SHOWN].decode(errors="replace")
            raise ApiError(503, "replica_lost", f"The replica was lost, and another refused to continue: {cause}")
        return frame._replace(head=None)

    def _charge(self, frame: Frame) -> None:
        """A frame counts from the request's start, so what an earlier replica reported is not charged again."""
        prompt = max(0, frame.prompt_tokens - self._prompt_tokens)
        output = max(0, frame.output_tokens - self._output_tokens)
        self._prompt_tokens += prompt
        self._output_tokens += output
        self._ticket.add_tokens(prompt, output)

    def _record_first_head(self, head: ResponseHead) -> None:
        self._sent.head = head
        if head.adapter_hit is not None:
            self._model.adapters.count_request(head.adapter_hit)
            self._model.metrics.count_adapter_request(head.adapter_hit)


def _response_start(head: ResponseHead, first_frame: Frame) -> Message:
    headers = [(b"content-type", head.content_type), *head.more_headers]
    if head.version:
        headers.append((VERSION_HEADER.encode(), head.version.encode()))
    if first_frame.last:
        headers.append((b"content-length", b"%d" % len(first_frame.body)))
    return {"type": "http.response.start", "status": head.status, "headers": headers}


def _replica_lost_error(error: ReplicaLostError, why_not_moved: str) -> ApiError:
    message = f"The replica was lost ({error}), and the request {why_not_moved}. Send it again."
    return ApiError(503, "replica_lost", message, retry_after_s=1)


def _outlasted_swap_error() -> ApiError:
    message = (
        "The model's weights were swapped, and this request ran for longer than `follow.swap_timeout_s` allows. "
        "Send it again."
    )
    return ApiError(503, "version_replaced", message, retry_after_s=1)
