"""List what the conversion cache holds, and remove what nothing uses."""

import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from nemoserve.conversion.cache_layout import CacheLayout
from nemoserve.conversion.source_records import read_source_record
from nemoserve.conversion.version_records import VersionRecords
from nemoserve.storage.publishing import writing_to

RESERVATION_S = 600  # A reservation that no lease has followed by then has lapsed.


@dataclass(frozen=True)
class CacheEntry:
    """A model in the cache, or the folder of a model's adapters."""

    folder: Path
    size: int  # In bytes.
    last_used: float  # In seconds since the epoch.
    in_use: bool  # Whether it is leased or reserved, or a followed run would start on it.
    sources: list[str]  # The checkpoints that gave this model. Adapters have none.


def list_entries(layout: CacheLayout) -> list[CacheEntry]:
    records = [read_source_record(path) for path in layout.sources.glob("*")]
    recorded = VersionRecords(str(layout.versions)).models_to_start_on()
    entries = []
    for folder in sorted([*layout.models.glob("*"), *layout.adapters.glob("*")]):
        with layout.try_lock(folder.name) as has_no_lease:
            checkpoints = {record["checkpoint"] for record in records if record.get("model") == folder.name}
            entry = CacheEntry(
                folder=folder,
                size=sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()),
                last_used=folder.stat().st_mtime,
                in_use=not has_no_lease or _is_reserved(layout, folder) or folder.name in recorded,
                sources=sorted(checkpoints),
            )
            entries.append(entry)
    return entries


def prune_cache(layout: CacheLayout, unused_for_s: float) -> list[CacheEntry]:
    """Remove the entries that nothing has used for so long, and the remains of killed conversions.

    Returns the entries that were removed.
    """
    with writing_to(layout.root):
        removed = _move_unused_to_staging(layout, unused_for_s)
        _clear_staging(layout)
        _remove_dangling_records(layout)
    return removed


def remove_if_unused(layout: CacheLayout, folder: Path) -> bool:
    with writing_to(layout.root), layout.try_lock(folder.name) as has_no_lease:
        if not has_no_lease or _is_reserved(layout, folder):
            return False
        if folder.exists():
            shutil.rmtree(folder.rename(layout.staging / folder.name))
        _remove_dangling_records(layout)
    return True


def _move_unused_to_staging(layout: CacheLayout, unused_for_s: float) -> list[CacheEntry]:
    """An entry is renamed before it is deleted, so that half of it never looks whole."""
    moved = []
    for entry in list_entries(layout):
        # The listing may be out of date already, so this looks again under the lock.
        with layout.try_lock(entry.folder.name) as has_no_lease:
            is_unused = not entry.in_use and has_no_lease and not _is_reserved(layout, entry.folder)
            if is_unused and time.time() - entry.last_used >= unused_for_s:
                entry.folder.rename(layout.staging / entry.folder.name)
                moved.append(entry)
    return moved


def _clear_staging(layout: CacheLayout) -> None:
    """A conversion under way holds the lock of its staging folder's name, and so is spared."""
    for folder in layout.staging.glob("*"):
        with layout.try_lock(folder.name) as is_abandoned:
            if is_abandoned:
                shutil.rmtree(folder)


def _remove_dangling_records(layout: CacheLayout) -> None:
    for path in layout.sources.glob("*"):
        model = read_source_record(path).get("model")
        if model and not (layout.models / model).exists():
            path.unlink(missing_ok=True)


def _is_reserved(layout: CacheLayout, folder: Path) -> bool:
    try:
        reserved_at = layout.reservation_file(folder).stat().st_mtime
    except FileNotFoundError:
        return False
    return time.time() - reserved_at < RESERVATION_S
