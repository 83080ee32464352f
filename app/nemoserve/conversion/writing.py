"""Carry out a plan into an empty folder, flushed to disk."""

import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from blake3 import blake3

from nemoserve.conversion.hf_files import to_json
from nemoserve.conversion.manifest import MANIFEST_FILE, build_manifest
from nemoserve.conversion.plan import ConversionPlan
from nemoserve.conversion.streaming import stream_weights
from nemoserve.errors import NoSpaceError, OutputError

Progress = Callable[[int, int], None]
"""Called with the bytes done and the bytes in all."""


def write_plan(plan: ConversionPlan, folder: Path, progress: Progress | None = None) -> dict[str, Any]:
    """Write a model or an adapter, and return its manifest."""
    documents = plan.hf_files
    require_space(folder, plan.weight_bytes + sum(map(len, documents.values())))
    digests = {}
    done, total = 0, plan.weight_bytes
    with closing(stream_weights(plan)) as slices, ThreadPoolExecutor(1) as hasher:
        for shard in plan.shards:
            with durable_file(folder / shard.name) as write:
                write(shard.header())
                for target in shard.targets:
                    digest, end = blake3(), done + target.nbytes
                    while done < end:
                        _, data = next(slices)
                        hashing = hasher.submit(digest.update, data)
                        write(data)
                        hashing.result()
                        done += len(data)
                        if progress:
                            progress(done, total)
                    digests[target.name] = digest.hexdigest()
    manifest = build_manifest(plan, digests)
    for name, content in (documents | {MANIFEST_FILE: to_json(manifest)}).items():
        with durable_file(folder / name) as write:
            write(content)
    return manifest


def require_space(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise NoSpaceError(
            f"Not enough disk space in {folder.parent}: the model needs {needed:,} bytes, and {free:,} are free. "
            "Free some space, or choose another place."
        )


@contextmanager
def durable_file(path: Path) -> Iterator[Callable[[bytes | memoryview], None]]:
    with open(path, "wb") as file:

        def write(data: bytes | memoryview) -> None:
            start = file.tell()
            file.write(data)
            # On Linux this starts the disk on fresh pages now, so that it works beside the copy and not after it.
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.fileno(), start, len(data), os.POSIX_FADV_DONTNEED)

        yield write
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Sources report their own faults, so an `OSError` in here is the destination's."""
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"Cannot write to {folder}: {error.strerror or error}. Check its disk space and permissions, or choose "
            "another place."
        ) from None
