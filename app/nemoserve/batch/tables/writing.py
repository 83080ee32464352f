"""Write a table's rows again, each with its `response` and its `error`."""

import csv
import gzip
import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import IO, cast

import pyarrow
import pyarrow.parquet

from nemoserve.batch.tables.files import Format
from nemoserve.batch.tables.reading import DELIMITERS, Chunk
from nemoserve.batch.tables.requests import ERROR, RESPONSE
from nemoserve.errors import ConfigError
from nemoserve.json_types import JsonObject

Answer = tuple[object, str | None]
"""A row's response and its error."""

# A spreadsheet would run a cell that starts like this, unless it is only a number.
_FORMULA = re.compile(r"(?![+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\Z)(\s*[=+\-@＝＋－＠]|[\t\r])")
_ROW_GROUP_BYTES = 16 * 2**20
_GZIP_LEVEL = 6


class Columns:
    """The columns of a table, which are gathered as it is first read. A later row or file may bring more."""

    def __init__(self, output: Format) -> None:
        self.names: dict[str, None] = {}
        self.schema = pyarrow.schema([])
        self._needs_types = output.kind == "parquet"

    def gathering(self, chunks: Iterable[Chunk], table_name: str) -> Iterator[Chunk]:
        for chunk in chunks:
            self.names |= dict.fromkeys(name for row in chunk.rows for name in row)
            if self._needs_types:
                self._add_types(chunk, table_name)
            yield chunk

    def _add_types(self, chunk: Chunk, table_name: str) -> None:
        try:
            schema = chunk.arrow.schema if chunk.arrow else pyarrow.schema(pyarrow.array(chunk.rows).type)
            self.schema = pyarrow.unify_schemas([self.schema, schema], promote_options="permissive").remove_metadata()
            pyarrow.parquet.write_table(self.schema.empty_table(), io.BytesIO())
        except (pyarrow.ArrowException, OverflowError, UnicodeError) as error:
            raise ConfigError(
                f"The columns of {table_name} do not each have one type that Parquet can hold ({error}). "
                "Write the output as .jsonl."
            ) from None


def write_table(
    file: IO[bytes],
    output: Format,
    chunks: Iterable[Chunk],
    answers: Iterator[Answer],
    columns: Columns,
    sample: object,
) -> None:
    """`sample` is any one response that is not None, from which the type of that column follows."""
    if output.kind == "parquet":
        _write_parquet(file, chunks, answers, columns.schema, sample)
        return
    rows = (
        row | {RESPONSE: response, ERROR: error}
        for chunk in chunks
        for row, (response, error) in zip(chunk.rows, answers, strict=False)
    )
    with gzip.GzipFile("", "wb", _GZIP_LEVEL, file, mtime=0) if output.is_gzipped else nullcontext(file) as target:
        text = io.TextIOWrapper(cast(IO[bytes], target), encoding="utf-8", errors="backslashreplace", newline="")
        if output.kind == "jsonl":
            text.writelines(f"{_as_json(row)}\n" for row in rows)
        else:
            _write_csv(text, DELIMITERS[output.kind], [*columns.names, RESPONSE, ERROR], rows)
        text.detach()  # Closing it would close the file.


def _write_csv(text: IO[str], delimiter: str, names: list[str], rows: Iterable[JsonObject]) -> None:
    writer = csv.writer(text, delimiter=delimiter)
    writer.writerow(map(_as_cell, names))
    writer.writerows([_as_cell(row.get(name)) for name in names] for row in rows)


def _as_cell(value: object) -> str:
    if value is None:
        return ""
    cell = _as_json(value) if isinstance(value, list | dict | bool) else str(value)
    return f"'{cell}" if _FORMULA.match(cell) else cell


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _write_parquet(
    file: IO[bytes], chunks: Iterable[Chunk], answers: Iterator[Answer], schema: pyarrow.Schema, sample: object
) -> None:
    response_type = pyarrow.string() if sample is None else pyarrow.scalar(sample).type
    whole_schema = schema.append(pyarrow.field(RESPONSE, response_type)).append(pyarrow.field(ERROR, pyarrow.string()))
    with pyarrow.parquet.ParquetWriter(file, whole_schema) as writer:
        group: list[pyarrow.Table] = []
        for chunk in chunks:
            responses, errors = zip(*(next(answers) for _ in chunk.rows), strict=True)
            arrays = [_column_of(chunk, column) for column in schema]
            arrays += [pyarrow.array(responses, response_type), pyarrow.array(errors, pyarrow.string())]
            group.append(pyarrow.table(arrays, schema=whole_schema))
            if sum(table.nbytes for table in group) >= _ROW_GROUP_BYTES:
                writer.write_table(pyarrow.concat_tables(group))
                group = []
        if group:
            writer.write_table(pyarrow.concat_tables(group))


def _column_of(chunk: Chunk, column: pyarrow.Field) -> pyarrow.Array:
    if chunk.arrow and column.name in chunk.arrow.schema.names:
        return chunk.arrow.column(column.name).cast(column.type)
    return pyarrow.array([row.get(column.name) for row in chunk.rows], column.type)
