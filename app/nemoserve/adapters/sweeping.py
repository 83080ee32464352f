"""Remove the adapter versions that no process uses.

Each process lists the versions that it uses in a file under `leases/`, which it keeps locked for as long as it lives.
That is one open file, however many adapters there are.
"""

import fcntl
import os
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress

from nemoserve.adapters.store import AdapterStore
from nemoserve.storage.publishing import remove_abandoned

# An unused version stays this long, for an ingress or a Converter of which this one has yet to hear.
KEEP_UNUSED_S = 30
# One that a record names stays this long, for a service that is down, or whose Converter is, and that may come back.
KEEP_RECORDED_S = 86400


class Sweeper:
    """Holds this process's lease in an adapter store, and removes the versions that no lease lists."""

    def __init__(self, store: AdapterStore, clock: Callable[[], float]) -> None:
        self._store = store
        self._clock = clock
        self._lease_descriptor: int | None = None
        self._leased_versions: set[str] = set()
        self._unused_since: dict[str, float] = {}  # By version.
        self._swept_at = clock()

    def sweep(self, needed_versions: set[str]) -> None:
        """Lease the versions that this process needs. Then, unless the store is busy, remove those that none needs."""
        try:
            self._write_lease(needed_versions)
        finally:  # A disk too full for the lease is in need of a sweep.
            with suppress(BlockingIOError), self._store.locked(fcntl.LOCK_EX | fcntl.LOCK_NB):
                self._remove_unused(needed_versions | self._read_live_leases())
                remove_abandoned(self._store.staging, "*")

    def _write_lease(self, versions: set[str]) -> None:
        if versions == self._leased_versions:
            return
        with self._store.locked():
            if self._lease_descriptor is None:
                path = self._store.leases / uuid.uuid4().hex
                self._lease_descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
                weakref.finalize(self, os.close, self._lease_descriptor)
                fcntl.flock(self._lease_descriptor, fcntl.LOCK_EX)
            # It is written in place, since the lock is on this very file.
            with open(self._lease_descriptor, "r+", closefd=False) as file:
                file.seek(0)
                file.write("\n".join(versions))
                file.truncate()
            os.fsync(self._lease_descriptor)
        self._leased_versions = versions

    def _read_live_leases(self) -> set[str]:
        """Return the versions that living processes have leased, and remove the leases of those that have ended."""
        versions = set()
        for path in self._store.leases.iterdir():
            with open(path) as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:  # Its process still holds the lock.
                    versions.update(file.read().split())
                else:
                    path.unlink()
        return versions

    def _remove_unused(self, used_versions: set[str]) -> None:
        now = self._clock()
        unused = set(os.listdir(self._store.versions)) - used_versions
        self._unused_since = {version: self._unused_since.get(version, now) for version in unused}
        candidates = self._unused_for(KEEP_UNUSED_S, now)
        if not candidates or now - self._swept_at < KEEP_UNUSED_S:  # Reading every record is too much for every scan.
            return
        self._swept_at = now

        records = self._store.read_records()
        recorded = {record.version for record in records}
        spared = recorded - self._unused_for(KEEP_RECORDED_S, now)
        expired = candidates - spared
        for version in expired:
            self._store.remove_version(version)
        for record in records:
            if record.version in expired:
                self._store.remove_record(record.name, record.origin)

    def _unused_for(self, seconds: float, now: float) -> set[str]:
        """The versions that nothing has used for at least so long."""
        return {version for version, since in self._unused_since.items() if now - since >= seconds}
