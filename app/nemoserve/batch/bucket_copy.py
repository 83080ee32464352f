"""The copy in a bucket of a batch's progress. The batch works on a local file, which a new pod would not have.

OUTPUT               the records in order, once the batch has finished
OUTPUT.progress      as on a disk
OUTPUT.partial/      the records so far, in pieces, since an object cannot be appended to
"""

import shutil
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from nemoserve.config import node_cache_root
from nemoserve.conversion.manifest import digest_of
from nemoserve.errors import NemoserveError
from nemoserve.storage.buckets import RemoteStore
from nemoserve.storage.heartbeat import heartbeat, sole_writer
from nemoserve.storage.publishing import staging_folder, writing_to

UPLOAD_INTERVAL_S = 5
_PIECE_BYTES = 64 * 2**20
_COPY_BYTES = 8 * 2**20


class BucketCopy:
    def __init__(self, url: str, working_file: Path) -> None:
        self.working_file = working_file
        self._url = url
        self._pieces = f"{url}.partial/records"
        self._store = RemoteStore(url)
        self._lock = threading.Lock()
        self._uploaded_bytes = 0
        self._is_finished = False

    def restore(self) -> None:
        """Bring back what earlier runs left. A record that is there twice counts once."""
        pieces = [self._store.file(self._url), *self._store.listing(self._pieces).files.values()]
        with open(self.working_file, "wb") as file:
            for piece in filter(None, pieces):
                shutil.copyfileobj(piece.open(_COPY_BYTES), file, _COPY_BYTES)
            self._uploaded_bytes = file.tell()
        if progress := self._store.file(f"{self._url}.progress"):
            Path(f"{self.working_file}.progress").write_bytes(progress.read())

    def discard(self) -> None:
        self._store.remove(self._pieces)
        self._store.remove_file(self._url)

    def save_progress(self, content: bytes) -> None:
        self._store.write(f"{self._url}.progress", content)

    def save_new_records(self) -> None:
        with self._lock:
            if self._is_finished or not self.working_file.exists():
                return
            with open(self.working_file, "rb") as file:
                file.seek(self._uploaded_bytes)
                # The last line may be one that is still being written.
                while piece := b"".join(line for line in file.readlines(_PIECE_BYTES) if line.endswith(b"\n")):
                    self._store.write(f"{self._pieces}/{uuid.uuid4().hex}", piece)
                    self._uploaded_bytes = file.seek(self._uploaded_bytes + len(piece))

    def stop_saving_records(self) -> None:
        """Call this before the working file is put in order."""
        self.save_new_records()
        with self._lock:
            self._is_finished = True

    def publish(self) -> None:
        with open(self.working_file, "rb") as file:
            self._store.upload(file, self._url)
        self._store.remove(self._pieces)


@contextmanager
def bucket_copy(url: str) -> Iterator[BucketCopy]:
    """Keep other batches away from the output, and give its copy a new working file."""
    folder = node_cache_root() / "batches" / digest_of(url)
    with ExitStack() as cleanup:
        cleanup.enter_context(sole_writer(f"{url}.partial/claims", url))
        with writing_to(folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
            cleanup.enter_context(staging_folder(folder))
        yield BucketCopy(url, folder / "records")


@contextmanager
def saving_records(copy: BucketCopy) -> Iterator[None]:
    """Upload the new records every few seconds, and once more however the block ends."""
    try:
        with heartbeat(copy.save_new_records, UPLOAD_INTERVAL_S):
            yield
    finally:
        with suppress(NemoserveError):  # The next run answers those lines again.
            copy.save_new_records()
