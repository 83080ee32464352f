"""Begin a batch, or go on with the one that its output holds. The files may be on a disk or in a bucket."""

import fcntl
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO

from blake3 import blake3

from nemoserve.batch.bucket_copy import bucket_copy, saving_records
from nemoserve.batch.index import LineIndex
from nemoserve.batch.journal import Journal, beside
from nemoserve.batch.lines import Line, read_lines
from nemoserve.batch.wrong_formats import FormatCheck
from nemoserve.errors import ConfigError, OutputError
from nemoserve.storage.addresses import is_address
from nemoserve.storage.locations import store_of
from nemoserve.storage.publishing import writing_to

_READ_BYTES = 8 * 2**20


@contextmanager
def open_journal(source: str | Path, output: str | Path, *, restart: bool) -> Iterator[Journal]:
    """Open the batch of a file of requests. `restart` discards what `output` holds."""
    if _resolved(source) == _resolved(output):
        raise OutputError(f"{output} is the input. Choose another output.")
    with (
        _open_input(str(source)) as file,
        open_journal_of(str(source), _checked_lines(str(source), file), str(output), restart=restart) as journal,
    ):
        yield journal


@contextmanager
def open_journal_of(name: str, lines: Iterable[tuple[Line, bytes]], output: str, *, restart: bool) -> Iterator[Journal]:
    """Open the batch of any lines. Each comes with the text by which a later run knows it again."""
    output = _resolved(output)
    with ExitStack() as cleanup:
        copy = cleanup.enter_context(bucket_copy(output)) if "://" in output else None
        path = copy.working_file if copy else Path(output)
        if path.exists() and not path.is_file():
            raise OutputError(f"{output} is not a plain file. Choose another output.")
        with writing_to(path.parent):
            cleanup.enter_context(_lock_output(path))
            index = cleanup.enter_context(closing(LineIndex(beside(path, "index"))))
            input_digest = _index_lines(lines, index)
            if restart:
                path.unlink(missing_ok=True)
            if copy and restart:
                copy.discard()
            elif copy:
                copy.restore()
            journal = Journal(path, output, index, copy)
            journal.begin(name, input_digest)
        journal.read_records()
        if copy:
            cleanup.enter_context(saving_records(copy))
        yield journal


def _resolved(location: str | Path) -> str:
    return store_of(str(location))[1] if is_address(str(location)) else str(Path(location).resolve())


def _open_input(source: str) -> IO[bytes]:
    if is_address(source):
        store, url = store_of(source)
        file = store.file(url)
        if file is None:
            raise store.missing(url)
        return file.open(_READ_BYTES)
    try:
        return open(source, "rb")  # It may be a pipe.
    except OSError as error:
        raise ConfigError(f"Cannot read {source}: {error.strerror}. Check the path.") from None


def _checked_lines(name: str, file: IO[bytes]) -> Iterator[tuple[Line, bytes]]:
    format_check = FormatCheck(name)
    for line, text in read_lines(file):
        format_check.see(line, text)
        yield line, text
    format_check.finish()


def _index_lines(lines: Iterable[tuple[Line, bytes]], index: LineIndex) -> str:
    """Returns a digest of the lines, which saving the file with other line ends does not change."""
    digest = blake3()

    def digested() -> Iterator[Line]:
        for line, text in lines:
            digest.update(text + b"\n")
            yield line

    index.add_lines(digested())
    return digest.hexdigest()


@contextmanager
def _lock_output(output: Path) -> Iterator[None]:
    output.parent.mkdir(parents=True, exist_ok=True)
    path = beside(output, "lock")
    with open(path, "ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OutputError(f"Another batch is writing to {output}. Wait for it, or choose another output.") from None
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
