"""Upload a file to a bucket while it is being written. The object appears only when the upload is finished."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import IO, Protocol

from nemoserve.errors import NemoserveError
from nemoserve.storage.buckets import UPLOAD_CONNECTIONS, RemoteStore
from nemoserve.storage.sealed_folders import BLOCK_BYTES, FileDigests, block_digest, scratch_file


class _Destination(Protocol):
    def add(self, block: bytes) -> None: ...

    def finish(self) -> None: ...


class Upload:
    """Cuts what is written into blocks, and takes their digests on the way."""

    def __init__(self, destination: _Destination) -> None:
        self._destination = destination
        self._digests = FileDigests(size=0, blocks=[])
        self._pieces: list[memoryview] = []
        self._room = BLOCK_BYTES

    def write(self, data: bytes | memoryview) -> None:
        """The data must not be changed afterwards."""
        rest = memoryview(data)
        while rest:
            piece, rest = rest[: self._room], rest[self._room :]
            self._pieces.append(piece)
            self._room -= len(piece)
            if not self._room:
                self._send_block()

    def finish(self) -> FileDigests:
        if self._pieces:
            self._send_block()
        self._destination.finish()
        return self._digests

    def _send_block(self) -> None:
        block = b"".join(self._pieces)
        self._pieces, self._room = [], BLOCK_BYTES
        self._digests["size"] += len(block)
        self._digests["blocks"].append(block_digest(block))
        self._destination.add(block)


class _Parts:
    """S3 takes the blocks as parts of one object, several at a time. s3fs would wait for each batch of them."""

    def __init__(self, store: RemoteStore, url: str, pool: ThreadPoolExecutor) -> None:
        self._store = store
        self._url = url
        self._pool = pool
        self._id = store.call_s3("create_multipart_upload", url)["UploadId"]
        self._free_connections = threading.Semaphore(UPLOAD_CONNECTIONS)
        self._parts: list[Future[dict[str, object]]] = []
        self.is_finished = False

    def add(self, block: bytes) -> None:
        self._free_connections.acquire()
        for part in self._parts[-2 * UPLOAD_CONNECTIONS :]:
            if part.done():
                part.result()  # So that a failure shows before the end.
        self._parts.append(self._pool.submit(self._send, len(self._parts) + 1, block))

    def finish(self) -> None:
        parts = {"Parts": [part.result() for part in self._parts]}
        self._store.call_s3("complete_multipart_upload", self._url, UploadId=self._id, MultipartUpload=parts)
        self.is_finished = True

    def abort(self) -> None:
        with suppress(NemoserveError):  # The next conversion tries again.
            self._store.call_s3("abort_multipart_upload", self._url, UploadId=self._id)

    def _send(self, number: int, block: bytes) -> dict[str, object]:
        try:
            answer = self._store.call_s3("upload_part", self._url, UploadId=self._id, PartNumber=number, Body=block)
            return {"PartNumber": number, "ETag": answer["ETag"]}
        finally:
            self._free_connections.release()


class _WholeFile:
    """The other stores' clients want a file, so the blocks wait on this node's disk."""

    def __init__(self, store: RemoteStore, url: str, file: IO[bytes]) -> None:
        self._store = store
        self._url = url
        self._file = file

    def add(self, block: bytes) -> None:
        self._file.write(block)

    def finish(self) -> None:
        self._store.upload(self._file, self._url)


def uploading(url: str, size: int) -> AbstractContextManager[Upload]:
    """Begin the upload of so many bytes. It is dropped unless it is finished within the block."""
    store = RemoteStore(url)
    return _in_parts(store, url) if store.is_s3 and size > BLOCK_BYTES else _from_a_file(store, url)


@contextmanager
def _in_parts(store: RemoteStore, url: str) -> Iterator[Upload]:
    with ThreadPoolExecutor(UPLOAD_CONNECTIONS) as pool:
        parts = _Parts(store, url, pool)
        try:
            yield Upload(parts)
        finally:
            if not parts.is_finished:
                pool.shutdown(cancel_futures=True)
                parts.abort()


@contextmanager
def _from_a_file(store: RemoteStore, url: str) -> Iterator[Upload]:
    with scratch_file() as file:
        yield Upload(_WholeFile(store, url, file))
