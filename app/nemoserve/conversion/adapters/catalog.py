"""Which version each of a model's adapter names stands for, kept in step with files that people change by hand."""

import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from nemoserve.checkpoint.archives import is_archive
from nemoserve.checkpoint.blobs import Blob
from nemoserve.conversion.adapters.sources import Source, conflict_message, list_sources
from nemoserve.conversion.adapters.store import AdapterStore, Record, remove_abandoned
from nemoserve.conversion.adapters.views import AdapterView, State
from nemoserve.errors import NemoserveError, OutputError, SourceUnavailableError, UnsupportedError

SETTLE_S = 1.5  # Files must have stood still for this long before they are read.
COPY_MAY_STALL_S = 60  # For this long, files that look unfinished are taken for a copy under way.
RETRY_S = 10  # After a fault that is not the adapter's.
KEEP_UNUSED_S = 30  # For an ingress or a Converter of which this one has yet to hear.


@dataclass
class _Entry:
    record: Record | None = None  # The last good version.
    sources: list[Source] = field(default_factory=list)
    stamp: str = ""
    changed_at: float = 0
    settled: bool = False
    tried: bool = False  # Whether the present files have been read.
    problem: str | None = None
    unfinished: bool = False  # Whether the problem may be only that.
    retry_at: float | None = None

    @property
    def queued(self) -> bool:
        return self.settled and len(self.sources) == 1 and not self.tried


class Catalog:
    def __init__(
        self,
        store: AdapterStore,
        configured: Mapping[str, str],
        folder: str | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.store, self.folder = store, folder
        self.lock = threading.RLock()
        self._configured = configured
        self._clock = clock
        self._entries = {record.name: _Entry(record) for record in store.records()}
        self._unused_since: dict[str, float] = {}

    def scan(self) -> None:
        with self.lock:
            claims, now = list_sources(self._configured, self.folder), self._clock()
            for name in claims.keys() | self._entries.keys():
                entry = self._entries.setdefault(name, _Entry())
                entry.sources = claims.get(name, [])
                stamp = " ".join(sorted(source.stamp for source in entry.sources)) or "gone"
                if stamp != entry.stamp:
                    unchanged = entry.record is not None and entry.record.stamp == stamp
                    self._entries[name] = _Entry(entry.record, entry.sources, stamp, now, tried=unchanged)
                elif now - entry.changed_at >= SETTLE_S:
                    entry.settled = True
                    if entry.retry_at is not None and now >= entry.retry_at:
                        entry.tried, entry.retry_at = False, None
                    if not entry.sources:
                        self.drop(name)

    def convert_next(self, wanted: Collection[str] = ()) -> bool:
        """Convert one adapter if any waits: one that a request wants, else the newest, which so overtakes a backlog."""
        with self.lock:
            waiting = [
                (name in wanted, entry.changed_at, name) for name, entry in self._entries.items() if entry.queued
            ]
            if not waiting:
                return False
            name = max(waiting)[-1]
            entry = self._entries[name]
            (source,) = entry.sources
            entry.tried = True
            try:
                self._keep(name, entry, *self.store.convert(source.locate()))
            except (SourceUnavailableError, OutputError) as error:
                entry.problem, entry.unfinished, entry.retry_at = str(error), True, self._clock() + RETRY_S
            except NemoserveError as error:
                entry.problem, entry.unfinished = str(error), _may_be_unfinished(source, error)
            except Exception as error:  # One adapter must not stop the others.
                entry.problem = f"Reading {source.location} failed: {error!r}. Check that it is an adapter."
            return True

    def sources_of(self, name: str) -> list[Source]:
        return list_sources(self._configured, self.folder).get(name, [])

    def adopt(self, name: str, source: Source, version: str, rank: int) -> None:
        """Take in a source that is known to be whole, and has been converted."""
        self._entries[name] = entry = _Entry(None, [source], source.stamp, self._clock(), settled=True, tried=True)
        self._keep(name, entry, version, rank)

    def drop(self, name: str) -> None:
        self._entries.pop(name, None)
        self.store.forget(name)

    def _keep(self, name: str, entry: _Entry, version: str, rank: int) -> None:
        record = Record(name, entry.stamp, version, rank)
        self.store.remember(record)
        entry.record, entry.problem, entry.unfinished = record, None, False

    def views(self) -> dict[str, AdapterView]:
        with self.lock:
            return {name: self._view(name, entry) for name, entry in self._entries.items()}

    def _view(self, name: str, entry: _Entry) -> AdapterView:
        if len(entry.sources) > 1 and entry.settled:
            return AdapterView(State.CONFLICT, error=conflict_message(name, entry.sources))
        excused = entry.unfinished and self._clock() - entry.changed_at < COPY_MAY_STALL_S
        if entry.record:
            return AdapterView(State.READY, entry.record.version, None if excused else entry.problem)
        if entry.queued:
            return AdapterView(State.QUEUED)
        return AdapterView(State.BROKEN if entry.problem and not excused else State.ARRIVING, error=entry.problem)

    def collect(self, in_use: Collection[str]) -> None:
        """Remove the versions that no name stands for and no request runs on."""
        with self.lock:
            now = self._clock()
            current = {entry.record.version for entry in self._entries.values() if entry.record}
            unused = {folder.name for folder in self.store.versions.iterdir()} - current - set(in_use)
            self._unused_since = {version: self._unused_since.get(version, now) for version in unused}
            for version, since in self._unused_since.items():
                if now - since >= KEEP_UNUSED_S:
                    self.store.remove(version)
            remove_abandoned(self.store.staging, "*")


def _may_be_unfinished(source: Source, error: NemoserveError) -> bool:
    if isinstance(error, UnsupportedError) or source.content is None:
        return False
    if not isinstance(source.content, Blob):
        return True
    try:
        # The start of a tar is a tar, once its first header is there. That begins with a member's name.
        head = source.content.head(512)
        return is_archive(source.content) or not head.strip(b"\0") or (len(head) < 512 and head.startswith(b"."))
    except NemoserveError:
        return True
