"""Decide which requests for a model are let in, and how long they may wait for a replica or an adapter.

A replica takes `capacity` requests at once. A request whose adapter has to wait for one of vLLM's adapter slots still
holds one of those places, so requests for adapters could shut out the base model. To prevent that, each replica has
`kept_for_base` further places, and the ingress holds back the requests for adapters that would take them.

The line for a replica goes by arrival. So once named keys are in use, requests that no replica has room for wait here
instead, where the keys take turns.
"""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    aclosing,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from typing import TYPE_CHECKING

from nemoserve.background import keep_running
from nemoserve.errors import NemoserveError
from nemoserve.protocol.calls import AdapterRef, Call
from nemoserve_ray.channel.resizable_semaphore import ResizableSemaphore
from nemoserve_ray.ingress.models.adapter_directory import IsShown
from nemoserve_ray.ingress.models.phases import Phase
from nemoserve_ray.ingress.responses import ApiError, model_unavailable_error
from nemoserve_ray.ingress.teams.caller import ANONYMOUS, Caller

if TYPE_CHECKING:
    from nemoserve_ray.ingress.models.served_model import ServedModel

_WAKE_UP_CALL = Call("/health", b"", "wake-up", "GET")
_RETRY_AFTER_S = 1  # For a client that finds the queue full.
_RETRY_AFTER_WITHOUT_REPLICA_S = 10

logger = logging.getLogger("ray.serve")


