"""One model's converted adapters in a bucket. The local folder is then only a place to convert in.

versions/<digest>/   a sealed folder
records/<digest>     as on a disk
leases/<process>     the versions that a process uses. It writes this again now and then, for as long as it lives
"""

import json
import math
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from nemoserve.adapters.base import AdapterBase
from nemoserve.adapters.store import AdapterRecord, AdapterStore
from nemoserve.conversion.bucket_cache import IN_USE_FOR_S, USE_INTERVAL_S
from nemoserve.conversion.manifest import digest_of
from nemoserve.errors import CheckpointError, ConfigError, NemoserveError
from nemoserve.storage.blobs import Blob, Tree
from nemoserve.storage.buckets import CONNECTIONS, RemoteStore
from nemoserve.storage.disk import LocalStore
from nemoserve.storage.publishing import remove_abandoned
from nemoserve.storage.sealed_folders import SEAL_FILE, require_seal, sealed_files, upload_sealed


class BucketAdapterStore(AdapterStore):
    def __init__(self, url: str, folder: Path, base: AdapterBase, max_rank: int, dtype: str) -> None:
        super().__init__(folder, base, max_rank, dtype)
        self._url = url
        self._bucket = RemoteStore(url)
        self._lease = f"{url}/leases/{uuid.uuid4().hex}"
        self._leased: set[str] | None = None
        self._swept_at = -math.inf
        self._sealed: set[str] | None = None  # The finished versions. Listing them is too much for every scan.

    @property
    def versions_location(self) -> str:
        return f"{self._url}/versions"

    def stored_versions(self) -> set[str]:
        if self._sealed is None:
            paths = self._bucket.objects(self.versions_location)
            self._sealed = {path.partition("/")[0] for path in paths if path.endswith(f"/{SEAL_FILE}")}
        return self._sealed

    def read_records(self) -> list[AdapterRecord]:
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            records = pool.map(_read_record, self._bucket.listing(f"{self._url}/records").files.values())
            return [record for record in records if record]

    def write_record(self, record: AdapterRecord) -> None:
        self._bucket.write(self._record_url(record.name, record.origin), json.dumps(record._asdict()).encode())

    def remove_record(self, name: str, origin: str | None) -> None:
        with suppress(NemoserveError):  # A record of files that are gone is dropped again at the next start.
            self._bucket.remove_file(self._record_url(name, origin))

    def sweep(self, needed_versions: set[str]) -> None:
        """Lease the versions that this process needs, and now and then remove those that none has needed of late."""
        is_due = time.monotonic() - self._swept_at >= USE_INTERVAL_S
        with suppress(NemoserveError):  # In an outage nobody else can remove them either.
            if is_due or needed_versions != self._leased:
                self._bucket.write(self._lease, "\n".join(sorted(needed_versions)).encode())
                self._leased = needed_versions
            if is_due:
                self._swept_at = time.monotonic()
                self._remove_unused()
                remove_abandoned(self.staging, "*")

    def _publish(self, staging: Path, version: str) -> None:
        upload_sealed(LocalStore().tree(str(staging), 1), f"{self.versions_location}/{version}", about={})
        self.stored_versions().add(version)

    def _files_of(self, version: str) -> Tree:
        url = f"{self.versions_location}/{version}"
        return sealed_files(url, require_seal(url))

    def _remove_unused(self) -> None:
        objects = self._bucket.objects(self._url)
        spared = {record.version for record in self.read_records()}
        last_written: dict[str, float] = {}
        sealed = set()
        for path, stored in objects.items():
            kind, _, name = path.partition("/")
            is_recent = time.time() - stored.modified < IN_USE_FOR_S
            if kind == "leases" and is_recent:
                spared.update(self._bucket.known_file(f"{self._url}/{path}", stored.size).text().split())
            elif kind == "leases":
                self._bucket.remove_file(f"{self._url}/{path}")
            elif kind == "versions":
                version, _, file_name = name.partition("/")
                last_written[version] = max(stored.modified, last_written.get(version, 0))
                if file_name == SEAL_FILE:
                    sealed.add(version)
        for version, written_at in last_written.items():
            if version not in spared and time.time() - written_at >= IN_USE_FOR_S:
                sealed.discard(version)
                self._bucket.remove_file(f"{self.versions_location}/{version}/{SEAL_FILE}")
                self._bucket.remove(f"{self.versions_location}/{version}")
        self._sealed = sealed

    def _record_url(self, name: str, origin: str | None) -> str:
        return f"{self._url}/records/{digest_of([name, origin])}"


def _read_record(file: Blob) -> AdapterRecord | None:
    """A record that is damaged, or has just been removed, costs only a conversion."""
    with suppress(CheckpointError, ConfigError, TypeError):
        return AdapterRecord(**file.json())
    return None
