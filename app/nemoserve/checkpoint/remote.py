"""Object stores, through fsspec: ranged reads, each retried with back-off."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import fsspec

from nemoserve.checkpoint.blobs import Blob, Tree
from nemoserve.errors import ConfigError, SourceUnavailableError

RETRY_DELAYS_S = (0.5, 1.0, 2.0, 4.0)

T = TypeVar("T")


def with_retries(what: str, attempt: Callable[[], T]) -> T:
    delays = iter(RETRY_DELAYS_S)
    while True:
        try:
            return attempt()
        except FileNotFoundError:
            raise ConfigError(f"{what} does not exist. Check the bucket and the path.") from None
        except Exception as error:  # Each store's client has its own tree of errors.
            if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
                raise ConfigError(f"Access to {what} was refused ({error}). Check the credentials.") from None
            if (delay := next(delays, None)) is None:
                raise SourceUnavailableError(
                    f"Cannot read {what}: {error}. Check the network and the store, then try again."
                ) from None
            time.sleep(delay)


class RemoteStore:
    """`LocalStore`, for URLs."""

    def __init__(self, url: str) -> None:
        try:
            self._fs, _ = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise ConfigError(f"Cannot open {url}: {error}. For s3://, install nemoserve's `s3` extra.") from None

    def file(self, url: str) -> Blob | None:
        if not with_retries(url, lambda: self._fs.isfile(url)):
            return None
        return self._blob(url, with_retries(url, lambda: self._fs.info(url)))

    def tree(self, url: str, depth: int) -> Tree:
        root = fsspec.core.strip_protocol(url).rstrip("/")
        found = with_retries(url, lambda: self._fs.find(root, maxdepth=depth, detail=True))
        paths = {name.removeprefix(root).lstrip("/"): info for name, info in found.items() if not name.endswith("/")}
        return {path: self._blob(f"{url}/{path}", info) for path, info in paths.items()}

    def move_in(self, file: Path, url: str) -> None:
        with_retries(url, lambda: self._fs.put_file(str(file), url))
        file.unlink()

    def remove(self, url: str) -> None:
        # Object by object, because `rm` would read a name such as `a[1]` as a pattern.
        for name in with_retries(url, lambda: self._fs.find(url)):
            with_retries(url, partial(self._fs.rm_file, name))

    def missing(self, url: str) -> ConfigError:
        return ConfigError(f"{url} does not exist or is empty. Check the bucket and the path.")

    def _blob(self, url: str, info: dict[str, Any]) -> Blob:
        def read_at(offset: int, buffer: memoryview) -> None:
            def attempt() -> None:
                data = self._fs.cat_file(info["name"], start=offset, end=offset + len(buffer))
                if len(data) != len(buffer):
                    raise OSError(f"{len(data):,} of {len(buffer):,} bytes arrived")
                buffer[:] = data

            with_retries(url, attempt)

        version = next((info[key] for key in ("ETag", "etag", "mtime", "created") if key in info), time.time_ns())
        return Blob(url, info["size"], read_at, stamp=f"{url} {info['size']} {version}", remote=True)
