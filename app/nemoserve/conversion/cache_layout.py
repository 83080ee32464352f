"""Where things lie in the conversion cache, and the locks by which processes share it.

v1/models/<plan>-<weights>/   a model. <plan> digests all but the weights' bytes, and <weights> digests those
                              (or, in a folder that leaves them in the checkpoint, where they are: see `in_memory`)
v1/adapters/<scope>/          the adapters of one served model: see `adapters.store`
v1/sources/<source key>       which model a checkpoint's files and options gave: see `source_records`
v1/versions/<key>.json        the versions of a model that follows a run: see `version_records`
v1/staging/<plan>/            a conversion under way, or the remains of a killed one
v1/locks/                     a lock for each plan, and a lease and a reservation for each model
"""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

LAYOUT = "v1"


class CacheLayout:
    """The paths of one cache. Making it creates no folder."""

    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().absolute()
        self.models = self.root / LAYOUT / "models"
        self.adapters = self.root / LAYOUT / "adapters"
        self.sources = self.root / LAYOUT / "sources"
        self.versions = self.root / LAYOUT / "versions"
        self.staging = self.root / LAYOUT / "staging"
        self.locks = self.root / LAYOUT / "locks"

    def is_entry(self, folder: Path) -> bool:
        """Whether `folder` is a model or a model's adapters in this cache, and so may be pruned."""
        return folder.parent in (self.models, self.adapters)

    def lease_file(self, folder: Path) -> Path:
        """Each process that uses the entry holds a shared lock on this file, which makes `try_lock` fail."""
        return self.locks / folder.name

    def reservation_file(self, folder: Path) -> Path:
        """This file's date says when a process announced that it is about to use the entry."""
        return self.locks / f"{folder.name}.reserved"

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        """Wait for the lock of this name, and hold it. The kernel frees it if its holder dies, so none is stale."""
        with open(self.locks / name, "a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    @contextmanager
    def try_lock(self, name: str) -> Iterator[bool]:
        """Hold the lock of this name if it is free, and yield whether it was."""
        with open(self.locks / name, "a+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                acquired = True
            except BlockingIOError:
                acquired = False
            yield acquired
