"""Object stores such as S3, reached through fsspec.

Throttling, errors of the server and cut connections are retried by the store's own client, and nowhere else. It tries
each request again by itself, so one failed part does not cost a whole upload.

fsspec's `isfile`, and its `find` with a depth, answer any error as if the object did not exist. So `info` and `ls` are
used instead.
"""

import posixpath
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import IO, NamedTuple

import fsspec

from nemoserve.errors import ConfigError, SourceUnavailableError
from nemoserve.json_types import JsonObject
from nemoserve.storage.blobs import Blob
from nemoserve.storage.faults import AccessRefusedError, EmptyFolderError
from nemoserve.storage.store import Listing, Store

CONNECTIONS = 32  # A store limits each connection, so speed comes from having several.
UPLOAD_CONNECTIONS = 16  # Each holds its part in memory twice.
_PART_BYTES = 8 * 2**20
# The keys under which the various stores give something that changes when an object does, best first.
_VERSION_KEYS = ("ETag", "etag", "mtime", "created")
_TIME_KEYS = ("LastModified", "last_modified", "mtime", "created")
_EXTRA_BY_SCHEME = {
    "s3": "s3",
    "s3a": "s3",
    "gs": "gcs",
    "gcs": "gcs",
    "az": "azure",
    "abfs": "azure",
    "abfss": "azure",
}
_CLIENT_OPTIONS: dict[str, JsonObject] = {
    "s3": {"config_kwargs": {"max_pool_connections": 2 * CONNECTIONS}},
    "azure": {"anon": False},  # Otherwise it would not look for the machine's or the pod's identity.
}
_UPLOAD_OPTIONS: dict[str, JsonObject] = {
    "s3": {"chunksize": _PART_BYTES, "max_concurrency": UPLOAD_CONNECTIONS},
    "azure": {"max_concurrency": UPLOAD_CONNECTIONS},
}
_REFUSING_STATUSES = (401, 403)


class StoredObject(NamedTuple):
    size: int
    modified: float  # In seconds since the epoch, by the store's clock.


class RemoteStore(Store):
    """The object store that `url` is in. Its methods take whole URLs as their paths.

    It can be sent to another node, which then uses its own credentials.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        self._kind = _EXTRA_BY_SCHEME.get(url.partition("://")[0], "")
        try:
            self._fs, _ = fsspec.url_to_fs(url, use_listings_cache=False, **_CLIENT_OPTIONS.get(self._kind, {}))
        except ImportError as error:
            remedy = f"Install it with: pip install 'nemoserve[{self._kind}]'" if self._kind else f"{error}."
            raise ConfigError(f"Cannot open {url}, since the library for that store is missing. {remedy}") from None
        except ValueError as error:
            remedy = "Check the credentials." if self._kind else "An address starts with s3://, gs:// or az://."
            raise ConfigError(f"Cannot open {url}: {error}. {remedy}") from None

    def __reduce__(self) -> tuple[type["RemoteStore"], tuple[str]]:
        return RemoteStore, (self._url,)

    @property
    def is_s3(self) -> bool:
        return self._kind == "s3"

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

    def known_file(self, url: str, size: int) -> Blob:
        """The file at `url`, whose size is known without asking."""
        return self._blob(url, {"name": _without_scheme(url), "size": size})

    def objects(self, url: str) -> dict[str, StoredObject]:
        """Every object under `url`, at any depth, by its path from there."""
        prefix = f"{_without_scheme(url)}/"
        found = {}
        with _translating_errors(url), suppress(FileNotFoundError):
            found = self._fs.find(f"{url}/", detail=True)
        return {
            name.removeprefix(prefix): StoredObject(info["size"], _time_of(info))
            for name, info in found.items()
            if name.startswith(prefix) and not name.endswith("/") and info["type"] == "file"
        }

    def write(self, url: str, content: bytes) -> None:
        with _translating_errors(url, "write"):
            self._fs.pipe_file(url, content)

    def put(self, file: Path, url: str) -> None:
        with _translating_errors(url, "write"):
            self._fs.put_file(str(file), url, **_UPLOAD_OPTIONS.get(self._kind, {}))

    def upload(self, file: IO[bytes], url: str) -> None:
        """Put an open file into the store. It need not have a name."""
        file.flush()
        file.seek(0)
        self.put(Path(f"/dev/fd/{file.fileno()}"), url)

    def copy(self, source: str, url: str) -> None:
        """The store does it by itself, so no byte passes through this node."""
        with _translating_errors(url, "write"):
            self._fs.cp_file(source, url)

    def remove_file(self, url: str) -> None:
        with _translating_errors(url, "delete"), suppress(FileNotFoundError):
            self._fs.rm_file(url)

    def remove(self, url: str) -> None:
        # One by one, because `rm` would read a name such as `a[1]` as a pattern.
        for name in self.objects(url):
            self.remove_file(f"{url}/{name}")
        if self.file(url):
            self.remove_file(url)

    def call_s3(self, method: str, url: str, **arguments: object) -> JsonObject:
        """Make one of the requests by which S3 takes an object in parts."""
        bucket, _, key = _without_scheme(url).partition("/")
        with _translating_errors(url, "write"):
            return dict(self._fs.call_s3(method, Bucket=bucket, Key=key, **arguments))

    def abort_unfinished_uploads(self, url: str, older_than_s: float = 0) -> None:
        """S3 keeps the parts of a killed upload for ever, and shows them in no listing. The others drop theirs."""
        if not self.is_s3:
            return
        bucket, _, prefix = _without_scheme(url).partition("/")
        with suppress(AccessRefusedError), _translating_errors(url, "delete"), suppress(FileNotFoundError):
            listing = self._fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=f"{prefix}/".lstrip("/"))
            for upload in listing.get("Uploads", ()):
                if not older_than_s or time.time() - upload["Initiated"].timestamp() >= older_than_s:
                    names = {"Bucket": bucket, "Key": upload["Key"], "UploadId": upload["UploadId"]}
                    self._fs.call_s3("abort_multipart_upload", **names)

    def missing(self, url: str) -> ConfigError:
        return EmptyFolderError(f"{url} does not exist or is empty. Check the bucket and the path.")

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


def _time_of(info: JsonObject) -> float:
    value = next(info[key] for key in _TIME_KEYS if info.get(key))
    return value.timestamp() if isinstance(value, datetime) else float(value)


@contextmanager
def _translating_errors(url: str, verb: str = "read") -> Iterator[None]:
    """Turn whatever the store's client raises into an error that tells the user what to check."""
    try:
        yield
    except FileNotFoundError:
        raise ConfigError(f"{url} does not exist. Check the bucket and the path.") from None
    except Exception as error:  # Each store's client has its own tree of errors.
        if _is_refusal(error):
            right = "" if verb == "read" else f", and that they may {verb} there"
            raise AccessRefusedError(f"Access to {url} was refused ({error}). Check the credentials{right}.") from None
        raise SourceUnavailableError(
            f"Cannot {verb} {url}: {error}. Check the network and the store, then try again."
        ) from None


def _is_refusal(error: BaseException) -> bool:
    status = getattr(error, "status_code", None) or getattr(error, "code", None)
    is_about_identity = any(word in type(error).__name__ for word in ("Credential", "Authentication"))
    is_forbidden_by_gcs = isinstance(error, OSError) and str(error).startswith("Forbidden")
    if isinstance(error, PermissionError) or status in _REFUSING_STATUSES or is_about_identity or is_forbidden_by_gcs:
        return True
    return error.__cause__ is not None and _is_refusal(error.__cause__)
