"""One way to read bytes, whether they are a local file, a member of an archive or an object in a bucket."""

import errno
import io
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, BinaryIO

import orjson

from nemoserve.errors import CheckpointError
from nemoserve.storage.faults import disk_fault

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

MAX_DOCUMENT_BYTES = 256 * 2**20
MACOS_METADATA_PREFIX = "._"  # macOS puts a file `._NAME` beside each file that it copies or packs.
_TEXT_ENCODING = "utf-8-sig"  # UTF-8, with or without the BOM that some editors add.
_LFS_POINTER = b"version https://git-lfs"
_MAX_LFS_POINTER_BYTES = 1024
_PREFIX_SEARCH_BYTES = 64

ReadAt = Callable[[int, memoryview], None]
"""Fills a buffer with the bytes that start at an offset, or raises an error."""


@dataclass(frozen=True)
class Blob:
    """A file, or a range of bytes within one. Nothing is read until a method asks for it."""

    name: str  # What to call it in a message.
    size: int
    read_at: ReadAt  # Reads the underlying file, of which this blob may be only a part.
    start: int = 0  # Where this blob begins in the underlying file.
    stamp: str = ""  # Changes whenever the content may have. Cache keys are made from it.
    remote: bool = False

    def part(self, offset: int, size: int, name: str | None = None) -> "Blob":
        """A range within this blob. If the range does not fit, the file is reported as truncated."""
        if offset < 0 or size < 0 or offset + size > self.size:
            self.refuse_lfs_pointer()
            raise CheckpointError(
                f"{self.name} is truncated: it has {self.size:,} bytes, but {offset + size:,} are needed. "
                "Copy or download it again."
            )
        return replace(self, name=name or self.name, start=self.start + offset, size=size)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill `buffer` with the bytes that start at `offset`."""
        if len(buffer):
            self.read_at(self.part(offset, len(buffer)).start, buffer)

    def head(self, size: int) -> bytes:
        """The first `size` bytes, or all of them if there are fewer."""
        buffer = bytearray(min(size, self.size))
        self.read_into(0, memoryview(buffer))
        return bytes(buffer)

    def read(self, limit: int = MAX_DOCUMENT_BYTES) -> bytes:
        """Read the whole of a file that is meant to be small, such as a config."""
        if self.size > limit:
            raise CheckpointError(
                f"{self.name} has {self.size:,} bytes, and the limit for such a file is {limit:,}. "
                "Check that it is the right file."
            )
        self.refuse_lfs_pointer()
        return self.head(self.size)

    def text(self, limit: int = MAX_DOCUMENT_BYTES) -> str:
        """Read the whole of a small file as UTF-8."""
        try:
            return self.read(limit).decode(_TEXT_ENCODING)
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise CheckpointError(
                f"{self.name} is not UTF-8 text: line {line} has the byte {error.object[error.start]:#04x}. "
                "Save it as UTF-8, or copy it again."
            ) from None

    def starts_with_text(self, prefix: str) -> bool:
        """Whether the file starts with `prefix`, after any white space. It is safe to ask this of a binary file."""
        beginning = self.head(_PREFIX_SEARCH_BYTES).decode(_TEXT_ENCODING, "replace")
        return beginning.lstrip(" \r\n\t").startswith(prefix)

    def json(self) -> Any:
        """Parse the file as JSON. The result may have any shape, so walk it under `reporting_damage`."""
        try:
            return orjson.loads(self.text())
        except ValueError as error:
            raise CheckpointError(f"{self.name} is not valid JSON ({error}). Copy or download it again.") from None

    def open(self, buffer_size: int = 4096) -> BinaryIO:
        """A read-only file object, for libraries that need one."""
        return io.BufferedReader(_BlobFile(self), buffer_size)

    def refuse_lfs_pointer(self) -> None:
        """Raise an error if this is the small placeholder that a `git clone` without Git LFS leaves for a file."""
        if self.size <= _MAX_LFS_POINTER_BYTES and self.head(len(_LFS_POINTER)) == _LFS_POINTER:
            raise CheckpointError(f"{self.name} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


Tree = dict[str, Blob]
"""The files of a folder or an archive, by relative path.

A file name that is found inside a checkpoint is only ever looked up in a tree, so it cannot lead outside.
"""


def subtree(tree: Tree, folder: str) -> Tree:
    """The files under `folder`, by their paths from there. The folder "" is the whole tree."""
    prefix = f"{folder}/" if folder else ""
    return {path.removeprefix(prefix): blob for path, blob in tree.items() if path.startswith(prefix)}


def stamps(files: Tree | Blob) -> list[str]:
    """The stamp of each file, in a fixed order. If two such lists are equal, no file has changed in between."""
    if isinstance(files, Blob):
        return [files.stamp]
    return sorted(blob.stamp for blob in files.values())


def read_exactly(descriptor: int, offset: int, buffer: memoryview) -> None:
    """Fill `buffer` from an open file. The file's position is not used, so threads may share the descriptor."""
    while len(buffer):
        count = os.preadv(descriptor, [buffer], offset)
        if not count:
            raise OSError("it became shorter while it was being read")
        offset += count
        buffer = buffer[count:]


def memory_blob(name: str, content: bytes) -> Blob:
    def read_at(offset: int, buffer: memoryview) -> None:
        buffer[:] = content[offset : offset + len(buffer)]

    return Blob(name, len(content), read_at)


def with_ends_in_memory(blob: Blob, end_bytes: int) -> Blob:
    """Read the first and the last bytes now, for a format that has small records at both of its ends."""
    head_size = blob.size if blob.size <= 2 * end_bytes else end_bytes
    tail_start = max(head_size, blob.size - end_bytes)
    head = blob.head(head_size)
    tail = blob.part(tail_start, blob.size - tail_start).head(end_bytes)

    def read_at(offset: int, buffer: memoryview) -> None:
        if offset + len(buffer) <= head_size:
            buffer[:] = head[offset : offset + len(buffer)]
        elif offset >= tail_start:
            buffer[:] = tail[offset - tail_start : offset - tail_start + len(buffer)]
        else:
            blob.read_into(offset, buffer)

    return replace(blob, read_at=read_at, start=0)


def local_blob(path: str, status: os.stat_result | None = None) -> Blob:
    """A file on the local disk. A caller that already has the file's `status` can pass it to save a system call."""

    def read_at(offset: int, buffer: memoryview) -> None:
        try:
            # Opened for each read: a zarr checkpoint has more files than a process may hold open.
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
    """Presents a blob as an unbuffered file."""

    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._blob.size}
        position = origins[whence] + offset
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        bytes_left = max(0, self._blob.size - self._position)
        view = memoryview(buffer)[:bytes_left]
        self._blob.read_into(self._position, view)
        self._position += len(view)
        return len(view)
