"""Find the files of a table, on a disk or in a bucket, and tell their format by their names."""

import gzip
import io
import re
from dataclasses import dataclass
from typing import IO, Literal, NamedTuple

from nemoserve.errors import ConfigError
from nemoserve.storage.blobs import Blob, stamps
from nemoserve.storage.locations import store_of

Kind = Literal["parquet", "csv", "tsv", "jsonl"]

ENDINGS = ".parquet, .csv, .tsv or .jsonl, each of the last three with or without .gz"
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("jsonl", "ndjson", "json"), "jsonl"),
    "csv": "csv",
    "tsv": "tsv",
}
_ENDING = re.compile(rf".*\.(?P<ending>{'|'.join(_KINDS)})(?P<gzip>\.gz)?", re.IGNORECASE | re.DOTALL)
_MAX_FOLDER_DEPTH = 6
_READ_BYTES = 4 * 2**20


class Format(NamedTuple):
    kind: Kind
    is_gzipped: bool = False

    @property
    def ending(self) -> str:
        return f".{self.kind}.gz" if self.is_gzipped else f".{self.kind}"


def format_of(name: str) -> Format | None:
    match = _ENDING.fullmatch(name)
    return Format(_KINDS[match["ending"].lower()], bool(match["gzip"])) if match else None


class TableFile(NamedTuple):
    blob: Blob
    format: Format

    def open(self) -> IO[bytes]:
        file = self.blob.open(_READ_BYTES)
        return io.BufferedReader(gzip.GzipFile(fileobj=file)) if self.format.is_gzipped else file


@dataclass(frozen=True)
class Table:
    """One file, or all those of a folder in the order of their names."""

    location: str
    files: list[TableFile]

    @property
    def format(self) -> Format:
        return self.files[0].format

    def refuse_if_changed(self) -> None:
        """The rows are read a second time when the answers are joined to them."""
        if _stamps(self) != _stamps(find_table(self.location)):
            raise ConfigError(f"{self.location} changed while the batch ran. Run the same command again.")


def find_table(location: str) -> Table:
    store, path = store_of(location)
    if single := store.file(path):
        blobs = {path: single}
    else:
        tree = store.tree(path, _MAX_FOLDER_DEPTH)
        # Spark and its kin leave files such as `_SUCCESS` and `.part-0.crc` beside the parts.
        blobs = {name: blob for name, blob in tree.items() if not re.search(r"(^|/)[._]", name)}
    if not blobs:
        raise store.missing(path)
    files: list[TableFile] = []
    for name in sorted(blobs, key=_with_numbers_as_numbers):
        file_format = format_of(name)
        if file_format is None:
            raise ConfigError(f"{blobs[name].name} is no table. A table's files end in {ENDINGS}.")
        if files and file_format.kind != files[0].format.kind:
            raise ConfigError(f"{path} holds both {files[0].format.kind} and {file_format.kind}. Keep one kind in it.")
        files.append(TableFile(blobs[name], file_format))
    return Table(path, files)


def _stamps(table: Table) -> list[list[str]]:
    return [stamps(file.blob) for file in table.files]


def _with_numbers_as_numbers(name: str) -> list[str | int]:
    """So that `part-10` comes after `part-9`."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"([0-9]{1,18})", name))]
