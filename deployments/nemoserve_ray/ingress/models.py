"""The ingress's picture of one model, and the queue of the requests that wait for it."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from typing import Any

from nemoserve.config import ModelArgs
from nemoserve.conversion.adapters.views import AdapterView
from nemoserve.engine.calls import AdapterRef, Call, Frame
from nemoserve.errors import NemoserveError, did_you_mean
from nemoserve_ray.affinity import Affinity
from nemoserve_ray.ingress.adapters import AdapterDirectory, CallConverter
from nemoserve_ray.ingress.phases import Condition, Observation, Phase
from nemoserve_ray.ingress.responses import ApiError
from nemoserve_ray.metrics import RequestMetrics

CallReplica = Callable[[Call], AsyncGenerator[Frame, None]]

MAX_NAME_SHOWN = 200
_DEFAULTS = ModelArgs(checkpoint="none")  # The limits of a model that is still being prepared.
_PROBE = Call("/health", b"", "wake-up", "GET")


class Model:
    def __init__(self, name: str, call_replica: CallReplica, call_converter: CallConverter) -> None:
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
        self._deployed = asyncio.Event()
        self._waiting: dict[asyncio.Timeout, float] = {}  # Since when each request has had no replica.
        self._waking: asyncio.Task[None] | None = None

    def update(self, seen: Observation, condition: Condition) -> None:
        self.seen, self.condition = seen, condition
        self.adapters.enable(seen.card is not None and seen.card.has_adapters)
        if seen.card:
            self._deployed.set()
        self.metrics.state(
            can_answer=self.can_answer, replicas=seen.running, in_flight=self.in_flight, queued=self._queued
        )
        now = time.monotonic()
        for timeout, since in list(self._waiting.items()):
            if seen.running or seen.stopping:  # An answer may take as long as it likes.
                self._waiting[timeout] = now
            elif condition.phase is Phase.FAILED or now - since > (seen.card or _DEFAULTS).max_wait_s:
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
    def _queued(self) -> int:
        return max(0, self.in_flight - self._room)

    @contextmanager
    def admit(self) -> Iterator[None]:
        if self.condition.phase is Phase.FAILED:
            raise self._unavailable()
        # Even with no queue one request may wait, or nothing would wake a model at zero replicas.
        if self.in_flight >= max(1, self._room + (self.seen.card or _DEFAULTS).max_queued_requests):
            message = (
                f"The model {self.name!r} has {self.in_flight} requests in hand and a full queue. Try again shortly."
            )
            self.metrics.shed()
            raise ApiError(429, "queue_full", message, retry_after_s=1 if self._room else 10)
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1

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
            with suppress(ApiError, NemoserveError):
                async with self.waiting_for_replica(), aclosing(self.call_replica(_PROBE)) as frames:
                    await anext(frames, None)

        if not self.seen.running and (self._waking is None or self._waking.done()):
            self._waking = asyncio.create_task(wait())

    @asynccontextmanager
    async def using_adapter(self, name: str | None) -> AsyncIterator[AdapterRef | None]:
        if name is None:
            yield None
            return
        async with self.waiting_for_replica():
            try:
                async with asyncio.timeout((self.seen.card or _DEFAULTS).max_wait_s):
                    await self.adapters.until_decided(name)
            except TimeoutError:
                message = f"The adapter was not converted within max_wait_s. See the log of {self.name!r}'s Converter."
                raise ApiError(503, "model_unavailable", message, retry_after_s=30) from None
        async with self.adapters.use(name) as adapter:
            yield adapter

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
        seen, card = self.seen, self.seen.card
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
            "in_flight": self.in_flight,
            "queued": self._queued,
            "retried": self.retried,
            "resumed": self.resumed,
            "adapters": self.adapters.status() if self.adapters.enabled else None,
            "resources": self.condition.resources,
            "last_error": self.condition.last_error,
        }


def named_model(models: Mapping[str, Model], name: Any) -> tuple[Model, str | None]:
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
