"""Which version each of a model's adapter names stands for, kept in step with files that people change by hand.

The catalog's owner calls `scan`, `convert_next` and `remove_unused_versions` in turn, and passes `views` on to the
ingress. An adapter is converted once its files have stopped changing. If a replacement is broken, the last good version
is still served.
"""

import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from nemoserve.adapters.bucket_store import BucketAdapterStore
from nemoserve.adapters.sources import NOT_THE_ADAPTERS_FAULT, AdapterSource, conflict_message, survey_sources
from nemoserve.adapters.store import AdapterRecord, AdapterStore
from nemoserve.adapters.sweeping import Sweeper
from nemoserve.adapters.views import AdapterState, AdapterView
from nemoserve.errors import NemoserveError, UnsupportedError
from nemoserve.storage.archives import is_archive
from nemoserve.storage.blobs import Blob

STABLE_AFTER_S = 1.5  # Files must have stood still for this long before they are read.
COPY_MAY_STALL_S = 60  # For this long, files that look unfinished are taken for a copy under way.
RETRY_S = 10  # The wait after a fault that is not the adapter's.

_TAR_HEADER_BYTES = 512
_STAMP_OF_NO_FILES = "gone"


@dataclass
class _Entry:
    """What is known of one adapter name. When its files change, a new entry takes over only the record."""

    record: AdapterRecord | None = None  # The last good version.

    # What the scans found.
    sources: list[AdapterSource] = field(default_factory=list)
    stamp: str = ""  # The stamps of the sources.
    changed_at: float = 0
    stable: bool = False  # Whether the files have stood still for `STABLE_AFTER_S`.
    scan_error: str | None = None  # Why the last scan could not look at the files.

    # What came of converting the present files.
    attempted: bool = False
    conversion_error: str | None = None
    may_be_unfinished: bool = False  # Whether the error may mean only that a copy is under way.
    retry_at: float | None = None  # Set if the error is not the adapter's fault.

    @property
    def queued(self) -> bool:
        """Whether it waits to be converted."""
        return self.stable and len(self.sources) == 1 and not self.attempted and not self.scan_error

    def begin_attempt(self) -> None:
        self.attempted = True
        self.conversion_error = None
        self.may_be_unfinished = False
        self.retry_at = None


