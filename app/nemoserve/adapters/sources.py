"""Where a model's adapters come from: the names in its config, and whatever lies in its `adapter_dir`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from nemoserve.checkpoint.source import MAX_FOLDER_DEPTH, CheckpointSource, locate, locate_in_tree
from nemoserve.conversion.manifest import digest_of
from nemoserve.errors import ConfigError, NemoserveError, OutputError, SourceUnavailableError
from nemoserve.storage import hub
from nemoserve.storage.blobs import Blob, Tree, stamps
from nemoserve.storage.faults import AccessRefusedError
from nemoserve.storage.locations import store_of

# These errors come from a disk, a store or their permissions. They say nothing about the adapter, and may pass.
NOT_THE_ADAPTERS_FAULT = (SourceUnavailableError, AccessRefusedError, OutputError)

_ARCHIVE = re.compile(r"(?P<adapter>.+?)\.(nemo|tar|tar\.gz|tgz)", re.IGNORECASE)
_NOT_AN_ADAPTER = re.compile(r"\..*|lost\+found|__MACOSX|.*\.(part|partial|tmp)", re.IGNORECASE)


@dataclass(frozen=True)
class AdapterSource:
    """The file or folder of one adapter, as a listing found it. None of it has been read."""

    location: str
    content: Tree | Blob | None  # None for one on the Hub, for a path that does not exist, and with a fault.
    configured: bool  # Whether the config names it. Otherwise it lies in the `adapter_dir`.
    fault: NemoserveError | None = None  # Why its files could not be looked at.

    @property
    def stamp(self) -> str:
        """A digest that changes whenever the files may have."""
        return digest_of([self.location, stamps(self.content or {})])

    def locate(self) -> CheckpointSource:
        """Find the checkpoint to convert. One on the Hub is downloaded."""
        if self.fault:
            raise self.fault
        if isinstance(self.content, Blob):
            return CheckpointSource(self.location, self.content)
        if self.configured or self.content is None:
            return locate(self.location)
        return locate_in_tree(self.location, self.content)


@dataclass(frozen=True)
class SourceSurvey:
    """What one look at the config and the `adapter_dir` found."""

    sources_by_name: dict[str, list[AdapterSource]]  # A name with several sources is in conflict.
    folder_fault: NemoserveError | None  # Why the `adapter_dir` could not be listed. Its names are then missing.


def survey_sources(configured: Mapping[str, str], folder: str | None) -> SourceSurvey:
    """Find every source of each name. This looks at sizes and dates only, and one fault hides no other source."""
    sources_by_name = defaultdict(list)
    for name, location in configured.items():
        sources_by_name[name].append(_configured_source(location))
    folder_fault = None
    if folder is not None:
        try:
            for name, source in _sources_in(folder):
                sources_by_name[name].append(source)
        except NemoserveError as fault:
            folder_fault = fault
    return SourceSurvey(dict(sources_by_name), folder_fault)


def list_sources(configured: Mapping[str, str], folder: str | None) -> dict[str, list[AdapterSource]]:
    """Find every source of each name, or raise. It is for a caller that cannot wait for a store to come back."""
    survey = survey_sources(configured, folder)
    if survey.folder_fault:
        raise survey.folder_fault
    for name in configured:
        configured_source = survey.sources_by_name[name][0]
        if isinstance(configured_source.fault, SourceUnavailableError):
            raise configured_source.fault
    return survey.sources_by_name


def conflict_message(name: str, sources: list[AdapterSource]) -> str:
    """What to tell the user of a name that has several sources."""
    locations = " and ".join(sorted(source.location for source in sources))
    return f"The name {name!r} is claimed by {locations}. Rename or remove all but one."


def _configured_source(location: str) -> AdapterSource:
    content: Tree | Blob | None = None
    try:
        if not hub.parse_hub_path(location):
            store, location = store_of(location)
            content = store.file(location) or store.tree(location, MAX_FOLDER_DEPTH) or None
    except NOT_THE_ADAPTERS_FAULT as fault:
        return AdapterSource(location, None, configured=True, fault=fault)
    except ConfigError:  # A malformed address. Locating the source says so.
        pass
    return AdapterSource(location, content, configured=True)


def _sources_in(folder: str) -> Iterator[tuple[str, AdapterSource]]:
    """Yield each archive and each subfolder of an `adapter_dir`, with the name of its adapter."""
    store, root = store_of(folder)
    listing = store.listing(root)

    for entry in filter(_may_be_an_adapter, listing.files):
        archive = _ARCHIVE.fullmatch(entry)
        if archive:
            yield archive["adapter"], AdapterSource(f"{root}/{entry}", listing.files[entry], configured=False)

    faults = dict(listing.faults)
    for entry in filter(_may_be_an_adapter, listing.folders):
        try:
            files = store.tree(f"{root}/{entry}", MAX_FOLDER_DEPTH)
        except NOT_THE_ADAPTERS_FAULT as fault:
            faults[entry] = fault
            continue
        if files:
            yield entry, AdapterSource(f"{root}/{entry}", files, configured=False)

    # What could not be looked at keeps its name, so that its adapter is not taken for a removed one.
    for entry in filter(_may_be_an_adapter, faults):
        archive = _ARCHIVE.fullmatch(entry)
        name = archive["adapter"] if archive and entry not in listing.folders else entry
        yield name, AdapterSource(f"{root}/{entry}", None, configured=False, fault=faults[entry])


def _may_be_an_adapter(entry: str) -> bool:
    return entry.isprintable() and not _NOT_AN_ADAPTER.fullmatch(entry)
