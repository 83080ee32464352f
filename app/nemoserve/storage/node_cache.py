"""A node's own copies of sealed folders in a bucket. All the processes of the node share them.

copies/<name>/        the files of one folder
checked/<name>        their sizes and dates when they had passed their digests. Without this, the copy does not count
locks/<name>          each user of the copy holds a shared lock on this
locks/<name>.fetching whoever checks or fetches the copy holds this
locks/room            whoever evicts copies holds this
"""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from blake3 import blake3

from nemoserve.config import NODE_CACHE_BYTES
from nemoserve.errors import ConfigError, NoSpaceError
from nemoserve.storage.publishing import writing_to
from nemoserve.storage.sealed_folders import Seal, download, require_seal

_DEFAULT_SHARE_OF_DISK = 0.8
_NAME_BYTES = 16


class NodeCache:
    """The copies under one folder. The least recently used make room for a new one, unless they are in use."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._copies = root / "copies"
        self._checked = root / "checked"
        self._locks = root / "locks"

    @classmethod
    def that_holds(cls, folder: Path) -> "NodeCache":
        """The cache whose `folder_for` gave this folder, on whichever node."""
        return cls(folder.parent.parent)

    def folder_for(self, url: str) -> Path:
        return self._copies / blake3(url.encode()).hexdigest(_NAME_BYTES)

    def hold(self, url: str) -> ExitStack:
        """Make sure that `folder_for(url)` is whole, and keep it so until the result is closed or the process ends.

        If the node has a sound copy, the bucket is not asked, so an outage does not matter.
        """
        folder = self.folder_for(url)
        with writing_to(self.root), ExitStack() as lease:
            for path in (self._copies, self._checked, self._locks):
                path.mkdir(parents=True, exist_ok=True)
            lease.enter_context(self._locked(folder.name, fcntl.LOCK_SH))
            with self._locked(f"{folder.name}.fetching", fcntl.LOCK_EX):
                checked = self._checked / folder.name
                if not checked.exists() or checked.read_text() != _file_stamps(folder):
                    self._fetch(url, folder)
                checked.touch()
            return lease.pop_all()

    def _fetch(self, url: str, folder: Path) -> None:
        seal = require_seal(url)
        try:
            with self._locked("room", fcntl.LOCK_EX):
                self._remove(folder)
                self._make_room(url, sum(file["size"] for file in seal["files"].values()))
                _allocate(folder, seal)
            download(url, seal, folder)
            for name in seal["files"]:
                with open(folder / name, "rb") as file:
                    os.fsync(file.fileno())
        except BaseException:
            self._remove(folder)
            raise
        (self._checked / folder.name).write_text(_file_stamps(folder))

    def _make_room(self, url: str, needed: int) -> None:
        limit = self._limit()
        sizes = {folder: _size_of(folder) for folder in self._copies.iterdir()}

        def room() -> int:
            return min(limit - sum(sizes.values()), shutil.disk_usage(self.root).free)

        for folder in sorted(sizes, key=self._last_used):
            is_left_by_a_kill = not self._last_used(folder)
            if (room() < needed or is_left_by_a_kill) and self._evict_if_unused(folder):
                del sizes[folder]
        if room() < needed:
            raise NoSpaceError(
                f"{url} needs {needed:,} bytes in {self.root}, where the models in use leave {max(0, room()):,}. "
                f"Give the node a larger disk, or raise {NODE_CACHE_BYTES}."
            )

    def _limit(self) -> int:
        stated = os.environ.get(NODE_CACHE_BYTES, "").strip()
        if not stated:
            return int(_DEFAULT_SHARE_OF_DISK * shutil.disk_usage(self.root).total)
        if not stated.isdecimal():
            raise ConfigError(f"{NODE_CACHE_BYTES} is {stated!r}. Set it to a number of bytes.")
        return int(stated)

    def _last_used(self, folder: Path) -> float:
        """It is 0 for a copy that is not finished."""
        try:
            return (self._checked / folder.name).stat().st_mtime
        except FileNotFoundError:
            return 0

    def _evict_if_unused(self, folder: Path) -> bool:
        try:
            with self._locked(folder.name, fcntl.LOCK_EX | fcntl.LOCK_NB):
                self._remove(folder)
        except BlockingIOError:
            return False
        return True

    def _remove(self, folder: Path) -> None:
        (self._checked / folder.name).unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def _locked(self, name: str, operation: int) -> Iterator[None]:
        with open(self._locks / name, "a+b") as file:
            fcntl.flock(file, operation)
            yield


def _allocate(folder: Path, seal: Seal) -> None:
    """Take the room at once, so that another fetch counts it as taken."""
    folder.mkdir()
    for name, digests in seal["files"].items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with open(folder / name, "wb") as file:
            if digests["size"]:
                os.posix_fallocate(file.fileno(), 0, digests["size"])


def _files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _size_of(folder: Path) -> int:
    try:
        return sum(path.stat().st_size for path in _files_in(folder))
    except FileNotFoundError:  # Its fetch has just failed.
        return 0


def _file_stamps(folder: Path) -> str:
    """It changes when a file is added, removed or written to."""
    statuses = {path.relative_to(folder): path.stat() for path in _files_in(folder)}
    return "".join(f"{name} {status.st_size} {status.st_mtime_ns}\n" for name, status in statuses.items()) + "checked"
