"""Byte ranges that read alike, be they files, members of an archive or remote objects."""

import errno
import io
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import orjson

from nemoserve.errors import CheckpointError
from nemoserve.storage.faults import disk_fault

MAX_DOCUMENT_BYTES = 256 * 2**20
_TEXT_ENCODING = "utf-8-sig"  # UTF-8, with or without the BOM that some editors add.
_LFS_POINTER = b"version https://git-lfs"
_MAX_LFS_POINTER_BYTES = 1024

ReadAt = Callable[[int, memoryview], None]


@dataclass(frozen=True)
class Blob:
    name: str
    size: int
    read_at: ReadAt
    start: int = 0
    stamp: str = ""  # Changes whenever the content may have.
    remote: bool = False

    def part(self, offset: int, size: int, name: str | None = None) -> "Blob":
        if offset < 0 or size < 0 or offset + size > self.size:
            self.refuse_lfs_pointer()
            raise CheckpointError(
                f"{self.name} is truncated: it has {self.size:,} bytes, but {offset + size:,} are needed. "
                "Copy or download it again."
            )
        return replace(self, name=name or self.name, start=self.start + offset, size=size)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if len(buffer):
            self.read_at(self.part(offset, len(buffer)).start, buffer)

    def head(self, size: int) -> bytes:
        buffer = bytearray(min(size, self.size))
        self.read_into(0, memoryview(buffer))
        return bytes(buffer)

    def read(self, limit: int = MAX_DOCUMENT_BYTES) -> bytes:
        """The whole of a file that is meant to be small."""
        if self.size > limit:
            raise CheckpointError(
                f"{self.name} has {self.size:,} bytes, and the limit for such a file is {limit:,}. "
                "Check that it is the right file."
            )
        self.refuse_lfs_pointer()
        return self.head(self.size)

    def text(self, limit: int = MAX_DOCUMENT_BYTES) -> str:
        try:
            return self.read(limit).decode(_TEXT_ENCODING)
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise CheckpointError(
                f"{self.name} is not UTF-8 text: line {line} has the byte {error.object[error.start]:#04x}. "
                "Save it as UTF-8, or copy it again."
            ) from None

    def starts_with_text(self, prefix: str) -> bool:
        """After any white space. The file need not be text."""
        return self.head(64).decode(_TEXT_ENCODING, "replace").lstrip(" \r\n\t").startswith(prefix)

    def json(self) -> Any:
        try:
            return orjson.loads(self.text())
        except ValueError as error:
            raise CheckpointError(f"{self.name} is not valid JSON ({error}). Copy or download it again.") from None

    def open(self, buffer_size: int = 4096) -> BinaryIO:
        return io.BufferedReader(_BlobFile(self), buffer_size)

    def refuse_lfs_pointer(self) -> None:
        if self.size <= _MAX_LFS_POINTER_BYTES and self.head(len(_LFS_POINTER)) == _LFS_POINTER:
            raise CheckpointError(f"{self.name} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


Tree = dict[str, Blob]
"""Files by relative path. Names found inside a checkpoint are only ever looked up here, so none can lead outside."""


def subtree(tree: Tree, folder: str) -> Tree:
    prefix = f"{folder}/" if folder else ""
    return {path.removeprefix(prefix): blob for path, blob in tree.items() if path.startswith(prefix)}


def read_exactly(descriptor: int, offset: int, buffer: memoryview) -> None:
    while len(buffer):
        count = os.preadv(descriptor, [buffer], offset)
        if not count:
            raise OSError("it became shorter while it was being read")
        offset, buffer = offset + count, buffer[count:]


def local_blob(path: str, status: os.stat_result | None = None) -> Blob:
    # Opened for each read: a zarr checkpoint has more files than a process may hold open.
    def read_at(offset: int, buffer: memoryview) -> None:
        try:
            with open(path, "rb", buffering=0) as file:
                read_exactly(file.fileno(), offset, buffer)
        except OSError as error:
            if error.errno in (None, errno.ENOENT):  # The file was changed, and the disk is not at fault.
                raise CheckpointError(f"Cannot read {path}: {error.strerror or error}.") from None
            raise disk_fault(path, error) from None

    stat = status or os.stat(path)
    stamp = f"{path} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    return Blob(path, stat.st_size, read_at, stamp=stamp)


class _BlobFile(io.RawIOBase):
    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._blob.size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(0, self._blob.size - self._position)]
        self._blob.read_into(self._position, view)
        self._position += len(view)
        return len(view)
