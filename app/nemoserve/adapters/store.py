"""One model's converted adapters in the cache. Several processes may share it, with different sources and limits.

versions/<digest>/   an adapter, named by its content and never changed
records/<digest>     the version that a name and its origin last had, which outlives a broken replacement and a restart
names/<digest>       the same from the first release, which knew a name by no origin and did not check its values
leases/, lock        the versions that each living process uses: see `sweeping`
staging/             conversions and uploads under way
"""

import fcntl
import json
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from nemoserve.adapters.base import AdapterBase
from nemoserve.adapters.peft import read_peft
from nemoserve.adapters.planning import plan_adapter
from nemoserve.adapters.values import require_finite
from nemoserve.checkpoint.source import CheckpointSource
from nemoserve.conversion.manifest import digest_of, may_be_garbled
from nemoserve.conversion.model_plan import ConversionOptions
from nemoserve.conversion.writing import write_plan, writing_to
from nemoserve.errors import CheckpointError, UnsupportedError
from nemoserve.storage.disk import LocalStore

ABANDONED_AFTER_S = 3600


class StoredAdapter(NamedTuple):
    name: str
    stamp: str  # Of the files that it was converted from.
    version: str
    rank: int
    origin: str | None = None  # Its location in the config, or else the `adapter_dir`.
    finite_in: str | None = None  # The dtype that its values were checked for.


class AdapterStore:
    def __init__(self, folder: Path, base: AdapterBase, max_rank: int, dtype: str = "float32") -> None:
        """`dtype` is the one in which the engine holds adapters."""
        self.folder, self.dtype = folder, dtype
        self._base = base
        self._max_rank = max_rank
        self.versions, self.staging, self.leases = folder / "versions", folder / "staging", folder / "leases"
        self._records, self._first_release_records = folder / "records", folder / "names"
        with writing_to(folder):
            for each in (self.versions, self.staging, self.leases, self._records, self._first_release_records):
                each.mkdir(parents=True, exist_ok=True)

    def convert(self, located: CheckpointSource) -> tuple[str, int]:
        """The adapter's version and rank."""
        staging = self.staging / uuid.uuid4().hex
        with writing_to(self.staging):
            staging.mkdir()
            try:
                plan = plan_adapter(located, self._base, ConversionOptions(), staging, self._max_rank)
                require_finite(plan.lora, self.dtype)
                manifest = write_plan(plan, staging)
                located.refuse_if_changed()
                version = digest_of([manifest["tensors"], manifest["files"]])
                self._publish(staging, version)
                return version, plan.lora.rank
            finally:
                shutil.rmtree(staging, ignore_errors=True)

    def _publish(self, staging: Path, version: str) -> None:
        try:
            staging.rename(self.versions / version)
        except OSError:
            if not (self.versions / version).is_dir():  # Else the same bytes are there already.
                raise

    def records(self) -> list[StoredAdapter]:
        """Those of every process."""
        found = []
        for path in [*self._first_release_records.iterdir(), *self._records.iterdir()]:
            with suppress(FileNotFoundError, ValueError, TypeError):  # A torn record costs only a conversion.
                found.append(StoredAdapter(**json.loads(path.read_bytes())))
        return found

    def fits(self, record: StoredAdapter) -> bool:
        return record.rank <= self._max_rank and (self.versions / record.version).is_dir()

    def is_sound(self, version: str) -> bool:
        """For a version that was stored without the checks of `convert`."""
        files = LocalStore().tree(str(self.versions / version), 1)
        try:
            require_finite(read_peft(files), self.dtype)
        except (CheckpointError, UnsupportedError, KeyError):  # A version that is damaged is of no use either.
            return False
        return not may_be_garbled(self.versions / version)

    def remember(self, record: StoredAdapter) -> None:
        draft = self.staging / uuid.uuid4().hex
        with writing_to(self._records):
            try:
                draft.write_text(json.dumps(record._asdict()))
                draft.rename(self._path_of(record.name, record.origin))
            finally:
                draft.unlink(missing_ok=True)

    def forget(self, name: str, origin: str | None) -> None:
        self._path_of(name, origin).unlink(missing_ok=True)

    def _path_of(self, name: str, origin: str | None) -> Path:
        if origin is None:
            return self._first_release_records / digest_of(name)
        return self._records / digest_of([name, origin])

    def remove(self, version: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree((self.versions / version).rename(self.staging / uuid.uuid4().hex))

    @contextmanager
    def locked(self, operation: int = fcntl.LOCK_SH) -> Iterator[None]:
        """Shared, it keeps every process from sweeping, as from a conversion until its record is written."""
        with writing_to(self.folder):
            lock = open(self.folder / "lock", "a+b")  # noqa: SIM115
        with lock:
            fcntl.flock(lock, operation)
            yield


def remove_abandoned(folder: Path, pattern: str) -> None:
    for path in folder.glob(pattern):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > ABANDONED_AFTER_S:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
