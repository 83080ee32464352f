"""Adding, replacing and removing the adapters in an `adapter_dir`."""

import os
from pathlib import Path

from nemoserve.adapters.catalog import AdapterCatalog
from nemoserve.adapters.sources import AdapterSource
from nemoserve.adapters.store import remove_abandoned
from nemoserve.checkpoint.source import CheckpointSource, store_of
from nemoserve.conversion.writing import writing_to
from nemoserve.errors import CheckpointError, ConfigError, RefusedError, UnsupportedError
from nemoserve.storage.blobs import local_blob

_PREFIX = ".upload-"  # Scans pass over hidden names.


class Uploads:
    """An upload is only a file named by its id, so any Converter of the model can go on with it."""

    def __init__(self, catalog: AdapterCatalog) -> None:
        assert catalog.folder is not None
        self._catalog = catalog
        self._store, self._root = store_of(catalog.folder)
        # Beside its final place if that is local, so that it appears there by rename.
        self._landing = catalog.store.staging if "://" in self._root else Path(self._root)

    def write(self, upload: str, offset: int, data: bytes) -> None:
        with writing_to(self._landing):
            if not offset:
                self._landing.mkdir(parents=True, exist_ok=True)
                remove_abandoned(self._landing, f"{_PREFIX}*")
            with open(self._path(upload), "r+b" if offset else "wb") as file:
                file.seek(offset)
                file.write(data)

    def discard(self, upload: str) -> None:
        self._path(upload).unlink(missing_ok=True)

    def commit(self, upload: str, name: str) -> tuple[str, bool]:
        """The version, and whether the name is new. What had the name stays until the upload is known to be good."""
        path, catalog = self._path(upload), self._catalog
        with catalog.lock, catalog.store.locked(), writing_to(self._landing):
            earlier = self._own_sources(name)
            try:
                version, rank = catalog.store.convert(CheckpointSource(str(path), local_blob(str(path))))
            except (CheckpointError, ConfigError, UnsupportedError) as error:
                raise RefusedError(str(error).replace(str(path), "the upload"), 422, "invalid_adapter") from None
            with open(path, "rb") as file:
                os.fsync(file.fileno())
            location = f"{self._root}/{name}.nemo"  # Any archive may bear that ending: the content decides.
            self._store.move_in(path, location)
            for source in earlier:
                if source.location != location:
                    self._store.remove(source.location)
            catalog.adopt(name, AdapterSource(location, self._store.file(location), configured=False), version, rank)
            return version, not earlier

    def delete(self, name: str) -> None:
        with self._catalog.lock, writing_to(self._landing):
            if not (sources := self._own_sources(name)):
                raise RefusedError(f"There is no adapter named {name!r}.", 404, "model_not_found")
            for source in sources:
                self._store.remove(source.location)
            self._catalog.drop(name)

    def _own_sources(self, name: str) -> list[AdapterSource]:
        sources = self._catalog.sources_of(name)
        if any(source.configured for source in sources):
            message = f"The adapter {name!r} is named in the serve config. Change it there, or use another name."
            raise RefusedError(message, 409, "adapter_conflict")
        return sources

    def _path(self, upload: str) -> Path:
        return self._landing / f"{_PREFIX}{upload}"
