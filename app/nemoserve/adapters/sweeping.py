"""Remove the adapter versions that no process uses.

Each process lists the versions that it uses in a file under `leases/`, which it keeps locked for as long as it lives.
That is one open file, however many adapters there are.
"""

import fcntl
import os
import uuid
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress

from nemoserve.adapters.store import AdapterStore, remove_abandoned

KEEP_UNUSED_S = 30  # For an ingress or a Converter of which this one has yet to hear.
KEEP_RECORDED_S = 86400  # For a service that is down, or whose Converter is, and that may come back.


class Sweeper:
    def __init__(self, store: AdapterStore, clock: Callable[[], float]) -> None:
        self._store = store
        self._clock = clock
        self._lease: int | None = None
        self._leased: set[str] = set()
        self._unused_since: dict[str, float] = {}
        self._swept_at = clock()

    def sweep(self, used: set[str]) -> None:
        """`used` are the versions that this process needs."""
        try:
            self._lease_versions(used)
        finally:  # A disk too full for the lease is in need of a sweep.
            with suppress(BlockingIOError), self._store.locked(fcntl.LOCK_EX | fcntl.LOCK_NB):
                self._remove_unused(used | self._leased_by_any())
                remove_abandoned(self._store.staging, "*")

    def _lease_versions(self, versions: set[str]) -> None:
        if versions == self._leased:
            return
        with self._store.locked():
            if self._lease is None:
                self._lease = os.open(self._store.leases / uuid.uuid4().hex, os.O_RDWR | os.O_CREAT, 0o666)
                weakref.finalize(self, os.close, self._lease)
                fcntl.flock(self._lease, fcntl.LOCK_EX)
            with open(self._lease, "r+", closefd=False) as file:  # In place, since the lock is on this very file.
                file.seek(0)
                file.write("\n".join(versions))
                file.truncate()
            os.fsync(self._lease)
        self._leased = versions

    def _leased_by_any(self) -> set[str]:
        versions = set()
        for path in self._store.leases.iterdir():
            with open(path) as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    versions.update(file.read().split())
                else:  # Its process has ended.
                    path.unlink()
        return versions

    def _remove_unused(self, used: set[str]) -> None:
        now = self._clock()
        unused = set(os.listdir(self._store.versions)) - used
        self._unused_since = {version: self._unused_since.get(version, now) for version in unused}
        due = {version for version, since in self._unused_since.items() if now - since >= KEEP_UNUSED_S}
        if due and now - self._swept_at >= KEEP_UNUSED_S:  # Reading every record is too much for every scan.
            self._swept_at = now
            self._remove(due, now)

    def _remove(self, versions: Iterable[str], now: float) -> None:
        records = self._store.records()
        recorded = {record.version for record in records}
        removed = {
            version
            for version in versions
            if version not in recorded or now - self._unused_since[version] >= KEEP_RECORDED_S
        }
        for version in removed:
            self._store.remove(version)
        for record in records:
            if record.version in removed:
                self._store.forget(record.name, record.origin)
