"""Where a model's adapters come from: the names in its config, and whatever lies in its `adapter_dir`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from nemoserve.checkpoint.source import MAX_DEPTH, CheckpointSource, choose, locate, stamps, store_of
from nemoserve.conversion.manifest import digest_of
from nemoserve.errors import ConfigError, NemoserveError, OutputError, SourceUnavailableError
from nemoserve.storage import hub
from nemoserve.storage.blobs import Blob, Tree
from nemoserve.storage.faults import AccessRefusedError

# These say nothing about the adapter, and may pass.
NOT_THE_ADAPTERS_FAULT = (SourceUnavailableError, AccessRefusedError, OutputError)

_ARCHIVE = re.compile(r"(.+?)\.(nemo|tar|tar\.gz|tgz)", re.IGNORECASE)
_NOT_AN_ADAPTER = re.compile(r"\..*|lost\+found|__MACOSX|.*\.(part|partial|tmp)", re.IGNORECASE)


@dataclass(frozen=True)
class AdapterSource:
    location: str
    content: Tree | Blob | None  # None for one on the Hub, for a path that does not exist, and with a fault.
    configured: bool
    fault: NemoserveError | None = None  # Why its files could not be looked at.

    @property
    def stamp(self) -> str:
        return digest_of([self.location, stamps(self.content or {})])

    def locate(self) -> CheckpointSource:
        if self.fault:
            raise self.fault
        if isinstance(self.content, Blob):
            return CheckpointSource(self.location, self.content)
        return locate(self.location) if self.configured or self.content is None else choose(self.location, self.content)


@dataclass(frozen=True)
class Survey:
    claims: dict[str, list[AdapterSource]]
    folder_fault: NemoserveError | None  # With one, `claims` has only the names in the config.


def survey_sources(configured: Mapping[str, str], folder: str | None) -> Survey:
    """Every source that claims each name. It looks at sizes and dates only, and one fault hides no other source."""
    claims = defaultdict(list)
    for name, location in configured.items():
        claims[name].append(_configured_source(location))
    try:
        for name, source in _sources_in(folder) if folder is not None else ():
            claims[name].append(source)
    except NemoserveError as fault:
        return Survey(dict(claims), fault)
    return Survey(dict(claims), None)


def list_sources(configured: Mapping[str, str], folder: str | None) -> dict[str, list[AdapterSource]]:
    """The claims of a survey, for a caller that cannot wait for the folder or a store to come back."""
    survey = survey_sources(configured, folder)
    if survey.folder_fault:
        raise survey.folder_fault
    for name in configured:
        if isinstance(fault := survey.claims[name][0].fault, SourceUnavailableError):
            raise fault
    return survey.claims


def _configured_source(location: str) -> AdapterSource:
    content: Tree | Blob | None = None
    try:
        if not hub.parse_hub_path(location):
            store, location = store_of(location)
            content = store.file(location) or store.tree(location, MAX_DEPTH) or None
    except NOT_THE_ADAPTERS_FAULT as fault:
        return AdapterSource(location, None, configured=True, fault=fault)
    except ConfigError:  # A malformed address. Locating the source says so.
        pass
    return AdapterSource(location, content, configured=True)


def _sources_in(folder: str) -> Iterator[tuple[str, AdapterSource]]:
    store, root = store_of(folder)
    listing = store.listing(root)
    for entry in filter(_may_be_an_adapter, listing.files):
        if archive := _ARCHIVE.fullmatch(entry):
            yield archive[1], AdapterSource(f"{root}/{entry}", listing.files[entry], configured=False)
    faults = dict(listing.faults)
    for entry in filter(_may_be_an_adapter, listing.folders):
        try:
            if tree := store.tree(f"{root}/{entry}", MAX_DEPTH):
                yield entry, AdapterSource(f"{root}/{entry}", tree, configured=False)
        except NOT_THE_ADAPTERS_FAULT as fault:
            faults[entry] = fault
    for entry in filter(_may_be_an_adapter, faults):
        archive = None if entry in listing.folders else _ARCHIVE.fullmatch(entry)
        yield (
            archive[1] if archive else entry,
            AdapterSource(f"{root}/{entry}", None, configured=False, fault=faults[entry]),
        )


def _may_be_an_adapter(entry: str) -> bool:
    return entry.isprintable() and not _NOT_AN_ADAPTER.fullmatch(entry)


def conflict_message(name: str, sources: list[AdapterSource]) -> str:
    places = " and ".join(sorted(source.location for source in sources))
    return f"The name {name!r} is claimed by {places}. Rename or remove all but one."