class RequestQueue:
    """The requests that one ingress replica holds for one model. Its limits count those of the other replicas too."""

    def __init__(self, model: "ServedModel", counted_as_queued: Callable[[], AbstractContextManager[None]]) -> None:
        self.in_flight = 0  # Requests that were admitted and have not ended, whether they wait or run.
        self.base_in_flight = 0  # Those of them that name no adapter.
        self._model = model
        self._counted_as_queued = counted_as_queued
        self._adapter_places = ResizableSemaphore()
        self._places = ResizableSemaphore()
        self._in_flight_by_key: Counter[str] = Counter()
        self._has_named_keys = False
        self._deployed = asyncio.Event()
        self._waiting_since: dict[asyncio.Timeout, float] = {}  # Since when each waiting request has had no replica.
        self._wake_up_task: asyncio.Task[None] | None = None

    def mark_deployed(self) -> None:
        """Let through the requests that came before any version of the model was deployed."""
        self._deployed.set()

    def tick(self) -> None:
        """Follow the model's present state, and end the waits that have lasted too long."""
        self._resize_adapter_places()
        self._resize_places()
        self._end_overdue_waits()

    # Admission

    @property
    def queued(self) -> int:
        """How many of the whole service's requests no replica has room for."""
        return max(0, self._load - self._capacity)

    @contextmanager
    def admit(self, caller: Caller = ANONYMOUS, *, for_base: bool = True) -> Iterator[None]:
        """Count a request as in flight during this block. Raises if the model has failed or its queue is full."""
        if self._model.status.phase is Phase.FAILED:
            raise self._unavailable_error()
        if caller.rights and not self._has_named_keys:
            self._has_named_keys = True
            self._resize_places()
        if not self._has_room(caller.name, for_base):
            self._model.metrics.count_shed_request()
            raise self._queue_full_error()
        self.in_flight += 1
        self._in_flight_by_key[caller.name] += 1
        if for_base:
            self.base_in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1
            self._in_flight_by_key[caller.name] -= 1
            if not self._in_flight_by_key[caller.name]:
                del self._in_flight_by_key[caller.name]
            if for_base:
                self.base_in_flight -= 1

    def _has_room(self, key: str, for_base: bool) -> bool:
        if for_base and self._total_base_in_flight < self._places_kept_for_base:
            return True
        # Even with no queue one request may wait, or nothing would wake a model at zero replicas.
        limit = max(1, self._capacity + self._model.request_limits.max_queued_requests)
        if self._load < limit:
            return True
        # One key's flood must not shut the others out, so each may have an equal share even of a full queue.
        keys = len(self._in_flight_by_key.keys() | {key})
        return keys > 1 and self._in_flight_by_key[key] < limit / (keys * self._model.ingress_replicas)

    @property
    def _capacity(self) -> int:
        """How many requests the running replicas take at once, without the places kept for the base model."""
        state = self._model.state
        return state.running * state.info.capacity if state.info else 0

    @property
    def _places_kept_for_base(self) -> int:
        state = self._model.state
        return state.running * state.info.kept_for_base if state.info else 0

    @property
    def _total_base_in_flight(self) -> int:
        return self.base_in_flight + self._model.peer_counts.base_in_flight

    @property
    def _load(self) -> int:
        """The whole service's requests, less those in the places that are kept for the base model."""
        in_kept_places = min(self._total_base_in_flight, self._places_kept_for_base)
        return self.in_flight + self._model.peer_counts.in_flight - in_kept_places

    def _queue_full_error(self) -> ApiError:
        in_flight = self._model.total_counts.in_flight
        message = (
            f"The model {self._model.name!r} has {in_flight} requests in hand and a full queue. Try again shortly."
        )
        retry_after_s = _RETRY_AFTER_S if self._capacity else _RETRY_AFTER_WITHOUT_REPLICA_S
        return ApiError(429, "queue_full", message, retry_after_s=retry_after_s)

    # Waiting for a replica

    @asynccontextmanager
    async def waiting_for_replica(self) -> AsyncIterator[None]:
        """Run the block once the model is deployed. End it with a 503 if the model fails, or long has no replica."""
        try:
            async with asyncio.timeout(None) as timeout:  # `_end_overdue_waits` makes it expire.
                self._waiting_since[timeout] = time.monotonic()
                try:
                    await self._deployed.wait()
                    yield
                finally:
                    self._waiting_since.pop(timeout, None)
        except TimeoutError:
            raise self._unavailable_error() from None

    def taking_turn(self, caller: Caller) -> AbstractAsyncContextManager[None]:
        """Hold one of the replicas' places for the block."""
        return self._holding(self._places, caller)

    @asynccontextmanager
    async def _holding(self, places: ResizableSemaphore, caller: Caller) -> AsyncIterator[None]:
        if not places.try_acquire():
            with self._counted_as_queued():
                async with self.waiting_for_replica():
                    await places.acquire(caller.name)
        try:
            yield
        finally:
            places.release()

    def _resize_places(self) -> None:
        """This ingress replica has its share of the places, or what the others leave free if that is more."""
        model = self._model
        if not self._has_named_keys or model.info is None:
            return
        replicas = max(1, model.state.running + model.state.stopping)
        places = replicas * (model.info.capacity + model.info.kept_for_base)
        self._places.resize(max(math.ceil(places / model.ingress_replicas), places - model.peer_counts.in_flight))

    def keep_waking(self) -> None:
        """Call this when a client gives up waiting for the first replica.

        Serve scales on the requests that wait, so a call of our own takes the client's place among them.
        """
        is_waking = self._wake_up_task is not None and not self._wake_up_task.done()
        if not self._model.state.running and not is_waking:
            self._wake_up_task = keep_running(self._wake_up, f"wakes the model {self._model.name!r}", logger)

    async def _wake_up(self) -> None:
        if self._model.status.phase is Phase.FAILED:
            return
        with suppress(ApiError, NemoserveError):
            async with self.waiting_for_replica(), aclosing(self._model.call_replica(_WAKE_UP_CALL)) as frames:
                await anext(frames, None)

    def _end_overdue_waits(self) -> None:
        model = self._model
        has_replica = model.state.running or model.state.stopping
        now = time.monotonic()
        for timeout, since in list(self._waiting_since.items()):
            if has_replica:  # An answer may take as long as it likes.
                self._waiting_since[timeout] = now
            elif model.status.phase is Phase.FAILED or now - since > model.request_limits.max_wait_s:
                del self._waiting_since[timeout]
                timeout.reschedule(0)

    def _unavailable_error(self) -> ApiError:
        status = self._model.status
        if status.phase is Phase.FAILED:
            problem = "cannot answer"
        else:
            problem = f"got no replica within max_wait_s; it is {status.phase}"
        return model_unavailable_error(f"The model {self._model.name!r} {problem}: {status.detail}")

    # Waiting for an adapter

    @asynccontextmanager
    async def using_adapter(
        self, name: str | None, caller: Caller, is_shown: IsShown
    ) -> AsyncIterator[AdapterRef | None]:
        """Wait until a request for this adapter may go to a replica, and give the adapter's version for the block."""
        if name is None:
            yield None
            return
        await self.until_adapter_is_decided(name if is_shown(name) else None)
        self._resize_adapter_places()  # Adapters may have come since the last tick.
        async with self._model.adapters.use(name, is_shown) as adapter, self._holding(self._adapter_places, caller):
            yield adapter

    async def until_adapter_is_decided(self, name: str | None) -> None:
        """Wait until the adapter is converted or refused. With no name, until it is known which adapters there are."""
        model = self._model
        async with self.waiting_for_replica():
            try:
                async with asyncio.timeout(model.request_limits.max_wait_s):
                    await model.adapters.until_decided(name)
            except TimeoutError:
                message = f"The adapter was not converted within max_wait_s. See the log of {model.name!r}'s Converter."
                raise model_unavailable_error(message) from None

    def _resize_adapter_places(self) -> None:
        """Give this ingress replica its share of the places that requests for adapters may take."""
        model = self._model
        info = model.info
        if info is None or not info.kept_for_base or len(model.adapters.views) < info.adapter_slots:
            self._adapter_places.resize(None)  # No request will have to wait for an adapter slot.
            return
        places = max(self._capacity, info.capacity)  # With no replica yet, those of the first.
        self._adapter_places.resize(max(1, places // model.ingress_replicas))
