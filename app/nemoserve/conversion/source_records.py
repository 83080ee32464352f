"""Remember which cached model a checkpoint gave, so that a second start finds it without reading the checkpoint.

A model in the cache is named by its content, which takes a read of every weight to learn. A record is the shortcut. It
is named by what a listing tells of the checkpoint's files, such as their paths, sizes and dates, and by the options.
"""

import json
from pathlib import Path
from typing import TypedDict, cast

from nemoserve.checkpoint.source import CheckpointSource
from nemoserve.config import WeightStorage
from nemoserve.conversion.manifest import digest_of
from nemoserve.conversion.mirroring import files_to_mirror
from nemoserve.conversion.options import ConversionOptions
from nemoserve.storage.blobs import stamps
from nemoserve.storage.publishing import publish_text

# Raise it when a correction changes what the same source converts to, so that each cached model is looked at afresh.
CONVERTER_REVISION = 2
_KEY_VERSION = 1


class SourceRecord(TypedDict, total=False):
    """The content of a record. It is empty where there is none."""

    model: str  # The name of the model's folder.
    checkpoint: str  # As the user gave it.
    revision: int  # The `CONVERTER_REVISION` that found the model to be right. The first release recorded none.
    notes: list[str]  # What the user is told at each start.


def source_key(
    source: CheckpointSource, options: ConversionOptions, storage: WeightStorage, merged: CheckpointSource | None = None
) -> str:
    """The name of the record. It changes whenever one of the files or options may have."""
    file_stamps = [stamps(source.content), stamps(source.beside), stamps(options.tokenizer or {})]
    parts: list[object] = [_KEY_VERSION, file_stamps, options.record()]
    if merged is not None:
        parts.append(stamps(merged.content))
    if storage == "memory":
        parts.append("memory")
    if options.require_finite:
        parts.append("finite")
    # The first release left subfolders out of a mirror. Such a one must not be found again.
    if source.hugging_face and any("/" in name for name in files_to_mirror(source)):
        parts.append("with subfolders")
    return digest_of(parts)


def read_source_record(path: Path) -> SourceRecord:
    """A record is only a shortcut, so a lost or torn one counts as none."""
    try:
        return cast(SourceRecord, dict(json.loads(path.read_bytes())))
    except (FileNotFoundError, ValueError):
        return {}


def write_source_record(path: Path, record: SourceRecord) -> None:
    """The caller holds the lock of the record's name, so nobody else writes to its draft."""
    publish_text(path, json.dumps(record), draft=path.with_suffix(".new"))
