"""Which version each of a model's adapter names stands for, kept in step with files that people change by hand."""

import os
import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from nemoserve.adapters.sources import NOT_THE_ADAPTERS_FAULT, AdapterSource, conflict_message, survey_sources
from nemoserve.adapters.store import AdapterStore, StoredAdapter
from nemoserve.adapters.sweeping import Sweeper
from nemoserve.adapters.views import AdapterView, State
from nemoserve.errors import NemoserveError, UnsupportedError
from nemoserve.storage.archives import is_archive
from nemoserve.storage.blobs import Blob

SETTLE_S = 1.5  # Files must have stood still for this long before they are read.
COPY_MAY_STALL_S = 60  # For this long, files that look unfinished are taken for a copy under way.
RETRY_S = 10  # After a fault that is not the adapter's.


@dataclass
class _Entry:
    record: StoredAdapter | None = None  # The last good version.
    sources: list[AdapterSource] = field(default_factory=list)
    stamp: str = ""
    changed_at: float = 0
    settled: bool = False
    tried: bool = False  # Whether the present files have been read.
    problem: str | None = None
    unfinished: bool = False  # Whether the problem may be only that.
    retry_at: float | None = None  # Set if the problem is not the adapter's.
    unreadable: str | None = None  # Why the last scan could not look at its files.

    @property
    def queued(self) -> bool:
        return self.settled and len(self.sources) == 1 and not self.tried and not self.unreadable


class AdapterCatalog:
    def __init__(
        self,
        store: AdapterStore,
        configured: Mapping[str, str],
        folder: str | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.store, self.folder = store, folder
        self.lock = threading.RLock()
        self.folder_fault: str | None = None  # Why the last scan could not list the folder.
        self._configured = configured
        self._clock = clock
        self._sweeper = Sweeper(store, clock)
        self._entries: dict[str, _Entry] = {}
        self._unchecked: dict[str, StoredAdapter] = {}  # From the first release, or from an engine of another dtype.
        for record in filter(store.fits, store.records()):
            is_ours = record.origin is not None and record.origin == self._origin_of(record.name)
            if is_ours and record.finite_in == store.dtype:
                self._entries[record.name] = _Entry(record)
            elif is_ours or record.origin is None:
                self._unchecked[record.name] = record

    def _origin_of(self, name: str) -> str | None:
        """Services that share a cache and a model's name may well mean different adapters by one name."""
        return self._configured.get(name, self.folder)

    def scan(self) -> None:
        """What cannot be looked at is taken to be as it was."""
        with self.lock:
            survey = survey_sources(self._configured, self.folder)
            self.folder_fault = str(survey.folder_fault) if survey.folder_fault else None
            for name in survey.claims.keys() | self._entries.keys():
                entry = self._entries.setdefault(name, _Entry())
                sources = survey.claims.get(name, [])
                entry.unreadable = next((str(source.fault) for source in sources if source.fault), None)
                if not sources:
                    entry.unreadable = self.folder_fault
                if not entry.unreadable:
                    self._compare(name, entry, sources)

    def _compare(self, name: str, entry: _Entry, sources: list[AdapterSource]) -> None:
        now = self._clock()
        entry.sources = sources
        stamp = " ".join(sorted(source.stamp for source in sources)) or "gone"
        if stamp != entry.stamp:
            unchanged = entry.record is not None and entry.record.stamp == stamp
            self._entries[name] = _Entry(entry.record, sources, stamp, now, tried=unchanged)
        elif now - entry.changed_at >= SETTLE_S:
            entry.settled = True
            if entry.retry_at is not None and now >= entry.retry_at:
                entry.tried = False
            if not sources:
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
            entry.tried, entry.problem, entry.unfinished, entry.retry_at = True, None, False, None
            try:
                with self.store.locked():
                    self._convert(name, entry, source)
            except NOT_THE_ADAPTERS_FAULT as error:
                entry.problem, entry.retry_at = str(error), self._clock() + RETRY_S
            except (OSError, MemoryError) as error:
                entry.problem = f"Converting {source.location} failed: {error!r}. Check the node's disk and memory."
                entry.retry_at = self._clock() + RETRY_S
            except NemoserveError as error:
                entry.problem, entry.unfinished = str(error), _may_be_unfinished(source, error)
            except Exception as error:  # One adapter must not stop the others.
                entry.problem = f"Reading {source.location} failed: {error!r}. Check that it is an adapter."
            return True

    def _convert(self, name: str, entry: _Entry, source: AdapterSource) -> None:
        if (earlier := self._unchecked.get(name)) and not entry.record and self.store.is_sound(earlier.version):
            entry.record = self._record(name, earlier.stamp, earlier.version, earlier.rank)
        self._unchecked.pop(name, None)
        if not entry.record or entry.record.stamp != entry.stamp:
            entry.record = self._record(name, entry.stamp, *self.store.convert(source.locate()))
        self.store.remember(entry.record)
        if earlier and earlier.origin is None and earlier.stamp == entry.stamp:  # So it was of these very files.
            self.store.forget(name, None)

    def _record(self, name: str, stamp: str, version: str, rank: int) -> StoredAdapter:
        return StoredAdapter(name, stamp, version, rank, self._origin_of(name), self.store.dtype)

    def sources_of(self, name: str) -> list[AdapterSource]:
        survey = survey_sources(self._configured, self.folder)
        if survey.folder_fault:
            raise survey.folder_fault
        return survey.claims.get(name, [])

    def adopt(self, name: str, source: AdapterSource, version: str, rank: int) -> None:
        """Take in a source that is known to be whole, and has been converted."""
        record = self._record(name, source.stamp, version, rank)
        self._entries[name] = _Entry(record, [source], source.stamp, self._clock(), settled=True, tried=True)
        self.store.remember(record)

    def drop(self, name: str) -> None:
        self._entries.pop(name, None)
        self._unchecked.pop(name, None)
        self.store.forget(name, self._origin_of(name))

    def views(self) -> dict[str, AdapterView]:
        with self.lock:
            return {name: self._view(name, entry) for name, entry in self._entries.items()}

    def _view(self, name: str, entry: _Entry) -> AdapterView:
        if len(entry.sources) > 1 and entry.settled:
            return AdapterView(State.CONFLICT, error=conflict_message(name, entry.sources))
        excused = entry.unfinished and self._clock() - entry.changed_at < COPY_MAY_STALL_S
        if entry.record:
            own_fault = (
                None if entry.unreadable == self.folder_fault else entry.unreadable
            )  # The folder's is told once.
            return AdapterView(State.READY, entry.record.version, own_fault or (None if excused else entry.problem))
        if entry.queued:
            return AdapterView(State.QUEUED)
        if entry.unreadable or entry.retry_at is not None:
            return AdapterView(State.UNAVAILABLE, error=entry.unreadable or entry.problem)
        return AdapterView(State.BROKEN if entry.problem and not excused else State.ARRIVING, error=entry.problem)

    def collect(self, in_use: Collection[str]) -> None:
        """Remove the versions that no name stands for and no request runs on, here or in any other process."""
        with self.lock:
            stored = set(os.listdir(self.store.versions))
            for entry in self._entries.values():
                if entry.record and entry.record.version not in stored:  # Removed by hand, or by the first release.
                    entry.record, entry.tried = None, False
            current = {entry.record.version for entry in self._entries.values() if entry.record}
            self._sweeper.sweep(current | set(in_use))


def _may_be_unfinished(source: AdapterSource, error: NemoserveError) -> bool:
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
