"""The cache's record of each model that follows a training run: its versions, and which of them is to be served."""

import json
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from nemoserve.errors import CheckpointError, ConfigError, OutputError
from nemoserve.json_types import JsonObject
from nemoserve.storage.blobs import Blob
from nemoserve.storage.locations import store_of
from nemoserve.storage.publishing import publish_text, writing_to

FORMAT_VERSION = 1


@dataclass
class Version:
    """One checkpoint of a model."""

    id: str
    checkpoint: str
    step: int | None
    position: list[int] | None = None  # Its place in the run, if its name tells.
    files: str = ""  # A digest that changes when the checkpoint's files do.
    model: str | None = None  # Its name in the cache. It is None for one that was refused for good.
    is_proven: bool = False  # Whether a replica has answered the probe with it.
    error: str | None = None  # Why it was refused.


@dataclass
class VersionRecord:
    layout: str  # A digest of all but the weights' values. It is the same for every version that is not refused.
    versions: list[Version]  # Oldest first.
    serving: str  # The version that every replica had before the present rollout.
    target: str | None = None  # The version that is being rolled out.
    pinned: str | None = None
    to_remove: list[str] = field(default_factory=list)  # Models of dropped versions that are still in the cache.

    @classmethod
    def from_json(cls, document: JsonObject) -> "VersionRecord":
        fields = {key: value for key, value in document.items() if key != "format_version"}
        return cls(**{**fields, "versions": [Version(**version) for version in fields["versions"]]})

    def to_json(self) -> JsonObject:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    def __getitem__(self, version_id: str) -> Version:
        return {version.id: version for version in self.versions}[version_id]

    @property
    def start_version(self) -> Version:
        """What a new replica starts on."""
        if self.target and self[self.target].is_proven:
            return self[self.target]
        return self[self.serving]


class VersionRecords:
    """The records in one folder, on a disk or in a bucket. Each has one writer, the model's Converter."""

    def __init__(self, folder: str) -> None:
        self._store, self._folder = store_of(folder)

    def location_of(self, key: str) -> str:
        return f"{self._folder}/{key}.json"

    def read(self, key: str) -> VersionRecord | None:
        file = self._store.file(self.location_of(key))
        return _parse(file) if file else None

    def write(self, key: str, record: VersionRecord) -> None:
        text = json.dumps(record.to_json(), indent=1)
        if "://" in self._folder:
            self._store.write(self.location_of(key), text.encode())
            return
        folder = Path(self._folder)
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
            publish_text(Path(self.location_of(key)), text, draft=folder / f"{uuid.uuid4().hex}.new")

    def models_to_start_on(self) -> set[str | None]:
        """The models that a service needs when it is started again."""
        return {record[chosen].model for record in self._all() for chosen in (record.serving, record.target) if chosen}

    def models_listed(self) -> set[str | None]:
        return {version.model for record in self._all() for version in record.versions}

    def _all(self) -> list[VersionRecord]:
        files = self._store.listing(self._folder).files
        return [_parse(file) for name, file in files.items() if name.endswith(".json")]


def _parse(file: Blob) -> VersionRecord:
    with suppress(CheckpointError, TypeError, LookupError):
        document = file.json()
        if document["format_version"] != FORMAT_VERSION:
            raise OutputError(f"{file.name} has the format version {document['format_version']}. Upgrade nemoserve.")
        return VersionRecord.from_json(document)
    raise ConfigError(f"{file.name} is damaged. Delete it, and its model starts on the newest checkpoint, with no pin.")
