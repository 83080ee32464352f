"""One model's converted adapters in the cache. Several processes may share it, with different sources and limits.

versions/<digest>/   an adapter, named by its content and never changed
records/<digest>     the version that a name and its origin last had, which outlives a broken replacement and a restart
names/<digest>       the same from the first release, which knew a name by no origin and did not check its values
leases/, lock        the versions that each living process uses: see `sweeping`
staging/             conversions and uploads under way
"""

import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from nemoserve.adapters.base import AdapterBase, is_transposed
from nemoserve.adapters.peft import read_peft
from nemoserve.adapters.planning import plan_adapter
from nemoserve.adapters.values import require_finite
from nemoserve.checkpoint.source import CheckpointSource
from nemoserve.conversion.manifest import digest_of, may_be_garbled
from nemoserve.conversion.options import ConversionOptions
from nemoserve.conversion.writing import write_plan
from nemoserve.errors import CheckpointError, UnsupportedError
from nemoserve.storage.blobs import Tree
from nemoserve.storage.disk import LocalStore
from nemoserve.storage.publishing import publish_text, publish_unless_present, staging_folder, writing_to


class AdapterRecord(NamedTuple):
    """Which version an adapter's name stands for. The names of these fields are the keys of the stored file."""

    name: str
    stamp: str  # The `AdapterSource.stamp` of the files that it was converted from.
    version: str
    rank: int
    origin: str | None = None  # Its location in the config, or else the `adapter_dir`. The first release wrote none.
    finite_in: str | None = None  # The dtype that its values were checked for.


class AdapterStore:
    """Converts adapters for one base model, and keeps the results and the records of their names on the disk."""

    def __init__(self, folder: Path, base: AdapterBase, max_rank: int, dtype: str = "float32") -> None:
        """`dtype` is the one in which the engine holds adapters."""
        self.folder = folder
        self.dtype = dtype
        self.versions = folder / "versions"
        self.staging = folder / "staging"
        self.leases = folder / "leases"
        self._records = folder / "records"
        self._first_release_records = folder / "names"
        self._base = base
        self._max_rank = max_rank
        self.count_conversion: Callable[[str], None] = lambda outcome: None  # For the owner's metrics.
        with writing_to(folder):
            for subfolder in (self.versions, self.staging, self.leases, self._records, self._first_release_records):
                subfolder.mkdir(parents=True, exist_ok=True)

    @property
    def versions_location(self) -> str:
        """The folder or address under which each version lies."""
        return str(self.versions)

    def stored_versions(self) -> set[str]:
        return set(os.listdir(self.versions))

    def convert(self, source: CheckpointSource) -> tuple[str, int]:
        """Check an adapter and convert it into `versions`. Returns its version and its rank."""
        outcome = "refused"
        try:
            with writing_to(self.staging), staging_folder(self._new_staging_path()) as staging:
                plan = plan_adapter(source, self._base, ConversionOptions(), staging, self._max_rank)
                require_finite(plan.adapter, self.dtype)
                manifest = write_plan(plan, staging)
                source.refuse_if_changed()
                version = digest_of([manifest["tensors"], manifest["files"]])
                self._publish(staging, version)
            outcome = "converted"
            return version, plan.adapter.rank
        finally:
            self.count_conversion(outcome)

    def is_sound(self, version: str) -> bool:
        """Make the checks of `convert` on a version that was stored without them, or for another dtype."""
        folder = self.versions / version
        try:
            files = self._files_of(version)
            require_finite(read_peft(files, base_is_transposed=is_transposed(self._base.config)), self.dtype)
        except (CheckpointError, UnsupportedError, KeyError):  # A version that is damaged is of no use either.
            return False
        return not may_be_garbled(folder)

    def remove_version(self, version: str) -> None:
        """The version is renamed before it is deleted, so that half of it never looks whole."""
        with suppress(FileNotFoundError):
            renamed = (self.versions / version).rename(self._new_staging_path())
            shutil.rmtree(renamed)

    def read_records(self) -> list[AdapterRecord]:
        """Read all records, whichever process wrote them."""
        records = []
        for path in [*self._first_release_records.iterdir(), *self._records.iterdir()]:
            with suppress(FileNotFoundError, ValueError, TypeError):  # A torn record costs only a conversion.
                records.append(AdapterRecord(**json.loads(path.read_bytes())))
        return records

    def servable_records(self) -> list[AdapterRecord]:
        """The records whose versions are still there, and within this process's limit on the rank."""
        stored = self.stored_versions()
        return [record for record in self.read_records() if record.rank <= self._max_rank and record.version in stored]

    def write_record(self, record: AdapterRecord) -> None:
        path = self._record_path(record.name, record.origin)
        with writing_to(self._records):
            publish_text(path, json.dumps(record._asdict()), draft=self._new_staging_path())

    def remove_record(self, name: str, origin: str | None) -> None:
        self._record_path(name, origin).unlink(missing_ok=True)

    @contextmanager
    def locked(self, operation: int = fcntl.LOCK_SH) -> Iterator[None]:
        """Hold the store's lock, by this operation of `flock`.

        A sweep needs the lock to itself. So holding it shared keeps every process from sweeping, as is needed from a
        conversion until its record is written.
        """
        with writing_to(self.folder):
            lock = open(self.folder / "lock", "a+b")  # noqa: SIM115
        with lock:
            fcntl.flock(lock, operation)
            yield

    def _publish(self, staging: Path, version: str) -> None:
        publish_unless_present(staging, self.versions / version)

    def _files_of(self, version: str) -> Tree:
        return LocalStore().tree(str(self.versions / version), 1)

    def _record_path(self, name: str, origin: str | None) -> Path:
        if origin is None:
            return self._first_release_records / digest_of(name)
        return self._records / digest_of([name, origin])

    def _new_staging_path(self) -> Path:
        return self.staging / uuid.uuid4().hex