class AdapterCatalog:
    """The adapters of one served model. `configured` maps names to locations, and `folder` is the `adapter_dir`."""

    def __init__(
        self,
        store: AdapterStore,
        configured: Mapping[str, str],
        folder: str | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.store = store
        self.folder = folder
        self.lock = threading.RLock()
        self.folder_fault: str | None = None  # Why the last scan could not list the folder.
        self._configured = configured
        self._clock = clock
        self._sweeper = store if isinstance(store, BucketAdapterStore) else Sweeper(store, clock)
        self._entries: dict[str, _Entry] = {}
        # Records from the first release, or from an engine of another dtype. Their values have yet to be checked.
        self._unchecked_records: dict[str, AdapterRecord] = {}
        self._load_records()

    def _load_records(self) -> None:
        """Take up the versions that earlier runs converted, so that a restart converts nothing again."""
        for record in self.store.servable_records():
            is_from_first_release = record.origin is None
            is_ours = not is_from_first_release and record.origin == self._origin_of(record.name)
            if is_ours and record.finite_in == self.store.dtype:
                self._entries[record.name] = _Entry(record)
            elif is_ours or is_from_first_release:
                self._unchecked_records[record.name] = record

    def _origin_of(self, name: str) -> str | None:
        """Where this service gets the adapter from.

        Services that share a cache and a model's name may well mean different adapters by one name.
        """
        return self._configured.get(name, self.folder)

    def scan(self) -> None:
        """Look for files that have come, changed or gone. What cannot be looked at is taken to be as it was."""
        with self.lock:
            survey = survey_sources(self._configured, self.folder)
            self.folder_fault = str(survey.folder_fault) if survey.folder_fault else None
            for name in survey.sources_by_name.keys() | self._entries.keys():
                entry = self._entries.setdefault(name, _Entry())
                sources = survey.sources_by_name.get(name, [])
                entry.scan_error = self._scan_error(sources)
                if not entry.scan_error:
                    self._update_entry(name, entry, sources)

    def _scan_error(self, sources: list[AdapterSource]) -> str | None:
        if not sources:  # If the folder could not be listed, the adapter may still be in it.
            return self.folder_fault
        return next((str(source.fault) for source in sources if source.fault), None)

    def _update_entry(self, name: str, entry: _Entry, sources: list[AdapterSource]) -> None:
        now = self._clock()
        entry.sources = sources
        stamp = " ".join(sorted(source.stamp for source in sources)) or _STAMP_OF_NO_FILES
        if stamp != entry.stamp:
            is_converted = entry.record is not None and entry.record.stamp == stamp
            self._entries[name] = _Entry(entry.record, sources, stamp, changed_at=now, attempted=is_converted)
        elif now - entry.changed_at >= STABLE_AFTER_S:
            entry.stable = True
            if entry.retry_at is not None and now >= entry.retry_at:
                entry.attempted = False
            if not sources:
                self.remove(name)

    def convert_next(self, wanted: Collection[str] = ()) -> bool:
        """Convert one adapter, and return whether any was waiting.

        Those that a request wants come first. Then comes the newest, which so overtakes a backlog.
        """

        def priority(name: str) -> tuple[bool, float, str]:
            return name in wanted, self._entries[name].changed_at, name

        with self.lock:
            queued_names = [name for name, entry in self._entries.items() if entry.queued]
            if not queued_names:
                return False
            self._attempt_conversion(max(queued_names, key=priority))
            return True

    def _attempt_conversion(self, name: str) -> None:
        """A failure is noted in the entry, and never raised."""
        entry = self._entries[name]
        (source,) = entry.sources
        entry.begin_attempt()
        try:
            with self.store.locked():
                self._convert(name, entry, source)
        except NOT_THE_ADAPTERS_FAULT as error:
            self._retry_later(entry, str(error))
        except (OSError, MemoryError) as error:
            message = f"Converting {source.location} failed: {error!r}. Check the node's disk and memory."
            self._retry_later(entry, message)
        except NemoserveError as error:
            entry.conversion_error = str(error)
            entry.may_be_unfinished = _may_be_unfinished(source, error)
        except Exception as error:  # One adapter must not stop the others.
            entry.conversion_error = f"Reading {source.location} failed: {error!r}. Check that it is an adapter."

    def _retry_later(self, entry: _Entry, error: str) -> None:
        entry.conversion_error = error
        entry.retry_at = self._clock() + RETRY_S

    def _convert(self, name: str, entry: _Entry, source: AdapterSource) -> None:
        # An unchecked version that proves sound is served, even if the present files then fail to convert.
        unchecked = self._unchecked_records.get(name)
        if unchecked and not entry.record and self.store.is_sound(unchecked.version):
            entry.record = self._new_record(name, unchecked.stamp, unchecked.version, unchecked.rank)
        self._unchecked_records.pop(name, None)

        if not entry.record or entry.record.stamp != entry.stamp:
            version, rank = self.store.convert(source.locate())
            entry.record = self._new_record(name, entry.stamp, version, rank)
        self.store.write_record(entry.record)

        # A record from the first release may be another service's, unless it was of these very files.
        if unchecked and unchecked.origin is None and unchecked.stamp == entry.stamp:
            self.store.remove_record(name, origin=None)

    def _new_record(self, name: str, stamp: str, version: str, rank: int) -> AdapterRecord:
        return AdapterRecord(name, stamp, version, rank, origin=self._origin_of(name), finite_in=self.store.dtype)

    def sources_of(self, name: str) -> list[AdapterSource]:
        """The sources that have this name at this moment, whatever the last scan found."""
        survey = survey_sources(self._configured, self.folder)
        if survey.folder_fault:
            raise survey.folder_fault
        return survey.sources_by_name.get(name, [])

    def add_converted(self, name: str, source: AdapterSource, version: str, rank: int) -> None:
        """Take in a source that is known to be whole, and has been converted. The caller holds `lock`."""
        record = self._new_record(name, source.stamp, version, rank)
        self._entries[name] = _Entry(
            record, [source], source.stamp, changed_at=self._clock(), stable=True, attempted=True
        )
        self.store.write_record(record)

    def remove(self, name: str) -> None:
        """Forget a name whose files are gone. The caller holds `lock`."""
        self._entries.pop(name, None)
        self._unchecked_records.pop(name, None)
        self.store.remove_record(name, self._origin_of(name))

    def views(self) -> dict[str, AdapterView]:
        """The state of each adapter, by name."""
        with self.lock:
            return {name: self._view(name, entry) for name, entry in self._entries.items()}

    def _view(self, name: str, entry: _Entry) -> AdapterView:
        if len(entry.sources) > 1 and entry.stable:
            return AdapterView(AdapterState.CONFLICT, error=conflict_message(name, entry.sources))
        may_be_copying = entry.may_be_unfinished and self._clock() - entry.changed_at < COPY_MAY_STALL_S
        is_broken = bool(entry.conversion_error) and not may_be_copying
        if entry.record:
            # A fault of the whole folder is told once, and not for each adapter.
            scan_error = None if entry.scan_error == self.folder_fault else entry.scan_error
            conversion_error = None if may_be_copying else entry.conversion_error
            return AdapterView(AdapterState.READY, entry.record.version, error=scan_error or conversion_error)
        if entry.queued:
            return AdapterView(AdapterState.QUEUED)
        if entry.scan_error or entry.retry_at is not None:
            return AdapterView(AdapterState.UNAVAILABLE, error=entry.scan_error or entry.conversion_error)
        return AdapterView(AdapterState.BROKEN if is_broken else AdapterState.ARRIVING, error=entry.conversion_error)

    def remove_unused_versions(self, in_use: Collection[str]) -> None:
        """Remove the versions that no name stands for and no request runs on, here or in any other process."""
        with self.lock:
            self._requeue_lost_versions()
            current_versions = {entry.record.version for entry in self._entries.values() if entry.record}
            self._sweeper.sweep(current_versions | set(in_use))

    def _requeue_lost_versions(self) -> None:
        """A version may have been removed by hand, or by a process of the first release."""
        stored_versions = self.store.stored_versions()
        for entry in self._entries.values():
            if entry.record and entry.record.version not in stored_versions:
                entry.record = None
                entry.attempted = False


def _may_be_unfinished(source: AdapterSource, error: NemoserveError) -> bool:
    """Whether files that failed to convert could be the first part of a good adapter that is being copied in."""
    if isinstance(error, UnsupportedError) or source.content is None:
        return False
    if not isinstance(source.content, Blob):  # Any file of a folder may be yet to come.
        return True
    try:
        return _may_become_an_archive(source.content)
    except NemoserveError:
        return True


def _may_become_an_archive(file: Blob) -> bool:
    head = file.head(_TAR_HEADER_BYTES)
    is_blank = not head.strip(b"\0")
    # The start of a tar is a tar, once its first header is there. That begins with a member's name, such as "./".
    is_partial_header = len(head) < _TAR_HEADER_BYTES and head.startswith(b".")
    return is_archive(file) or is_blank or is_partial_header
