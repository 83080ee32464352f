"""The ingress's copy of a model's adapters, which it follows from the model's Converter."""

import asyncio
import logging
import os
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from nemoserve.adapters.views import AdapterView, State
from nemoserve.background import keep_running
from nemoserve.errors import did_you_mean
from nemoserve.protocol.calls import AdapterRef
from nemoserve_ray.ingress.responses import ApiError
from nemoserve_ray.model.adapter_feed import GONE_AFTER_S, Snapshot

CallConverter = Callable[..., Awaitable[Any]]
"""Takes the name of one of the Converter's methods, and then its arguments."""

_NAMES_SHOWN = 20
_RETRY_AFTER_S = 10
_ANY_ADAPTER = "*"  # In `/status`, for an error that is not of one adapter.

logger = logging.getLogger("ray.serve")


def _unavailable(cause: str) -> ApiError:
    message = f"{cause} nemoserve keeps trying."
    return ApiError(503, "adapter_unavailable", message, param="model", retry_after_s=_RETRY_AFTER_S)


class AdapterDirectory:
    def __init__(self, model: str, call_converter: CallConverter) -> None:
        self._model = model
        self.call_converter = call_converter
        self.snapshot: Snapshot | None = None
        self.hits = self.misses = 0  # Requests whose replica held their adapter already, and the others.
        self._in_use: Counter[str] = Counter()
        self._changed = asyncio.Event()
        self._following: asyncio.Task[None] | None = None

    @property
    def views(self) -> dict[str, AdapterView]:
        return self.snapshot.adapters if self.snapshot else {}

    @property
    def _scan_fault(self) -> str | None:
        return self.snapshot.fault if self.snapshot else None

    @property
    def enabled(self) -> bool:
        return self._following is not None

    def enable(self, enabled: bool) -> None:
        if enabled and self._following is None:
            self._following = keep_running(self._follow, f"follows the adapters of {self._model!r}", logger)
        elif not enabled and self._following is not None:
            self._following.cancel()
            self._following = self.snapshot = None

    async def _follow(self) -> None:
        """While the Converter is away, the adapters go on being served as they were."""
        me = uuid.uuid4().hex
        while True:
            try:
                revision = self.snapshot.revision if self.snapshot else None
                async with asyncio.timeout(GONE_AFTER_S):
                    snapshot = await self.call_converter("next_snapshot", me, revision, list(self._in_use))
            except Exception as error:
                logger.warning("The Converter of %r did not answer: %r", self._model, error)
                await asyncio.sleep(1)
                continue
            if snapshot is not None:
                self.snapshot = snapshot
                self._changed.set()
                self._changed = asyncio.Event()

    async def until_decided(self, name: str | None) -> None:
        """Wait while the adapters are not known yet, or this one's turn to be converted has yet to come."""
        while self.enabled and (
            self.snapshot is None
            or (name is not None and name in self.views and self.views[name].state is State.QUEUED)
        ):
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    changed = self._changed
                    if self.snapshot:
                        with suppress(ApiError):
                            await self.call_converter("hurry", name)
                    await changed.wait()

    def ready_view(self, name: str) -> AdapterView:
        view = self.views.get(name)
        if view is not None and view.usable:
            return view
        subject = f"The adapter {name[:200]!r} of {self._model!r}"
        if view is None and self._scan_fault:
            raise _unavailable(f"{subject} cannot be looked for now: {self._scan_fault}")
        if view is None:
            known = sorted(other for other, each in self.views.items() if each.usable)
            more = f" and {len(known) - _NAMES_SHOWN} more in /v1/models" if len(known) > _NAMES_SHOWN else ""
            listing = f"Its adapters are: {', '.join(known[:_NAMES_SHOWN]) or 'none'}{more}."
            message = f"{subject} does not exist. {listing}{did_you_mean(name[:200], known[:200])}"
            raise ApiError(404, "model_not_found", message, param="model")
        if view.state is State.UNAVAILABLE:
            raise _unavailable(f"{subject} cannot be served now: {view.error}")
        if view.state is State.ARRIVING:
            so_far = f" If the copy has ended: {view.error}" if view.error else ""
            raise ApiError(404, "model_not_found", f"{subject} seems to be still being copied.{so_far}", param="model")
        status, code = (409, "adapter_conflict") if view.state is State.CONFLICT else (422, "invalid_adapter")
        raise ApiError(status, code, f"{subject} cannot be served: {view.error}", param="model")

    @asynccontextmanager
    async def use(self, name: str) -> AsyncIterator[AdapterRef]:
        """The present version, which the Converter will keep for as long as this lasts."""
        version = self.ready_view(name).version
        assert self.snapshot is not None
        assert version is not None
        self._in_use[version] += 1
        try:
            folder = os.path.join(self.snapshot.folder, version)
            yield AdapterRef(f"{self._model}:{name}", version, folder, self.snapshot.base_fingerprint)
        finally:
            self._in_use[version] -= 1
            if not self._in_use[version]:
                del self._in_use[version]

    def count(self, hit: bool) -> None:
        self.hits += hit
        self.misses += not hit

    def status(self) -> dict[str, Any]:
        problems = {
            name: view.error for name, view in self.views.items() if view.error and view.state is not State.ARRIVING
        }
        if self._scan_fault:
            problems[_ANY_ADAPTER] = self._scan_fault
        counts = Counter(view.state for view in self.views.values())
        return {
            **{state: counts[state] for state in State},
            "hits": self.hits,
            "misses": self.misses,
            "errors": problems,
        }
