"""A batch's progress. The output is the record of what is done, and `OUTPUT.progress` says what it was made from."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, TypedDict, cast

from nemoserve.batch.bucket_copy import BucketCopy
from nemoserve.batch.index import LineIndex, RecordSpan
from nemoserve.batch.lines import is_error_record, position_of
from nemoserve.errors import OutputError
from nemoserve.storage.publishing import durable_file, writing_to

FORMAT_VERSION = 1
START_OVER = "Choose another output, or add --restart to discard this one."


class _Progress(TypedDict):
    """The content of `OUTPUT.progress`."""

    format_version: int
    input: str  # A digest of the input's lines.
    models: dict[str, str]  # The fingerprint of each model and adapter, by the name that lines use.


class Journal:
    """The output of a running batch. Records are added as they come, and put in order at the end."""

    def __init__(self, path: Path, name: str, index: LineIndex, copy: BucketCopy | None) -> None:
        """`name` is the output as the user gave it. If that is in a bucket, `path` is the working file of `copy`."""
        self.path = path
        self.index = index
        self._name = name
        self._copy = copy

    def begin(self, input_name: str, input_digest: str) -> None:
        """Take up the progress of the records that are there, if they answer this very input."""
        self._progress = _Progress(format_version=FORMAT_VERSION, input=input_digest, models={})
        if not self.path.exists() or not self.path.stat().st_size:
            return
        try:
            stored = dict(json.loads(beside(self.path, "progress").read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            raise OutputError(f"{self._name} exists, and no batch's progress lies beside it. {START_OVER}") from None
        version = stored.get("format_version")
        if version != FORMAT_VERSION:
            raise OutputError(f"The progress of {self._name} has the version {version}. Upgrade nemoserve.")
        if stored["input"] != input_digest:
            raise OutputError(f"{input_name} has changed since {self._name} was begun. {START_OVER}")
        self._progress = cast(_Progress, stored)

    def require_same_models(self, fingerprints: Mapping[str, str], answered: Mapping[str, int]) -> None:
        """Refuse to add to the records of a model that has since changed. One that has none yet may change freely."""
        for name, fingerprint in fingerprints.items():
            if answered[name] and self._progress["models"].get(name) != fingerprint:
                raise OutputError(
                    f"The model {name!r} or its settings have changed since it gave {answered[name]} of the records in "
                    f"{self._name}. {START_OVER}"
                )
        self._progress["models"] = dict(fingerprints)
        self._save_progress()

    def append(self, records: bytes) -> None:
        with writing_to(self.path.parent), open(self.path, "ab") as file:
            file.write(records)

    def read_records(self) -> None:
        """Bring the index up to date with the output, and cut off what a kill left of a last record."""
        with writing_to(self.path.parent), open(self.path, "a+b") as file:
            file.seek(0)
            self.index.add_records(self._whole_records(file))

    def _whole_records(self, file: IO[bytes]) -> Iterator[RecordSpan]:
        line_count = self.index.count("lines")
        start = 0
        for record in file:
            position = position_of(record)
            if position is not None and 1 <= position <= line_count:
                yield RecordSpan(position, start, len(record))
            elif not record.endswith(b"\n"):
                file.truncate(start)
            elif record.strip() and b"\0" not in record:  # A power cut may leave zeros.
                raise OutputError(f"{self._name} has a line that this batch did not write. {START_OVER}")
            start += len(record)

    def finish(self) -> int:
        """Put the records in the order of the input. Returns how many of them are errors."""
        self.read_records()
        if self._copy:
            self._copy.stop_saving_records()
        errors = 0
        draft = beside(self.path, "sorting")
        with writing_to(self.path.parent), open(self.path, "rb") as unsorted:
            with open(draft, "wb") as file:
                for span in self.index.records():
                    record = os.pread(unsorted.fileno(), span.size, span.start)
                    file.write(record)
                    errors += is_error_record(record)
                file.flush()
                os.fsync(file.fileno())
            draft.rename(self.path)
        if self._copy:
            self._copy.publish()
        return errors

    def _save_progress(self) -> None:
        content = json.dumps(self._progress, indent=2).encode()
        if self._copy:
            self._copy.save_progress(content)
        draft = beside(self.path, "progress.new")
        with writing_to(self.path.parent):
            with durable_file(draft) as write:
                write(content)
            draft.rename(beside(self.path, "progress"))


def beside(output: Path, suffix: str) -> Path:
    return output.with_name(f"{output.name}.{suffix}")
