"""The ingress's picture of one model, and the queue of the requests that wait for it."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, aclosing, asynccontextmanager, contextmanager, nullcontext, suppress
from typing import Any

from nemoserve.adapters.views import AdapterView
from nemoserve.background import keep_running
from nemoserve.config import ModelArgs
from nemoserve.errors import NemoserveError, did_you_mean
from nemoserve.protocol.calls import AdapterRef, Call, Frame
from nemoserve_ray.ingress.models.adapter_directory import AdapterDirectory, CallConverter
from nemoserve_ray.ingress.models.phases import Condition, Observation, Phase
from nemoserve_ray.ingress.models.request_counts import Tally, sum_of
from nemoserve_ray.ingress.responses import ApiError
from nemoserve_ray.ingress.routing.affinity import Affinity
from nemoserve_ray.ingress.routing.resizable_semaphore import Turnstile
from nemoserve_ray.metrics import RequestMetrics

CallReplica = Callable[[Call], AsyncGenerator[Frame, None]]

MAX_NAME_SHOWN = 200
_DEFAULTS = ModelArgs(checkpoint="none")  # The limits of a model that is still being prepared.
_PROBE = Call("/health", b"", "wake-up", "GET")

logger = logging.getLogger("ray.serve")


class ServedModel:
    def __init__(
        self,
        name: str,
        call_replica: CallReplica,
        call_converter: CallConverter,
        counted_as_queued: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self.name = name
        self.call_replica = call_replica
        self.adapters = AdapterDirectory(name, call_converter)
        self.affinity = Affinity()
        self.metrics = RequestMetrics(name)
        self.created = int(time.time())
        self.seen = Observation()
        self.condition = Condition(Phase.PREPARING)
        self.in_flight = 0
        self.retried = self.resumed = 0  # Requests sent again, and streams continued, after a replica was lost.
        self.elsewhere = Tally()  # What the other replicas of the ingress last reported.
        self.ingresses = 1
        self._for_base = 0
        self._counted_as_queued = counted_as_queued
        self._adapter_turnstile = Turnstile()
        self._deployed = asyncio.Event()
        self._waiting: dict[asyncio.Timeout, float] = {}  # Since when each request has had no replica.
        self._waking: asyncio.Task[None] | None = None

    def update(self, seen: Observation, condition: Condition) -> None:
        self.seen, self.condition = seen, condition
        self.adapters.enable(seen.card is not None and seen.card.has_adapters)
        if seen.card:
            self._deployed.set()
        self.tick()

    def tick(self) -> None:
        """Due about once a second, whether or not there is news of the model."""
        self._adapter_turnstile.resize(self._places_for_adapters)
        own_share = self.in_flight / max(1, self._total.in_flight)  # So that the ingresses' gauges add up.
        self.metrics.state(
            can_answer=self.can_answer,
            replicas=self.seen.running,
            in_flight=self.in_flight,
            queued=self._queued * own_share,
        )
        self._end_overdue_waits()

    def _end_overdue_waits(self) -> None:
        seen, now = self.seen, time.monotonic()
        for timeout, since in list(self._waiting.items()):
            if seen.running or seen.stopping:  # An answer may take as long as it likes.
                self._waiting[timeout] = now
            elif self.condition.phase is Phase.FAILED or now - since > (seen.card or _DEFAULTS).max_wait_s:
                del self._waiting[timeout]
                timeout.reschedule(0)

    @property
    def can_answer(self) -> bool:
        at_rest = self.seen.card is not None and self.seen.card.min_replicas == 0
        waking = self.condition.phase in (Phase.IDLE, Phase.STARTING, Phase.WAITING_FOR_RESOURCES)
        knows_adapters = not self.adapters.enabled or self.adapters.snapshot is not None
        return (self.condition.phase is Phase.READY or (at_rest and waking)) and knows_adapters

    @property
    def max_retries(self) -> int:
        return (self.seen.card or _DEFAULTS).max_retries

    @property
    def _room(self) -> int:
        return self.seen.running * self.seen.card.capacity if self.seen.card else 0

    @property
    def _kept_for_base(self) -> int:
        return self.seen.running * self.seen.card.kept_for_base if self.seen.card else 0

    @property
    def _places_for_adapters(self) -> int | None:
        """A request that waits for an adapter slot holds a place in its replica, so these must not get them all."""
        card = self.seen.card
        if card is None or not card.kept_for_base or len(self.adapters.views) < card.adapter_slots:
            return None
        return max(1, max(self._room, card.capacity) // self.ingresses)

    @property
    def tally(self) -> Tally:
        adapters = self.adapters
        return Tally(self.in_flight, self._for_base, self.retried, self.resumed, adapters.hits, adapters.misses)

    @property
    def _total(self) -> Tally:
        return sum_of([self.tally, self.elsewhere])

    @property
    def _load(self) -> int:
        """The whole service's requests, less those in the places that are kept for the base."""
        in_kept_places = min(self._for_base + self.elsewhere.for_base, self._kept_for_base)
        return self.in_flight + self.elsewhere.in_flight - in_kept_places

    @property
    def _queued(self) -> int:
        return max(0, self._load - self._room)

    @contextmanager
    def admit(self, *, for_base: bool = True) -> Iterator[None]:
        if self.condition.phase is Phase.FAILED:
            raise self._unavailable()
        has_kept_place = for_base and self._for_base + self.elsewhere.for_base < self._kept_for_base
        # Even with no queue one request may wait, or nothing would wake a model at zero replicas.
        limit = max(1, self._room + (self.seen.card or _DEFAULTS).max_queued_requests)
        if self._load >= limit and not has_kept_place:
            held = self._total.in_flight
            message = f"The model {self.name!r} has {held} requests in hand and a full queue. Try again shortly."
            self.metrics.shed()
            raise ApiError(429, "queue_full", message, retry_after_s=1 if self._room else 10)
        self.in_flight += 1
        self._for_base += for_base
        try:
            yield
        finally:
            self.in_flight -= 1
            self._for_base -= for_base

    @asynccontextmanager
    async def waiting_for_replica(self) -> AsyncIterator[None]:
        """Ends the wait inside it with a 503 if the model fails, or has no replica for too long."""
        try:
            async with asyncio.timeout(None) as timeout:
                self._waiting[timeout] = time.monotonic()
                try:
                    await self._deployed.wait()
                    yield
                finally:
                    self._waiting.pop(timeout, None)
        except TimeoutError:
            raise self._unavailable() from None

    def keep_waking(self) -> None:
        """A client has given up waiting for the first replica. A call of our own takes its place in Serve's queue."""

        async def wait() -> None:
            if self.condition.phase is Phase.FAILED:
                return
            with suppress(ApiError, NemoserveError):
                async with self.waiting_for_replica(), aclosing(self.call_replica(_PROBE)) as frames:
                    await anext(frames, None)

        if not self.seen.running and (self._waking is None or self._waking.done()):
            self._waking = keep_running(wait, f"wakes the model {self.name!r}", logger)

    @asynccontextmanager
    async def using_adapter(self, name: str | None) -> AsyncIterator[AdapterRef | None]:
        if name is None:
            yield None
            return
        await self.until_adapter_is_decided(name)
        async with self.adapters.use(name) as adapter, self._place_for_adapter():
            yield adapter

    async def until_adapter_is_decided(self, name: str | None) -> None:
        """With no name, until it is known which adapters there are."""
        async with self.waiting_for_replica():
            try:
                async with asyncio.timeout((self.seen.card or _DEFAULTS).max_wait_s):
                    await self.adapters.until_decided(name)
            except TimeoutError:
                message = f"The adapter was not converted within max_wait_s. See the log of {self.name!r}'s Converter."
                raise ApiError(503, "model_unavailable", message, retry_after_s=30) from None

    @asynccontextmanager
    async def _place_for_adapter(self) -> AsyncIterator[None]:
        self._adapter_turnstile.resize(self._places_for_adapters)  # Adapters may have come since the last tick.
        if not self._adapter_turnstile.try_to_enter():
            with self._counted_as_queued():
                async with self.waiting_for_replica():
                    await self._adapter_turnstile.enter()
        try:
            yield
        finally:
            self._adapter_turnstile.leave()

    def _unavailable(self) -> ApiError:
        phase, detail = self.condition.phase, self.condition.detail
        state = "cannot answer" if phase is Phase.FAILED else f"got no replica within max_wait_s; it is {phase}"
        return ApiError(503, "model_unavailable", f"The model {self.name!r} {state}: {detail}", retry_after_s=30)

    def listing(self) -> dict[str, Any]:
        length = self.seen.card.max_model_len if self.seen.card else None
        return {
            "id": self.name,
            "object": "model",
            "created": self.created,
            "owned_by": "nemoserve",
            "max_model_len": length,
        }

    def adapter_listing(self, name: str, view: AdapterView) -> dict[str, Any]:
        return self.listing() | {"id": f"{self.name}:{name}", "parent": self.name, "version": view.version}

    def listings(self) -> list[dict[str, Any]]:
        usable = sorted((name, view) for name, view in self.adapters.views.items() if view.usable)
        return [self.listing(), *(self.adapter_listing(name, view) for name, view in usable)]

    def status(self) -> dict[str, Any]:
        seen, card, total = self.seen, self.seen.card, self._total
        adapter_counts = {"hits": total.adapter_hits, "misses": total.adapter_misses}
        return {
            "phase": self.condition.phase,
            "detail": self.condition.detail,
            "replicas": {
                "running": seen.running,
                "starting": seen.starting,
                "stopping": seen.stopping,
                "target": seen.target,
                "min": card and card.min_replicas,
                "max": card and card.max_replicas,
            },
            "in_flight": total.in_flight,
            "queued": self._queued,
            "retried": total.retried,
            "resumed": total.resumed,
            "adapters": self.adapters.status() | adapter_counts if self.adapters.enabled else None,
            "resources": self.condition.resources,
            "last_error": self.condition.last_error,
        }


def named_model(models: Mapping[str, ServedModel], name: Any) -> tuple[ServedModel, str | None]:
    """The model, and the adapter if the name is `model:adapter`."""
    if isinstance(name, str):
        base, colon, adapter = name.partition(":")
        if base in models:
            return models[base], adapter if colon else None
    known = f"The models are: {', '.join(sorted(models)) or 'none'}."
    if not isinstance(name, str):
        raise ApiError(400, "model_required", f"The body must name a `model`. {known}", param="model")
    name = name[:MAX_NAME_SHOWN]
    raise ApiError(
        404, "model_not_found", f"The model {name!r} does not exist. {known}{did_you_mean(name, models)}", param="model"
    )
