"""A model's adapters as each ingress is told of them, and the record of what each ingress has heard."""

import asyncio
import time
import uuid
from contextlib import suppress
from typing import NamedTuple

from nemoserve.adapters.views import AdapterView

POLL_S = 2
GONE_AFTER_S = 8  # An ingress that has not asked for this long is no longer waited for.


class Snapshot(NamedTuple):
    revision: tuple[str, int]  # Of which Converter, and how many changes on.
    base_fingerprint: str
    folder: str  # Holds a folder for each version.
    adapters: dict[str, AdapterView]
    fault: str | None = None  # Why the last scan failed. There may then be adapters besides these.


class _Listener(NamedTuple):
    seen_at: float
    revision: tuple[str, int] | None
    in_use: list[str]


class AdapterFeed:
    def __init__(self, base_fingerprint: str, folder: str) -> None:
        self._snapshot = Snapshot((uuid.uuid4().hex, 0), base_fingerprint, folder, {})
        # It stands for the ingresses that knew an earlier Converter and have yet to call this one.
        self._listeners = {"": _Listener(time.monotonic() - GONE_AFTER_S + 2 * POLL_S, None, [])}
        self._changed = asyncio.Event()

    def publish(self, adapters: dict[str, AdapterView], fault: str | None = None) -> None:
        if adapters != self._snapshot.adapters or fault != self._snapshot.fault:
            origin, count = self._snapshot.revision
            self._snapshot = self._snapshot._replace(revision=(origin, count + 1), adapters=adapters, fault=fault)
            self._wake()

    async def next_snapshot(self, ingress: str, revision: tuple[str, int] | None, in_use: list[str]) -> Snapshot | None:
        """A long poll. Asking with a revision is the ingress's word that it serves that one."""
        self._listeners[ingress] = _Listener(time.monotonic(), revision, in_use)
        self._wake()
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL_S):
                while revision == self._snapshot.revision:
                    await self._changed.wait()
                return self._snapshot
        return None

    async def until_heard(self) -> None:
        """Returns once every ingress serves what has been published so far."""
        origin, count = self._snapshot.revision
        while not all(
            each.revision and each.revision[0] == origin and each.revision[1] >= count for each in self._live()
        ):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), 0.5)

    def versions_in_use(self) -> set[str]:
        return {version for listener in self._live() for version in listener.in_use}

    def _live(self) -> list[_Listener]:
        now = time.monotonic()
        self._listeners = {name: each for name, each in self._listeners.items() if now - each.seen_at < GONE_AFTER_S}
        return list(self._listeners.values())

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
