"""Read a tar archive, such as a `.nemo` file, without unpacking it.

The members of a plain archive are read in place. A gzipped archive is inflated once, into a temporary file.
"""

import gzip
import os
import posixpath
import shutil
import tarfile
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, cast

from isal import igzip_lib, igzip_threaded

from nemoserve.errors import CheckpointError, OutputError
from nemoserve.storage.blobs import MACOS_METADATA_PREFIX, Blob, Tree, read_exactly

MAX_MEMBERS = 1_000_000
_HEADER_BUFFER_BYTES = 2**15
_COPY_BYTES = 2**20
_GZIP_MAGIC = b"\x1f\x8b"
_TAR_MAGIC = b"ustar"
_TAR_MAGIC_OFFSET = 257
_END_MARK = bytes(tarfile.BLOCKSIZE)  # A tar archive ends with a block of zeros.

_MemberBlob = Callable[[tarfile.TarFile, tarfile.TarInfo, str], Blob]
"""Makes the blob through which a member will be read. The last argument is what to call the member in a message."""


def is_gzipped(blob: Blob) -> bool:
    return blob.head(len(_GZIP_MAGIC)) == _GZIP_MAGIC


def is_archive(blob: Blob) -> bool:
    """Whether the file starts as a tar archive does, or is gzipped."""
    return is_gzipped(blob) or blob.head(tarfile.BLOCKSIZE).startswith(_TAR_MAGIC, _TAR_MAGIC_OFFSET)


def open_archive(blob: Blob, scratch: Path | None, needed: Callable[[str], bool]) -> Tree:
    """Return the files of an archive.

    If it is gzipped, the members whose paths are `needed` are inflated into a temporary file in the folder `scratch`.
    The others are listed with their sizes, but cannot be read.
    """
    blob.refuse_lfs_pointer()
    try:
        if is_gzipped(blob):
            return _open_gzipped(blob, scratch, needed)
        return _open_plain(blob)
    except (tarfile.TarError, EOFError, RecursionError, ValueError, igzip_lib.IsalError, gzip.BadGzipFile) as error:
        raise CheckpointError(
            f"{blob.name} is truncated, damaged or not a tar archive ({error}). Copy or download it again."
        ) from None


def _open_plain(blob: Blob) -> Tree:
    def in_place(archive: tarfile.TarFile, member: tarfile.TarInfo, name: str) -> Blob:
        return blob.part(member.offset_data, member.size, name)

    return _list_members(blob.name, blob.open(_HEADER_BUFFER_BYTES), in_place)


def _open_gzipped(blob: Blob, scratch: Path | None, needed: Callable[[str], bool]) -> Tree:
    spool = _Spool(scratch)

    def inflate_if_needed(archive: tarfile.TarFile, member: tarfile.TarInfo, name: str) -> Blob:
        if needed(member.name):
            return spool.inflate(archive, member, name)
        return Blob(name, member.size, _refuse_to_read_skipped_member)

    # ISA-L inflates several times as fast as zlib, and in a thread of its own, while this one writes.
    with igzip_threaded.open(blob.open(_COPY_BYTES), block_size=_COPY_BYTES) as inflated:
        tree = _list_members(blob.name, _ForwardFile(inflated), inflate_if_needed)
        while inflated.read(_COPY_BYTES):  # gzip checks its CRC at the very end.
            pass
        return tree


