"""Read a table's rows in order, a few at a time.

No type is guessed, so that each column is written back as it came: a CSV's `007` stays that text.
"""

import csv
import io
import itertools
import json
import zlib
from collections.abc import Iterator
from gzip import BadGzipFile
from typing import IO, NamedTuple

import pyarrow
import pyarrow.parquet

from nemoserve.batch.lines import MAX_LINE_BYTES
from nemoserve.batch.tables.files import Table, TableFile
from nemoserve.errors import ConfigError
from nemoserve.json_types import JsonObject

CHUNK_ROWS = 1024
DELIMITERS = {"csv": ",", "tsv": "\t"}
_PARQUET_BUFFER_BYTES = 2**20


class Chunk(NamedTuple):
    rows: list[JsonObject]
    arrow: pyarrow.RecordBatch | None = None  # The same rows with their own types, if they are from Parquet.


def read_chunks(table: Table) -> Iterator[Chunk]:
    for file in table.files:
        name = file.blob.name
        try:
            yield from _parquet_chunks(file) if file.format.kind == "parquet" else _text_chunks(file)
        except UnicodeDecodeError:
            raise ConfigError(f"{name} is not UTF-8. In a spreadsheet, save it as `CSV UTF-8`.") from None
        except (BadGzipFile, EOFError, zlib.error, pyarrow.ArrowException, OSError) as error:
            raise ConfigError(
                f"{name} is damaged, or is not {file.format.ending} ({error}). Copy it again, or correct its ending."
            ) from None


def _parquet_chunks(file: TableFile) -> Iterator[Chunk]:
    with pyarrow.parquet.ParquetFile(file.open(), buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False) as parquet:
        for batch in parquet.iter_batches(CHUNK_ROWS, use_threads=False):
            yield Chunk(batch.to_pylist(), batch)


def _text_chunks(file: TableFile) -> Iterator[Chunk]:
    # Any line end reads as LF, also inside a quoted cell, and so a prompt is the same however the file was saved.
    with io.TextIOWrapper(file.open(), encoding="utf-8-sig") as text:
        lines = _bounded_lines(text, file.blob.name)
        rows = _json_rows(lines, file.blob.name) if file.format.kind == "jsonl" else _csv_rows(lines, file)
        while chunk := list(itertools.islice(rows, CHUNK_ROWS)):
            yield Chunk(chunk)


def _bounded_lines(text: IO[str], name: str) -> Iterator[str]:
    while line := text.readline(MAX_LINE_BYTES):
        if len(line) == MAX_LINE_BYTES:
            raise ConfigError(f"{name} has a line above the limit of {MAX_LINE_BYTES:,} characters. Split that row.")
        if "\0" in line:
            raise ConfigError(f"{name} is not UTF-8 text. In a spreadsheet, save it as `CSV UTF-8`.")
        yield line


def _json_rows(lines: Iterator[str], name: str) -> Iterator[JsonObject]:
    for number, line in enumerate(lines, start=1):
        if not (text := line.removeprefix("\N{BYTE ORDER MARK}").strip()):
            continue
        try:
            row = json.loads(text)  # Unlike orjson, it keeps whole numbers of any size.
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise ConfigError(
                f"Line {number} of {name} is not one JSON object. Put each row on a line of its own, as "
                "`jq -c '.[]'` does for an array."
            )
        yield row


def _csv_rows(lines: Iterator[str], file: TableFile) -> Iterator[JsonObject]:
    csv.field_size_limit(MAX_LINE_BYTES)
    reader = csv.reader(lines, delimiter=DELIMITERS[file.format.kind], strict=True)
    filled_rows = (cells for cells in reader if any(cell.strip() for cell in cells))
    try:
        header = _checked_header(next(filled_rows, []), file)
        for cells in filled_rows:
            if any(cells[len(header) :]):
                raise ConfigError(
                    f"Line {reader.line_num} of {file.blob.name} has more cells than the {len(header)} that the first "
                    f"row names: {header!r:.80}. Delete any title above the names of the columns, and put a cell that "
                    "has a separator in double quotes."
                )
            yield dict(itertools.zip_longest(header, cells[: len(header)], fillvalue=""))
    except csv.Error as error:
        raise ConfigError(
            f"Line {reader.line_num} of {file.blob.name} is not sound: {error}. Put a cell that has a separator or a "
            "line break in double quotes, and double the quotes inside it."
        ) from None


def _checked_header(header: list[str], file: TableFile) -> list[str]:
    while header and not header[-1].strip():  # A spreadsheet also saves the empty columns that were once touched.
        header.pop()
    if len(header) == 1 and any(separator in header[0] for separator in ";\t,"):
        raise ConfigError(
            f"The cells of {file.blob.name} seem to have another separator: its first row is {header[0]!r:.80}. "
            "Save it with commas as .csv, or with tabs as .tsv."
        )
    if len(set(header)) < len(header):
        repeated = next(name for name in header if header.count(name) > 1)
        raise ConfigError(f"{file.blob.name} has two columns named {repeated!r:.80}. Rename one.")
    return header
