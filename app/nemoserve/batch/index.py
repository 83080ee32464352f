"""A batch's lines, and which of them have a record. It is in SQLite so that memory does not grow with the input.

Each run builds it anew from the input and the output, so it is no stored format.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Literal, NamedTuple

from nemoserve.batch.lines import NO_CUSTOM_ID, Line

_CHUNK_BYTES = 2**20
_TABLES = f"""
    PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
    CREATE TABLE lines (position INTEGER PRIMARY KEY, {", ".join(Line._fields[1:])});
    CREATE TABLE ids (custom_id PRIMARY KEY, number) WITHOUT ROWID;
    CREATE TABLE records (position INTEGER PRIMARY KEY, start, size);
    CREATE VIEW pending AS SELECT * FROM lines WHERE position NOT IN records_by_position;
    CREATE VIEW records_by_position AS SELECT position FROM records;
"""
_INSERT_LINE = f"INSERT INTO lines VALUES ({', '.join('?' * len(Line._fields))})"


class RecordSpan(NamedTuple):
    """Where the record of one line lies in the output."""

    position: int  # That of the line.
    start: int
    size: int


class ModelUse(NamedTuple):
    """A model or one of its adapters, and how many valid lines ask for it."""

    model: str
    adapter: str | None
    pending: int
    done: int

    @property
    def name(self) -> str:
        """As the lines write it."""
        return self.model if self.adapter is None else f"{self.model}:{self.adapter}"


class LineIndex:
    def __init__(self, path: Path) -> None:
        self.path = path
        path.unlink(missing_ok=True)
        self._database = sqlite3.connect(path)
        self._database.executescript(_TABLES)

    def add_lines(self, lines: Iterable[Line]) -> None:
        with self._database:
            for line in lines:
                self._database.execute(_INSERT_LINE, self._with_unique_id(line))

    def _with_unique_id(self, line: Line) -> Line:
        """A line that repeats an earlier one's `custom_id` becomes an invalid line."""
        if line.custom_id == NO_CUSTOM_ID:
            return line
        self._database.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (line.custom_id, line.number))
        (first,) = self._database.execute("SELECT number FROM ids WHERE custom_id = ?", (line.custom_id,)).fetchone()
        if first == line.number:
            return line
        problem = f"Its custom_id {line.custom_id.decode()} is that of line {first}. Give each its own."
        return Line(line.position, line.number, problem=problem)

    def add_records(self, records: Iterable[RecordSpan]) -> None:
        """If a line has two records, the first counts."""
        with self._database:
            self._database.executemany("INSERT OR IGNORE INTO records VALUES (?, ?, ?)", records)

    def records(self) -> Iterator[RecordSpan]:
        """In the order of the input."""
        return map(RecordSpan._make, self._database.execute("SELECT * FROM records ORDER BY position"))

    def count(self, table: Literal["lines", "records"]) -> int:
        return int(self._database.execute(f"SELECT count(*) FROM {table}").fetchone()[0])

    def model_uses(self) -> list[ModelUse]:
        rows = self._database.execute(
            "SELECT model, adapter, count(*) - count(start), count(start) FROM lines LEFT JOIN records USING (position)"
            " WHERE problem IS NULL GROUP BY model, adapter"
        )
        return [ModelUse._make(row) for row in rows]

    def pending(self) -> Iterator[Line]:
        """The lines that have no record yet."""
        return map(Line._make, self._database.execute("SELECT * FROM pending"))

    def close(self) -> None:
        self._database.close()
        self.path.unlink(missing_ok=True)


def pending_chunks(path: Path, model: str, most_lines: int) -> Iterator[list[Line]]:
    """Read one model's pending lines from another process. It takes no lock, since nothing writes meanwhile."""
    with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as database:
        chunk: list[Line] = []
        chunk_bytes = 0
        for row in database.execute("SELECT * FROM pending WHERE model = ? AND problem IS NULL", (model,)):
            line = Line._make(row)
            chunk.append(line)
            chunk_bytes += len(line.body)
            if len(chunk) == most_lines or chunk_bytes >= _CHUNK_BYTES:
                yield chunk
                chunk = []
                chunk_bytes = 0
        if chunk:
            yield chunk
