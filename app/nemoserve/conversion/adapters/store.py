"""One model's converted adapters in the cache.

versions/<digest>/   an adapter, named by its content and never changed
names/<digest>       the version that a name last had, so that it outlives a broken replacement and a restart
staging/             conversions and uploads under way
"""

import json
import shutil
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nemoserve.checkpoint.locations import Located
from nemoserve.conversion.adapters.base import Base
from nemoserve.conversion.adapters.planning import plan_adapter
from nemoserve.conversion.manifest import digest_of
from nemoserve.conversion.planning import Options
from nemoserve.conversion.writing import write_product, writing_to

ABANDONED_AFTER_S = 3600


class Record(NamedTuple):
    name: str
    stamp: str  # Of the files that it was converted from.
    version: str
    rank: int


class AdapterStore:
    def __init__(self, folder: Path, base: Base, max_rank: int) -> None:
        self._base = base
        self._max_rank = max_rank
        self.versions, self._names, self.staging = (folder / name for name in ("versions", "names", "staging"))
        with writing_to(folder):
            for each in (self.versions, self._names, self.staging):
                each.mkdir(parents=True, exist_ok=True)

    def convert(self, located: Located) -> tuple[str, int]:
        """The adapter's version and rank."""
        staging = self.staging / uuid.uuid4().hex
        with writing_to(self.staging):
            staging.mkdir()
            try:
                plan = plan_adapter(located, self._base, Options(), staging, self._max_rank)
                manifest = write_product(plan, staging)
                located.refuse_if_changed()
                version = digest_of([manifest["tensors"], manifest["files"]])
                if not (self.versions / version).exists():
                    staging.rename(self.versions / version)
                return version, plan.lora.rank
            finally:
                shutil.rmtree(staging, ignore_errors=True)

    def records(self) -> list[Record]:
        found = []
        for path in self._names.iterdir():
            with suppress(OSError, ValueError, TypeError):  # A torn record costs only a conversion.
                found.append(Record(**json.loads(path.read_bytes())))
        return [each for each in found if each.rank <= self._max_rank and (self.versions / each.version).is_dir()]

    def remember(self, record: Record) -> None:
        with writing_to(self._names):
            (draft := self.staging / uuid.uuid4().hex).write_text(json.dumps(record._asdict()))
            draft.rename(self._names / digest_of(record.name))

    def forget(self, name: str) -> None:
        (self._names / digest_of(name)).unlink(missing_ok=True)

    def remove(self, version: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree((self.versions / version).rename(self.staging / uuid.uuid4().hex))


def remove_abandoned(folder: Path, pattern: str) -> None:
    for path in folder.glob(pattern):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > ABANDONED_AFTER_S:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
