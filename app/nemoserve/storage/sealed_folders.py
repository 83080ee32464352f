"""A folder in a bucket that is read whole or not at all, although a bucket cannot rename.

Its files are written first, and its seal last. The seal lists the files with their digests, and a folder without one
does not count. Such a folder is named by its content, so two writers of one write the same bytes.
"""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, TypedDict, cast

import orjson
from blake3 import blake3

from nemoserve.config import node_cache_root
from nemoserve.errors import CheckpointError, OutputError
from nemoserve.json_types import JsonObject
from nemoserve.storage.blobs import Blob, Tree
from nemoserve.storage.buckets import CONNECTIONS, RemoteStore
from nemoserve.storage.damage import reporting_damage
from nemoserve.storage.publishing import start_writing_back, writing_to

SEAL_FILE = "seal.json"
FORMAT_VERSION = 1
# Each block has a digest of its own, so that blocks can be fetched and checked in any order. S3 takes no smaller parts.
BLOCK_BYTES = 5 * 2**20
_DIGEST_BYTES = 16


class FileDigests(TypedDict):
    size: int
    blocks: list[str]


class Seal(TypedDict):
    """The content of `SEAL_FILE`."""

    format_version: int
    files: dict[str, FileDigests]
    about: JsonObject  # What the writer wants to know when it finds the folder again.


def digests_of(file: Blob) -> FileDigests:
    return FileDigests(size=file.size, blocks=[block_digest(_block(file, start)) for start in _block_starts(file.size)])


def write_seal(url: str, files: Mapping[str, FileDigests], about: JsonObject) -> None:
    seal = Seal(format_version=FORMAT_VERSION, files=dict(sorted(files.items())), about=about)
    RemoteStore(url).write(f"{url}/{SEAL_FILE}", orjson.dumps(seal))


def read_seal(url: str) -> Seal | None:
    """Return None if the folder is not there, or not finished."""
    file = RemoteStore(url).file(f"{url}/{SEAL_FILE}")
    if file is None:
        return None
    with reporting_damage(file.name):
        seal = cast(Seal, file.json())
        if seal["format_version"] != FORMAT_VERSION:
            raise OutputError(f"{file.name} has the format version {seal['format_version']}. Upgrade nemoserve.")
        for name in seal["files"]:
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                raise ValueError(f"the file {name!r} lies outside the folder")
    return seal


def require_seal(url: str) -> Seal:
    seal = read_seal(url)
    if seal is None:
        raise CheckpointError(f"{url} is no longer in the cache. Deploy the model again, which converts it anew.")
    return seal


def sealed_files(url: str, seal: Seal) -> Tree:
    store = RemoteStore(url)
    return {name: store.known_file(f"{url}/{name}", file["size"]) for name, file in seal["files"].items()}


def upload_sealed(files: Tree, url: str, about: JsonObject, before_sealing: Callable[[], None] = lambda: None) -> None:
    """Copy files from anywhere into a sealed folder, one at a time."""
    store = RemoteStore(url)
    digests = {}
    for name, file in sorted(files.items()):
        with scratch_file() as copy:
            blocks = _copy_blocks(file, copy.fileno())
            digests[name] = FileDigests(size=file.size, blocks=blocks)
            store.upload(copy, f"{url}/{name}")
    before_sealing()
    write_seal(url, digests, about)


def download(url: str, seal: Seal, folder: Path) -> None:
    """Fill the files in `folder`, which are there at their full sizes, and check every block on the way."""
    files = sealed_files(url, seal)

    def fetch(name: str, index: int) -> None:
        data = _block(files[name], index * BLOCK_BYTES)
        if block_digest(data) != seal["files"][name]["blocks"][index]:
            raise CheckpointError(
                f"{files[name].name} differs from the digest that was taken when it was written. "
                f"Delete {url}, and deploy the model again."
            )
        with open(folder / name, "r+b") as file:
            file.seek(index * BLOCK_BYTES)
            file.write(data)
            start_writing_back(file, index * BLOCK_BYTES, len(data))

    blocks = [(name, index) for name, file in seal["files"].items() for index in range(len(file["blocks"]))]
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        for _ in pool.map(lambda block: fetch(*block), blocks):  # An error cancels the blocks that have not begun.
            pass


@contextmanager
def scratch_file() -> Iterator[IO[bytes]]:
    """A file on this node's own disk. It has no name, so that even a killed process leaves nothing."""
    folder = node_cache_root()
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            yield file


def _copy_blocks(source: Blob, descriptor: int) -> list[str]:
    def copy(start: int) -> str:
        data = _block(source, start)
        if os.pwrite(descriptor, data, start) != len(data):
            raise OSError("the disk is full")
        return block_digest(data)

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        return list(pool.map(copy, _block_starts(source.size)))


def _block_starts(size: int) -> range:
    return range(0, size, BLOCK_BYTES)


def _block(file: Blob, start: int) -> bytearray:
    data = bytearray(min(BLOCK_BYTES, file.size - start))
    file.read_into(start, memoryview(data))
    return data


def block_digest(data: bytes | bytearray) -> str:
    return blake3(data).hexdigest(_DIGEST_BYTES)
