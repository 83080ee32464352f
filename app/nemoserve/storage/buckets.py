"""Object stores such as S3, reached through fsspec. Retries are left to the store's own client.

fsspec's `isfile`, and its `find` with a depth, answer any error as if the object did not exist. So `info` and `ls` are
used instead.
"""

import posixpath
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import fsspec

from nemoserve.errors import ConfigError, SourceUnavailableError
from nemoserve.json_types import JsonObject
from nemoserve.storage.blobs import Blob
from nemoserve.storage.faults import AccessRefusedError
from nemoserve.storage.store import Listing, Store

# The keys under which the various stores give something that changes when an object does, best first.
_VERSION_KEYS = ("ETag", "etag", "mtime", "created")


class RemoteStore(Store):
    """The object store that `url` is in. Its methods take whole URLs as their paths."""

    def __init__(self, url: str) -> None:
        try:
            self._fs, _ = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise ConfigError(f"Cannot open {url}: {error}. For s3://, install nemoserve's `s3` extra.") from None

    def file(self, url: str) -> Blob | None:
        try:
            with _translating_errors(url), suppress(FileNotFoundError):
                info = self._fs.info(url)
                return self._blob(url, info) if info["type"] == "file" else None
        except AccessRefusedError:
            # With credentials that are confined to a prefix, S3 also refuses a folder's own name, and names that do
            # not exist. So the refusal counts only if a listing shows an object of this name.
            if any(_without_scheme(url) == info["name"] for info in self._entries(url)):
                raise
        return None

    def listing(self, url: str) -> Listing:
        listing = Listing()
        folder = _without_scheme(url)
        for info in self._entries(url):
            parent, name = posixpath.split(info["name"].rstrip("/"))
            if parent != folder:  # The marker that some tools make for a folder, or a file at this very URL.
                continue
            if info["type"] == "directory":
                listing.folders.append(name)
            else:
                listing.files[name] = self._blob(f"{url}/{name}", info)
        return listing

    def move_in(self, file: Path, url: str) -> None:
        with _translating_errors(url):
            self._fs.put_file(str(file), url)
        file.unlink()

    def remove(self, url: str) -> None:
        with _translating_errors(url):
            for name in self._fs.find(url):  # One by one, because `rm` would read a name such as `a[1]` as a pattern.
                self._fs.rm_file(name)

    def missing(self, url: str) -> ConfigError:
        return ConfigError(f"{url} does not exist or is empty. Check the bucket and the path.")

    def _entries(self, url: str) -> list[JsonObject]:
        """fsspec's description of each thing in a folder."""
        with _translating_errors(url), suppress(FileNotFoundError):
            return list(self._fs.ls(url, detail=True))
        return []

    def _blob(self, url: str, info: JsonObject) -> Blob:
        def read_at(offset: int, buffer: memoryview) -> None:
            with _translating_errors(url):
                data = self._fs.cat_file(info["name"], start=offset, end=offset + len(buffer))
                if len(data) != len(buffer):
                    raise OSError(f"{len(data):,} of {len(buffer):,} bytes arrived")
            buffer[:] = data

        versions = [info[key] for key in _VERSION_KEYS if key in info]
        version = versions[0] if versions else time.time_ns()  # With no version, it may have changed at any time.
        return Blob(url, info["size"], read_at, stamp=f"{url} {info['size']} {version}", remote=True)


def _without_scheme(url: str) -> str:
    return str(fsspec.core.strip_protocol(url)).rstrip("/")


@contextmanager
def _translating_errors(url: str) -> Iterator[None]:
    """Turn whatever the store's client raises into an error that tells the user what to check."""
    try:
        yield
    except FileNotFoundError:
        raise ConfigError(f"{url} does not exist. Check the bucket and the path.") from None
    except Exception as error:  # Each store's client has its own tree of errors.
        if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
            raise AccessRefusedError(f"Access to {url} was refused ({error}). Check the credentials.") from None
        raise SourceUnavailableError(
            f"Cannot read {url}: {error}. Check the network and the store, then try again."
        ) from None
