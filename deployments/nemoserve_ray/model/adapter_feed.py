"""How the Converter tells every ingress replica about a model's adapters, and learns which versions they still use."""

import asyncio
import time
import uuid
from contextlib import suppress
from typing import NamedTuple

from nemoserve.adapters.views import AdapterView

POLL_S = 2  # The longest that an ingress's poll is held open.
GONE_AFTER_S = 8  # An ingress that has not polled for this long is no longer waited for.
_RECHECK_S = 0.5

# The id of a feed, which is new with each Converter, and the number of changes that it has published.
Revision = tuple[str, int]


class Snapshot(NamedTuple):
    """All of a model's adapters at one moment."""

    revision: Revision
    base_fingerprint: str
    folder: str  # It holds a folder for each version.
    adapters: dict[str, AdapterView]
    fault: str | None = None  # Why the last scan failed. There may then be adapters besides these.


class _Listener(NamedTuple):
    """What an ingress replica said in its last poll."""

    seen_at: float
    revision: Revision | None
    versions_in_use: list[str]

    def has_heard(self, published: Revision) -> bool:
        if self.revision is None:
            return False
        feed_id, changes = self.revision
        published_feed_id, published_changes = published
        return feed_id == published_feed_id and changes >= published_changes


class AdapterFeed:
    """The Converter's end. The ingress's end is `AdapterDirectory`."""

    def __init__(self, base_fingerprint: str, folder: str) -> None:
        self._snapshot = Snapshot((uuid.uuid4().hex, 0), base_fingerprint, folder, {})
        # For two polls, this listener stands for the ingresses that knew an earlier Converter and have yet to call.
        not_yet_seen = _Listener(time.monotonic() - GONE_AFTER_S + 2 * POLL_S, None, [])
        self._listeners = {"": not_yet_seen}
        self._changed = asyncio.Event()

    def publish(self, adapters: dict[str, AdapterView], fault: str | None = None) -> None:
        if adapters != self._snapshot.adapters or fault != self._snapshot.fault:
            feed_id, changes = self._snapshot.revision
            self._snapshot = self._snapshot._replace(revision=(feed_id, changes + 1), adapters=adapters, fault=fault)
            self._wake_waiters()

    async def next_snapshot(self, ingress: str, revision: Revision | None, in_use: list[str]) -> Snapshot | None:
        """Wait for a snapshot other than `revision`, and return None if none comes within `POLL_S`.

        By asking, the ingress confirms that it serves `revision`.
        """
        self._listeners[ingress] = _Listener(time.monotonic(), revision, in_use)
        self._wake_waiters()
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL_S):
                while revision == self._snapshot.revision:
                    await self._changed.wait()
                return self._snapshot
        return None

    async def until_heard(self) -> None:
        """Return once every ingress serves what has been published so far."""
        published = self._snapshot.revision
        while not all(listener.has_heard(published) for listener in self._live_listeners()):
            with suppress(TimeoutError):  # Nothing wakes us when a listener goes silent.
                await asyncio.wait_for(self._changed.wait(), _RECHECK_S)

    def versions_in_use(self) -> set[str]:
        return {version for listener in self._live_listeners() for version in listener.versions_in_use}

    def _live_listeners(self) -> list[_Listener]:
        now = time.monotonic()
        self._listeners = {
            ingress: listener for ingress, listener in self._listeners.items() if now - listener.seen_at < GONE_AFTER_S
        }
        return list(self._listeners.values())

    def _wake_waiters(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
