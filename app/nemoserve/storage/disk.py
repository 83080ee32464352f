"""The local disk as a store.

`os.walk` and `os.path.isfile` are avoided, because they answer any error as if the file did not exist.
"""

import errno
import os
import shutil
import stat
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from nemoserve.errors import ConfigError, NemoserveError, did_you_mean
from nemoserve.storage.blobs import MACOS_METADATA_PREFIX, Blob, local_blob
from nemoserve.storage.faults import EmptyFolderError, disk_fault
from nemoserve.storage.store import Listing, Store

_NOTHING_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_LOST_AND_FOUND = "lost+found"  # It is at the top of most volumes, and only root may read it.

T = TypeVar("T")


class LocalStore(Store):
    """Files on this machine or on a mounted volume. Links are followed, and hidden folders are left out."""

    def file(self, path: str) -> Blob | None:
        status = _none_if_absent(os.stat, path)
        if status is None or not stat.S_ISREG(status.st_mode):
            return None
        return local_blob(path, status)

    def listing(self, path: str) -> Listing:
        listing = Listing()
        for name in _none_if_absent(os.listdir, path) or []:
            if name.startswith(MACOS_METADATA_PREFIX) or name == _LOST_AND_FOUND:
                continue
            child = os.path.join(path, name)
            try:
                status = _none_if_absent(os.stat, child)
            except NemoserveError as fault:
                listing.faults[name] = fault
                continue
            if status is None:
                continue
            if stat.S_ISREG(status.st_mode):
                listing.files[name] = local_blob(child, status)
            elif stat.S_ISDIR(status.st_mode) and not name.startswith("."):
                listing.folders.append(name)
        return listing

    def put(self, file: Path, path: str) -> None:
        file.rename(path)

    def write(self, path: str, content: bytes) -> None:
        Path(path).write_bytes(content)

    def remove(self, path: str) -> None:
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)

    def missing(self, path: str) -> ConfigError:
        if os.path.isdir(path):
            return EmptyFolderError(f"{path} is empty. Check the path.")
        # Name the first part of the path that does not exist, since a typo would be there.
        while not os.path.exists(os.path.dirname(path)):
            path = os.path.dirname(path)
        parent = os.path.dirname(path)
        can_list_parent = os.path.isdir(parent) and os.access(parent, os.R_OK)
        siblings = os.listdir(parent) if can_list_parent else []
        hint = did_you_mean(os.path.basename(path), siblings)
        return ConfigError(f"{path} does not exist.{hint or ' Check the path.'}")


def _none_if_absent(call: Callable[[str], T], path: str) -> T | None:
    """Return `call(path)`, or None if nothing is at `path`. Any other failure is raised."""
    try:
        return call(path)
    except ValueError:  # No path has a null byte.
        return None
    except OSError as error:
        if error.errno in _NOTHING_THERE:
            return None
        raise disk_fault(path, error) from None
