"""The local disk as a store. `os.walk` and `os.path.isfile` are avoided, since they take any error for absence."""

import errno
import os
import shutil
import stat
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from nemoserve.errors import ConfigError, NemoserveError, did_you_mean
from nemoserve.storage.blobs import Blob, local_blob
from nemoserve.storage.faults import disk_fault
from nemoserve.storage.store import Listing, Store

_NOTHING_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_ONLY_FOR_ROOT = "lost+found"  # At the top of most volumes.

T = TypeVar("T")


class LocalStore(Store):
    def file(self, path: str) -> Blob | None:
        status = _look(os.stat, path)
        return local_blob(path, status) if status and stat.S_ISREG(status.st_mode) else None

    def listing(self, path: str) -> Listing:
        listing = Listing()
        for name in _look(os.listdir, path) or []:
            if name.startswith("._") or name == _ONLY_FOR_ROOT:
                continue
            child, hidden = os.path.join(path, name), name.startswith(".")
            try:
                status = _look(os.stat, child)
            except NemoserveError as fault:
                listing.faults[name] = fault
                continue
            if status and stat.S_ISREG(status.st_mode):
                listing.files[name] = local_blob(child, status)
            elif status and stat.S_ISDIR(status.st_mode) and not hidden:
                listing.folders.append(name)
        return listing

    def move_in(self, file: Path, path: str) -> None:
        file.rename(path)

    def remove(self, path: str) -> None:
        shutil.rmtree(path) if os.path.isdir(path) and not os.path.islink(path) else os.unlink(path)

    def missing(self, path: str) -> ConfigError:
        if os.path.isdir(path):
            return ConfigError(f"{path} is empty. Check the path.")
        while not os.path.exists(parent := os.path.dirname(path)):
            path = parent
        siblings = os.listdir(parent) if os.path.isdir(parent) and os.access(parent, os.R_OK) else []
        hint = did_you_mean(os.path.basename(path), siblings)
        return ConfigError(f"{path} does not exist.{hint or ' Check the path.'}")


def _look(call: Callable[[str], T], path: str) -> T | None:
    try:
        return call(path)
    except ValueError:  # No path has a null byte.
        return None
    except OSError as error:
        if error.errno in _NOTHING_THERE:
            return None
        raise disk_fault(path, error) from None
