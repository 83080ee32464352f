"""Tar archives as trees: a plain one is read in place, and a gzipped one is inflated once."""

import gzip
import os
import posixpath
import shutil
import tarfile
import tempfile
import weakref
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nemoserve.errors import CheckpointError, OutputError
from nemoserve.storage.blobs import Blob, Tree, read_exactly

MAX_MEMBERS = 1_000_000
_COPY_BYTES = 2**20


def is_gzipped(blob: Blob) -> bool:
    return blob.head(2) == b"\x1f\x8b"


def is_archive(blob: Blob) -> bool:
    return is_gzipped(blob) or blob.head(tarfile.BLOCKSIZE)[257:262] == b"ustar"


def open_archive(blob: Blob, scratch: Path | None, needed: Callable[[str], bool]) -> Tree:
    """List an archive. Of a gzipped one, the members that are `needed` go to a nameless file in `scratch`."""
    blob.refuse_lfs_pointer()
    try:
        if not is_gzipped(blob):
            return _members(
                blob, blob.open(2**15), lambda _, member, name: blob.part(member.offset_data, member.size, name)
            )
        spool = _Spool(scratch)

        def place(archive: tarfile.TarFile, member: tarfile.TarInfo, name: str) -> Blob:
            return spool.keep(archive, member, name) if needed(member.name) else Blob(name, member.size, _not_kept)

        with gzip.GzipFile(fileobj=blob.open(_COPY_BYTES)) as inflated:
            tree = _members(blob, inflated, place)
            while inflated.read(_COPY_BYTES):  # gzip checks its CRC at the very end.
                pass
            return tree
    except (tarfile.TarError, EOFError, RecursionError, ValueError, zlib.error, gzip.BadGzipFile) as error:
        raise CheckpointError(
            f"{blob.name} is truncated, damaged or not a tar archive ({error}). Copy or download it again."
        ) from None


def _members(blob: Blob, file: Any, place: Callable[[tarfile.TarFile, tarfile.TarInfo, str], Blob]) -> Tree:
    watched: Any = _Watched(file)
    archive = tarfile.TarFile(fileobj=watched)
    tree: Tree = {}
    links: dict[str, str] = {}
    for count, member in enumerate(archive):
        if count >= MAX_MEMBERS:
            raise CheckpointError(f"{blob.name} has over {MAX_MEMBERS:,} members. Archive the checkpoint alone.")
        path = _confined(member.name, blob)
        if member.size < 0:
            raise tarfile.ReadError(f"{path} has a negative size")
        if member.issparse():
            raise CheckpointError(f"{blob.name} holds {path} as a sparse file. Pack it again without `--sparse`.")
        if member.isfile() and not posixpath.basename(path).startswith("._"):  # macOS adds `._` twins.
            tree[path] = place(archive, member, f"{path} in {blob.name}")
        elif member.issym():
            links[path] = _confined(posixpath.join(posixpath.dirname(path), member.linkname), blob)
        elif member.islnk():
            links[path] = _confined(member.linkname, blob)
    # `tarfile` takes a cut or garbled header for the end of the archive.
    if watched.last_read != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("it has no end mark")
    return tree | {path: tree[target] for path, target in links.items() if target in tree}


def _confined(name: str, blob: Blob) -> str:
    path = posixpath.normpath(name)
    if path.startswith("/") or path.split("/")[0] == "..":
        raise CheckpointError(
            f"{blob.name} has a member or link that leads outside the archive: {name!r}. "
            "Pack it again with relative paths (`tar -h` stores the files that links point to)."
        )
    return path


class _Watched:
    """The file under `tarfile`, which would otherwise read an extended header of any size that is claimed."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable
        self.last_read = b""

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _COPY_BYTES:
            raise tarfile.ReadError(f"a header claims {size:,} bytes")
        self.last_read = bytes(self._file.read(size))
        return self.last_read


class _Spool:
    """Seeking backwards in gzip starts it over, so members are inflated once into a file that has no name."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder or Path(tempfile.gettempdir())
        self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115 (it lives as long as its blobs)
        weakref.finalize(self, self._file.close)

    def keep(self, archive: tarfile.TarFile, member: tarfile.TarInfo, name: str) -> Blob:
        if member.size > (free := shutil.disk_usage(self._folder).free):
            raise OutputError(
                f"Not enough disk space in {self._folder} to inflate {name}: it needs {member.size:,} bytes, and "
                f"{free:,} are free. Free some space, or gunzip the archive elsewhere."
            )
        start = self._file.seek(0, os.SEEK_END)
        content = archive.extractfile(member)
        assert content is not None
        shutil.copyfileobj(content, self._file, _COPY_BYTES)
        self._file.flush()
        return Blob(name, member.size, self._read_at, start)

    def _read_at(self, offset: int, buffer: memoryview) -> None:
        read_exactly(self._file.fileno(), offset, buffer)


def _not_kept(offset: int, buffer: memoryview) -> None:
    raise CheckpointError("A file of weights in the archive is far too short. Copy or download the archive again.")
