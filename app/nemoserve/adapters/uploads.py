"""Add, replace and remove the adapters in an `adapter_dir`, as the HTTP API asks."""

import os
from pathlib import Path

from nemoserve.adapters.catalog import AdapterCatalog
from nemoserve.adapters.sources import AdapterSource
from nemoserve.checkpoint.source import CheckpointSource
from nemoserve.errors import CheckpointError, ConfigError, RefusedError, UnsupportedError
from nemoserve.storage.blobs import local_blob
from nemoserve.storage.locations import store_of
from nemoserve.storage.publishing import remove_abandoned, writing_to

_UPLOAD_PREFIX = ".upload-"  # Scans pass over hidden names.


class Uploads:
    """Takes an adapter's archive piece by piece, and moves it into the `adapter_dir` once it has converted.

    An upload is only a file named by its id, so any Converter of the model can go on with it.
    """

    def __init__(self, catalog: AdapterCatalog) -> None:
        assert catalog.folder is not None
        self._catalog = catalog
        self._storage, self._adapter_dir = store_of(catalog.folder)
        # An upload lies beside its final place if that is local, so that it appears there by rename.
        is_remote = "://" in self._adapter_dir
        self._upload_folder = catalog.store.staging if is_remote else Path(self._adapter_dir)

    def write(self, upload_id: str, offset: int, data: bytes) -> None:
        """Write one piece. The piece at offset 0 begins the upload."""
        is_first_piece = offset == 0
        with writing_to(self._upload_folder):
            if is_first_piece:
                self._upload_folder.mkdir(parents=True, exist_ok=True)
                remove_abandoned(self._upload_folder, f"{_UPLOAD_PREFIX}*")
            with open(self._upload_path(upload_id), "wb" if is_first_piece else "r+b") as file:
                file.seek(offset)
                file.write(data)

    def discard(self, upload_id: str) -> None:
        self._upload_path(upload_id).unlink(missing_ok=True)

    def commit(self, upload_id: str, name: str) -> tuple[str, bool]:
        """Serve a finished upload under `name`. Returns its version, and whether the name is new.

        What had the name stays until the upload is known to be good.
        """
        catalog = self._catalog
        path = self._upload_path(upload_id)
        with catalog.lock, catalog.store.locked(), writing_to(self._upload_folder):
            replaced_sources = self._changeable_sources(name)
            version, rank = self._convert(path)
            with open(path, "rb") as file:
                os.fsync(file.fileno())
            location = f"{self._adapter_dir}/{name}.nemo"  # Any archive may bear that ending: the content decides.
            self._storage.move_in(path, location)
            for replaced in replaced_sources:
                if replaced.location != location:
                    self._storage.remove(replaced.location)
            source = AdapterSource(location, self._storage.file(location), configured=False)
            catalog.add_converted(name, source, version, rank)
            return version, not replaced_sources

    def delete(self, name: str) -> None:
        """Remove an adapter's files from the `adapter_dir`, and stop serving it."""
        with self._catalog.lock, writing_to(self._upload_folder):
            sources = self._changeable_sources(name)
            if not sources:
                raise RefusedError(f"There is no adapter named {name!r}.", 404, "model_not_found")
            for source in sources:
                self._storage.remove(source.location)
            self._catalog.remove(name)

    def _convert(self, path: Path) -> tuple[str, int]:
        try:
            return self._catalog.store.convert(CheckpointSource(str(path), local_blob(str(path))))
        except (CheckpointError, ConfigError, UnsupportedError) as error:
            message = str(error).replace(str(path), "the upload")  # The client knows nothing of that path.
            raise RefusedError(message, 422, "invalid_adapter") from None

    def _changeable_sources(self, name: str) -> list[AdapterSource]:
        """The sources of this name. If the serve config names it, it is not the API's to change."""
        sources = self._catalog.sources_of(name)
        if any(source.configured for source in sources):
            message = f"The adapter {name!r} is named in the serve config. Change it there, or use another name."
            raise RefusedError(message, 409, "adapter_conflict")
        return sources

    def _upload_path(self, upload_id: str) -> Path:
        return self._upload_folder / f"{_UPLOAD_PREFIX}{upload_id}"
