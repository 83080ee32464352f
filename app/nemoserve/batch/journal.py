"""A batch's progress. The output is the record of what is done, and `OUTPUT.progress` says what it was made from."""

import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO, TypedDict, cast

from blake3 import blake3

from nemoserve.batch.index import LineIndex, RecordSpan
from nemoserve.batch.lines import Line, is_error_record, position_of, read_lines
from nemoserve.batch.wrong_formats import FormatCheck
from nemoserve.errors import ConfigError, OutputError
from nemoserve.storage.addresses import is_address
from nemoserve.storage.publishing import durable_file, writing_to

FORMAT_VERSION = 1
_START_OVER = "Choose another output, or add --restart to discard this one."


class _Progress(TypedDict):
    """The content of `OUTPUT.progress`."""

    format_version: int
    input: str  # A digest of the input's lines.
    models: dict[str, str]  # The fingerprint of each model and adapter, by the name that lines use.


class Journal:
    """The output of a running batch. Records are added as they come, and put in order at the end."""

    def __init__(self, output: Path, index: LineIndex, progress: _Progress) -> None:
        self.index = index
        self._output = output
        self._progress = progress

    def require_same_models(self, fingerprints: Mapping[str, str], answered: Mapping[str, int]) -> None:
        """Refuse to add to the records of a model that has since changed. One that has none yet may change freely."""
        for name, fingerprint in fingerprints.items():
            if answered[name] and self._progress["models"].get(name) != fingerprint:
                raise OutputError(
                    f"The model {name!r} or its settings have changed since it gave {answered[name]} of the records in "
                    f"{self._output}. {_START_OVER}"
                )
        self._progress["models"] = dict(fingerprints)
        self._save_progress()

    def append(self, records: bytes) -> None:
        with writing_to(self._output.parent), open(self._output, "ab") as file:
            file.write(records)

    def read_records(self) -> None:
        """Bring the index up to date with the output, and cut off what a kill left of a last record."""
        with writing_to(self._output.parent), open(self._output, "a+b") as file:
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
                raise OutputError(f"{self._output} has a line that this batch did not write. {_START_OVER}")
            start += len(record)

    def finish(self) -> int:
        """Put the records in the order of the input. Returns how many of them are errors."""
        self.read_records()
        errors = 0
        draft = _beside(self._output, "sorting")
        with writing_to(self._output.parent), open(self._output, "rb") as unsorted:
            with open(draft, "wb") as file:
                for span in self.index.records():
                    record = os.pread(unsorted.fileno(), span.size, span.start)
                    file.write(record)
                    errors += is_error_record(record)
                file.flush()
                os.fsync(file.fileno())
            draft.rename(self._output)
        return errors

    def _save_progress(self) -> None:
        draft = _beside(self._output, "progress.new")
        with writing_to(self._output.parent):
            with durable_file(draft) as write:
                write(json.dumps(self._progress, indent=2).encode())
            draft.rename(_beside(self._output, "progress"))


@contextmanager
def open_journal(source: Path, output: Path, *, restart: bool) -> Iterator[Journal]:
    """Begin a batch, or go on with the one that `output` holds. `restart` discards that one."""
    for path in (source, output):
        if is_address(str(path)):
            raise ConfigError(f"{path} is not a local file. A batch reads and writes only those: copy or mount it.")
    output = output.resolve()
    if output == source.resolve() or (output.exists() and not output.is_file()):
        raise OutputError(f"{output} is the input, or not a plain file. Choose another output.")
    with ExitStack() as cleanup:
        try:
            file = cleanup.enter_context(open(source, "rb"))
        except OSError as error:
            raise ConfigError(f"Cannot read {source}: {error.strerror}. Check the path.") from None
        with writing_to(output.parent):
            cleanup.enter_context(_lock_output(output))
            index = cleanup.enter_context(closing(LineIndex(_beside(output, "index"))))
            input_digest = _index_input(source, file, index)
            progress = _Progress(format_version=FORMAT_VERSION, input=input_digest, models={})
            if restart:
                output.unlink(missing_ok=True)
            elif output.exists() and output.stat().st_size:
                progress = _earlier_progress(source, output, input_digest)
        journal = Journal(output, index, progress)
        journal.read_records()
        yield journal


@contextmanager
def _lock_output(output: Path) -> Iterator[None]:
    output.parent.mkdir(parents=True, exist_ok=True)
    path = _beside(output, "lock")
    with open(path, "ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OutputError(f"Another batch is writing to {output}. Wait for it, or choose another output.") from None
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _index_input(source: Path, file: IO[bytes], index: LineIndex) -> str:
    """Returns a digest of the lines, which saving the file with other line ends does not change."""
    digest = blake3()
    format_check = FormatCheck(str(source))

    def lines() -> Iterator[Line]:
        for line, text in read_lines(file):
            format_check.see(line, text)
            digest.update(text + b"\n")
            yield line

    index.add_lines(lines())
    format_check.finish()
    return digest.hexdigest()


def _earlier_progress(source: Path, output: Path, input_digest: str) -> _Progress:
    try:
        stored = dict(json.loads(_beside(output, "progress").read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        raise OutputError(f"{output} exists, and no batch's progress lies beside it. {_START_OVER}") from None
    version = stored.get("format_version")
    if version != FORMAT_VERSION:
        raise OutputError(f"The progress of {output} has the version {version}. Upgrade nemoserve.")
    if stored["input"] != input_digest:
        raise OutputError(f"{source} has changed since {output} was begun. {_START_OVER}")
    return cast(_Progress, stored)


def _beside(output: Path, suffix: str) -> Path:
    return output.with_name(f"{output.name}.{suffix}")
