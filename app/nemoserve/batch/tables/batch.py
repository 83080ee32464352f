"""The files of one batch over a table.

The rows are answered as the lines of any batch are, into `OUTPUT.records`. The output itself is written at the end.
"""

import os
import posixpath
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO

from nemoserve.batch.journal import START_OVER, Journal
from nemoserve.batch.opening import open_journal_of
from nemoserve.batch.tables.files import ENDINGS, find_table, format_of
from nemoserve.batch.tables.reading import read_chunks
from nemoserve.batch.tables.requests import RowRequests, response_and_error
from nemoserve.batch.tables.writing import Answer, Columns, write_table
from nemoserve.errors import OutputError
from nemoserve.storage.buckets import RemoteStore
from nemoserve.storage.locations import store_of
from nemoserve.storage.publishing import writing_to
from nemoserve.storage.sealed_folders import scratch_file

_FILE_IN_A_FOLDER = "part-00000"


class TableBatch:
    def __init__(self, source: str, output: str, requests: RowRequests) -> None:
        """An `output` that has no ending is a folder. It gets one file, in the format of the input."""
        self._table = find_table(source)
        self._requests = requests
        self._store, path = store_of(output)
        self._records = f"{path}.records"
        own_format = format_of(path)
        if own_format is None and "." in posixpath.basename(path) and not output.endswith("/"):
            raise OutputError(f"{output} must end in {ENDINGS}, or be a folder.")
        self._format = own_format or self._table.format
        if self._format.kind == "parquet":
            if own_format and own_format.is_gzipped:
                raise OutputError(f"Parquet is compressed already. Leave .gz out of {output}.")
            self._format = self._format._replace(is_gzipped=False)
        self.output = path if own_format else f"{path}/{_FILE_IN_A_FOLDER}{self._format.ending}"
        if f"{self.output}/".startswith(f"{self._table.location}/"):
            raise OutputError(f"{self.output} is the input, or lies in its folder. Choose another output.")
        self._columns = Columns(self._format)

    def open_journal(self, *, restart: bool) -> AbstractContextManager[Journal]:
        is_ours = self._store.file(f"{self._records}.progress")
        if self._store.file(self.output) and not is_ours and not restart:
            raise OutputError(f"{self.output} exists, and no batch's progress lies beside it. {START_OVER}")
        name = self._table.location
        lines = self._requests.lines(self._columns.gathering(read_chunks(self._table), name), name)
        return open_journal_of(name, lines, self._records, restart=restart)

    def write_output(self, journal: Journal) -> None:
        """Join the records of a finished journal to the rows."""
        sample = next((response for response, _ in _answers(journal) if response is not None), None)
        with self._new_output() as file:
            write_table(file, self._format, read_chunks(self._table), _answers(journal), self._columns, sample)
            self._table.refuse_if_changed()

    @contextmanager
    def _new_output(self) -> Iterator[IO[bytes]]:
        """Yield a file that becomes the output if the block succeeds."""
        if isinstance(self._store, RemoteStore):
            with scratch_file() as file:
                yield file
                self._store.upload(file, self.output)
            return
        output = Path(self.output)
        draft = output.with_name(f".{output.name}.partial")
        with writing_to(output.parent):
            output.parent.mkdir(parents=True, exist_ok=True)
            try:
                with open(draft, "wb") as file:
                    yield file
                    file.flush()
                    os.fsync(file.fileno())
                draft.rename(output)
            finally:
                draft.unlink(missing_ok=True)


def _answers(journal: Journal) -> Iterator[Answer]:
    with open(journal.path, "rb") as records:
        yield from map(response_and_error, records)
