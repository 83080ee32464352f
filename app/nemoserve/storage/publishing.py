"""Write files so that they survive a crash, and publish a folder whole or not at all.

To publish is to write in a staging place first, and then to rename the result to where readers look for it.
"""

import fcntl
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from nemoserve.errors import NoSpaceError, OutputError

_ABANDONED_AFTER_S = 3600

# What `publishing_inside` keeps in the folder while it works.
_STAGING_FOLDER = ".nemoserve-partial"
_PUBLISHING_MARKER = ".nemoserve-publishing"


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Report an `OSError` as a failure to write to `folder`.

    Sources report their own faults, so an `OSError` in here is the destination's.
    """
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"Cannot write to {folder}: {error.strerror or error}. Check its disk space and permissions, or choose "
            "another place."
        ) from None


def require_space(staging: Path, needed_bytes: int) -> None:
    """Refuse to begin a model that would not fit on the disk of this staging folder."""
    free_bytes = shutil.disk_usage(staging).free
    if needed_bytes > free_bytes:
        raise NoSpaceError(
            f"Not enough disk space in {staging.parent}: the model needs {needed_bytes:,} bytes, and {free_bytes:,} "
            "are free. Free some space, or choose another place."
        )


@contextmanager
def durable_file(path: Path) -> Iterator[Callable[[bytes | memoryview], None]]:
    """Yield a function that appends to a new file. The file is on the disk when the block ends."""
    with open(path, "wb") as file:

        def write(data: bytes | memoryview) -> None:
            start = file.tell()
            file.write(data)
            start_writing_back(file, start, len(data))

        yield write
        file.flush()
        os.fsync(file.fileno())


def start_writing_back(file: IO[bytes], start: int, size: int) -> None:
    """On Linux this starts the disk on fresh pages now, so that it works beside the copy and not after it."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_DONTNEED)


def write_durable_files(folder: Path, files: dict[str, bytes]) -> None:
    """Write small files by name, each of them to the disk before the next begins."""
    for name, content in files.items():
        with durable_file(folder / name) as write:
            write(content)


def publish_text(path: Path, text: str, *, draft: Path) -> None:
    """Replace a file in one step, by way of `draft`. It is not flushed, so a power cut may still tear it."""
    try:
        draft.write_text(text)
        draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def staging_folder(path: Path, *, resumable: bool = False) -> Iterator[Path]:
    """Yield an empty folder at `path`. Whatever has not been published from it by the end is removed.

    If it is `resumable`, it keeps what an earlier attempt left, and stays if this one fails.
    """
    if not resumable:
        shutil.rmtree(path, ignore_errors=True)  # A killed process may have left one.
    path.mkdir(exist_ok=resumable)
    try:
        yield path
    except BaseException:
        if not resumable:
            shutil.rmtree(path, ignore_errors=True)
        raise
    shutil.rmtree(path, ignore_errors=True)


def publish_unless_present(staging: Path, destination: Path) -> None:
    """Publish a folder that is named by its content. If one of that name is there, it has the same bytes, and stays."""
    try:
        staging.rename(destination)
    except OSError:
        if not destination.is_dir():
            raise


def publish_or_repair(staging: Path, destination: Path) -> None:
    """Publish a folder that is named by its content. If one of that name is there, replace its files one by one.

    They have the same bytes, unless the old files were damaged, so whoever is reading them loses nothing.
    """
    if not destination.exists():
        staging.rename(destination)
        return
    staged_files = [path for path in staging.rglob("*") if path.is_file()]
    for staged in staged_files:
        published = destination / staged.relative_to(staging)
        published.parent.mkdir(exist_ok=True)
        staged.rename(published)


@contextmanager
def publishing_inside(
    folder: Path,
    *,
    is_earlier_output: Callable[[Path], bool],
    replaced_files: re.Pattern[str],
    published_last: Sequence[str],
    resumable: bool = False,
) -> Iterator[Path]:
    """Yield a staging folder, whose files move into `folder` if the block succeeds. Otherwise `folder` is as it was.

    This is for a folder that the user names. It may be a mount point, which cannot be renamed over, so the staging
    folder lies inside it.

    A folder that holds anything must pass `is_earlier_output`, and its files that match `replaced_files` are removed.
    The files in `published_last` are the first to go and the last to come, so that a reader that needs one of them
    never finds old and new files mixed, even after a kill.
    """
    created_folders = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with _locked_folder(folder) as descriptor:
        if _holds_finished_files(folder) and not is_earlier_output(folder):
            raise OutputError(f"{folder} is not empty, and nemoserve did not write it. Choose a new or empty folder.")
        try:
            with staging_folder(folder / _STAGING_FOLDER, resumable=resumable) as staging:
                yield staging
                _replace_files(staging, folder, replaced_files, published_last)
        except BaseException:
            with suppress(OSError):
                for path in created_folders:
                    path.rmdir()
            raise
        os.fsync(descriptor)


@contextmanager
def _locked_folder(folder: Path) -> Iterator[int]:
    """Keep other conversions out of the folder, and yield its file descriptor."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OutputError(
                f"Another conversion is writing to {folder}. Wait for it, or choose another folder."
            ) from None
        yield descriptor
    finally:
        os.close(descriptor)


def _holds_finished_files(folder: Path) -> bool:
    """Whether the folder holds more than the remains of a killed attempt to publish in it."""
    names = set(os.listdir(folder)) - {_STAGING_FOLDER, "lost+found"}
    return bool(names) and _PUBLISHING_MARKER not in names


def _replace_files(staging: Path, folder: Path, replaced_files: re.Pattern[str], published_last: Sequence[str]) -> None:
    def publishing_order(name: str) -> int:
        return published_last.index(name) + 1 if name in published_last else 0

    (folder / _PUBLISHING_MARKER).touch()
    old_names = [name for name in os.listdir(folder) if replaced_files.fullmatch(name)]
    for name in sorted(old_names, key=publishing_order, reverse=True):
        (folder / name).unlink()
    for name in sorted(os.listdir(staging), key=publishing_order):
        (staging / name).rename(folder / name)
    staging.rmdir()
    (folder / _PUBLISHING_MARKER).unlink()


def remove_abandoned(folder: Path, pattern: str) -> None:
    """Remove the staged files and folders that match `pattern`, and that nothing has written to for an hour."""
    for path in folder.glob(pattern):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime <= _ABANDONED_AFTER_S:
                continue
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