def _list_members(archive_name: str, file: "BinaryIO | _ForwardFile", member_blob: _MemberBlob) -> Tree:
    """Walk an untrusted archive once. A link to a file in the archive reads as that file."""
    guarded_file = _GuardedFile(file)
    archive = tarfile.TarFile(fileobj=cast(BinaryIO, guarded_file))
    files: Tree = {}
    link_targets: dict[str, str] = {}
    for count, member in enumerate(archive):
        if count >= MAX_MEMBERS:
            raise CheckpointError(f"{archive_name} has over {MAX_MEMBERS:,} members. Archive the checkpoint alone.")
        path = _path_inside(archive_name, member.name)
        if member.size < 0:
            raise tarfile.ReadError(f"{path} has a negative size")
        if member.issparse():
            raise CheckpointError(f"{archive_name} holds {path} as a sparse file. Pack it again without `--sparse`.")
        if member.isfile() and not posixpath.basename(path).startswith(MACOS_METADATA_PREFIX):
            files[path] = member_blob(archive, member, f"{path} in {archive_name}")
        elif member.issym():  # A symbolic link starts from its own folder, and a hard link from the top.
            link_targets[path] = _path_inside(archive_name, posixpath.join(posixpath.dirname(path), member.linkname))
        elif member.islnk():
            link_targets[path] = _path_inside(archive_name, member.linkname)
    # `tarfile` takes a cut or garbled header for the end of the archive.
    if guarded_file.last_read != _END_MARK:
        raise tarfile.ReadError("it has no end mark")
    linked_files = {path: files[target] for path, target in link_targets.items() if target in files}
    return files | linked_files


def _path_inside(archive_name: str, name: str) -> str:
    """Normalize the path of a member or of a link's target, and refuse one that leaves the archive."""
    path = posixpath.normpath(name)
    if path.startswith("/") or path.split("/")[0] == "..":
        raise CheckpointError(
            f"{archive_name} has a member or link that leads outside the archive: {name!r}. "
            "Pack it again with relative paths (`tar -h` stores the files that links point to)."
        )
    return path


class _GuardedFile:
    """The file that `tarfile` reads from. It limits the size of each read, and remembers the last one.

    Without the limit, `tarfile` would read an extended header of any size that the archive claims.
    """

    def __init__(self, file: "BinaryIO | _ForwardFile") -> None:
        self._file = file
        self.seek = file.seek
        self.tell = file.tell
        self.seekable = file.seekable
        self.last_read = b""

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _COPY_BYTES:  # No honest read is larger than those that copy a member.
            raise tarfile.ReadError(f"a header claims {size:,} bytes")
        self.last_read = bytes(self._file.read(size))
        return self.last_read


class _ForwardFile:
    """Gives a stream the one kind of seek that `tarfile` needs to walk an archive."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._position = 0

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self._position += len(data)
        return data

    def seek(self, position: int) -> int:
        if position < self._position:
            raise tarfile.ReadError("a header points backwards")
        while self._position < position and self.read(min(position - self._position, _COPY_BYTES)):
            pass
        return self._position

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True


class _Spool:
    """A temporary file without a name, which holds the inflated members of a gzipped archive one after another.

    They cannot be read in place, because each backward seek in gzip starts over from the beginning.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder or Path(tempfile.gettempdir())
        self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115 (it lives as long as its blobs)
        weakref.finalize(self, self._file.close)

    def inflate(self, archive: tarfile.TarFile, member: tarfile.TarInfo, name: str) -> Blob:
        """Append a member to the file, and return the blob that reads it back."""
        free_bytes = shutil.disk_usage(self._folder).free
        if member.size > free_bytes:
            raise OutputError(
                f"Not enough disk space in {self._folder} to inflate {name}: it needs {member.size:,} bytes, and "
                f"{free_bytes:,} are free. Free some space, or gunzip the archive elsewhere."
            )
        start = self._file.seek(0, os.SEEK_END)
        content = archive.extractfile(member)
        assert content is not None
        shutil.copyfileobj(content, self._file, _COPY_BYTES)
        self._file.flush()
        return Blob(name, member.size, self._read_at, start)

    def _read_at(self, offset: int, buffer: memoryview) -> None:
        read_exactly(self._file.fileno(), offset, buffer)


def _refuse_to_read_skipped_member(offset: int, buffer: memoryview) -> None:
    """A skipped member is read only when it is too short for its tensor, to see if it is a Git LFS pointer."""
    raise CheckpointError("A file of weights in the archive is far too short. Copy or download the archive again.")
