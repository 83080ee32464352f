"""A batch's lines and which of them have a record, on disk so that memory does not grow. Each run builds it anew."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

from nemoserve.batch.lines import Line

_CHUNK_BYTES = 2**20
_TABLES = f"""
    PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
    CREATE TABLE lines (position INTEGER PRIMARY KEY, {", ".join(Line._fields[1:])});
    CREATE TABLE ids (custom_id PRIMARY KEY, number) WITHOUT ROWID;
    CREATE TABLE records (position INTEGER PRIMARY KEY, start, size);
    CREATE VIEW pending AS SELECT * FROM lines WHERE position NOT IN records_by_position;
    CREATE VIEW records_by_position AS SELECT position FROM records;
"""


class Index:
    def __init__(self, path: Path) -> None:
        self.path = path
        path.unlink(missing_ok=True)
        self._database = sqlite3.connect(path)
        self._database.executescript(_TABLES)

    def add_lines(self, lines: Iterable[Line]) -> None:
        with self._database as database:
            for line in lines:
                if line.custom_id != b"null":
                    database.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (line.custom_id, line.number))
                    (first,) = database.execute(
                        "SELECT number FROM ids WHERE custom_id = ?", (line.custom_id,)
                    ).fetchone()
                    if first != line.number:
                        problem = f"Its custom_id {line.custom_id.decode()} is that of line {first}. Give each its own."
                        line = Line(line.position, line.number, problem=problem)
                database.execute(f"INSERT INTO lines VALUES ({', '.join('?' * len(line))})", line)

    def add_records(self, records: Iterable[tuple[int, int, int]]) -> None:
        """Each one's line, and where it lies in the output. Of two for one line, the first counts."""
        with self._database as database:
            database.executemany("INSERT OR IGNORE INTO records VALUES (?, ?, ?)", records)

    def records(self) -> Iterator[tuple[int, int]]:
        return self._database.execute("SELECT start, size FROM records ORDER BY position")

    def count(self, table: str) -> int:
        return int(self._database.execute(f"SELECT count(*) FROM {table}").fetchone()[0])

    def names(self) -> dict[tuple[str, str | None], tuple[int, int]]:
        """For each model and adapter that sound lines name, how many of those are pending and how many done."""
        counts = self._database.execute(
            "SELECT model, adapter, count(*) - count(start), count(start) FROM lines LEFT JOIN records USING (position)"
            " WHERE problem IS NULL GROUP BY model, adapter"
        )
        return {(model, adapter): (pending, done) for model, adapter, pending, done in counts}

    def pending(self) -> Iterator[Line]:
        return map(Line._make, self._database.execute("SELECT * FROM pending"))

    def close(self) -> None:
        self._database.close()
        self.path.unlink(missing_ok=True)


def pending_chunks(path: Path, model: str, most: int) -> Iterator[list[Line]]:
    """For another process to read. It takes no lock, since nothing writes to the index meanwhile."""
    with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as database:
        chunk: list[Line] = []
        size = 0
        for row in database.execute("SELECT * FROM pending WHERE model = ? AND problem IS NULL", (model,)):
            chunk.append(Line._make(row))
            size += len(chunk[-1].body)
            if len(chunk) == most or size >= _CHUNK_BYTES:
                yield chunk
                chunk, size = [], 0
        if chunk:
            yield chunk
