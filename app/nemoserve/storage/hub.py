"""Download from the Hugging Face Hub into Hugging Face's own cache. Only the files that are needed come down."""

import glob
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from nemoserve.errors import ConfigError, NemoserveError, SourceUnavailableError
from nemoserve.storage.disk import LocalStore
from nemoserve.storage.faults import disk_fault

_REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"
_ADDRESS = rf"hf://(?P<repository>{_REPOSITORY})(?:@(?P<revision>[^/]+))?(?:/(?P<path>.*))?"
_LOCAL_FILE_SUFFIXES = (".nemo", ".tar", ".gz", ".tgz", ".ckpt", ".model", ".json", ".yaml")
_TOKENIZER_FILE_SUFFIXES = (".json", ".model", ".jinja", "merges.txt")
_SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d+)-of-(?P<count>\d{1,5})(?P<suffix>\.safetensors|\.bin)")
_PERMANENT_STATUSES = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)
_MAX_SNAPSHOT_DEPTH = 16
_MAX_NAMES_IN_MESSAGE = 5

SelectFiles = Callable[[list[str]], list[str]]
"""Takes the paths of all files in a folder, and returns those that are needed."""


@dataclass(frozen=True)
class HubPath:
    """A repository on the Hub, or a file or folder in one."""

    repository: str
    revision: str | None = None
    path: str = ""


@dataclass(frozen=True)
class _CachedCopy:
    """What Hugging Face's cache holds of a `HubPath`."""

    path: Path
    missing_files: list[str]


def parse_hub_path(location: str) -> HubPath | None:
    """Parse `hf://org/name[@revision][/path]`, or a bare `org/name` that does not look like a local path.

    The result is None for a location that is not on the Hub.
    """
    if location.startswith("hf://"):
        match = re.fullmatch(_ADDRESS, location, re.ASCII)
        if not match:
            raise ConfigError(f"{location} is not a Hub address. Write hf://org/name[@revision][/path].")
        return HubPath(match["repository"], match["revision"], (match["path"] or "").strip("/"))
    if not re.fullmatch(_REPOSITORY, location, re.ASCII):
        return None
    looks_local = location.lower().endswith(_LOCAL_FILE_SUFFIXES) or os.path.exists(os.path.dirname(location))
    return None if looks_local else HubPath(location)


def fetch(hub_path: HubPath, select_files: SelectFiles) -> Path:
    """Download the selected files, and return where `hub_path` is on the local disk.

    If the Hub cannot be reached, a cached copy will do, provided that it has every selected file.
    """
    try:
        return _download(hub_path, select_files)
    except NemoserveError:
        raise
    except Exception as error:  # The Hub's client passes on its HTTP library's errors beside its own.
        cached = _look_in_cache(hub_path, select_files)
        if cached and not cached.missing_files:
            return cached.path
        raise _download_error(hub_path, error, cached) from None


def cached_copy(hub_path: HubPath, select_files: SelectFiles) -> Path | None:
    """Where `hub_path` is on the local disk, if the cache has every selected file. This does not use the network."""
    cached = _look_in_cache(hub_path, select_files)
    if cached is None or cached.missing_files:
        return None
    return cached.path


def tokenizer_file_names(names: Iterable[str]) -> list[str]:
    """Of the paths in a repository or folder, those at the top that may be part of a tokenizer or a config."""
    return [name for name in names if "/" not in name and name.endswith(_TOKENIZER_FILE_SUFFIXES)]


def _download(hub_path: HubPath, select_files: SelectFiles) -> Path:
    import huggingface_hub

    repository = hub_path.repository
    listing = huggingface_hub.list_repo_files(repository, revision=hub_path.revision)
    wanted = _wanted_files(hub_path, listing, select_files)
    if not wanted:
        raise ConfigError(f"{repository} on the Hub has no usable files under /{hub_path.path}. Check the name.")
    patterns = [glob.escape(name) for name in wanted]
    snapshot = huggingface_hub.snapshot_download(repository, revision=hub_path.revision, allow_patterns=patterns)
    if _missing_files(snapshot, wanted):  # If the Hub fails at the outset, its client hands back whatever is cached.
        raise ConnectionError("the download did not finish")
    return Path(snapshot) / hub_path.path


def _download_error(hub_path: HubPath, error: Exception, cached: _CachedCopy | None) -> NemoserveError:
    """The error to show for a failed download. Its class tells whether trying again may help."""
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__  # The client calls even a refused file one that it could not find.
    lines = str(error).strip().splitlines()
    cause = lines[0].rstrip(".") if lines else type(error).__name__

    if cached:
        state_of_cache = f"the cached copy lacks {', '.join(cached.missing_files[:_MAX_NAMES_IN_MESSAGE])}"
    else:
        state_of_cache = "it is not in the Hub's cache"
    message = (
        f"Cannot fetch {hub_path.repository} from the Hugging Face Hub, and {state_of_cache}: "
        f"{cause}. Check the name, the network and HF_TOKEN, or give a local path."
    )

    response = getattr(error, "response", None)
    status = getattr(response, "status_code", None)
    if status in _PERMANENT_STATUSES or isinstance(error, errors.OfflineModeIsEnabled | errors.HFValidationError):
        return ConfigError(message)
    return SourceUnavailableError(message)


def _wanted_files(hub_path: HubPath, listing: list[str], select_files: SelectFiles) -> list[str]:
    """The files to download, by their paths from the top of the repository."""
    if hub_path.path in listing:  # It names one file, whose tokenizer may lie beside it.
        return [hub_path.path, *tokenizer_file_names(listing)]
    prefix = f"{hub_path.path}/" if hub_path.path else ""
    inside = [name.removeprefix(prefix) for name in listing if name.startswith(prefix)]
    return [prefix + name for name in select_files(inside)]


def _look_in_cache(hub_path: HubPath, select_files: SelectFiles) -> _CachedCopy | None:
    import huggingface_hub
    from huggingface_hub import errors

    repository = hub_path.repository
    try:
        # No pattern is required here, because which files are wanted is not known yet.
        snapshot = huggingface_hub.snapshot_download(
            repository, revision=hub_path.revision, local_files_only=True, allow_patterns=[]
        )
    except (FileNotFoundError, ValueError):
        return None
    except OSError as error:
        raise disk_fault(f"the cached copy of {repository}", error) from None
    cached_files = LocalStore().tree(snapshot, _MAX_SNAPSHOT_DEPTH)
    try:
        listing = [file.path for file in huggingface_hub.get_cached_repo_tree(repository, revision=hub_path.revision)]
    except errors.CachedRepoTreeNotFoundError:  # Not every tool that fills the cache keeps the repository's listing.
        listing = sorted(cached_files.keys() | _implied_by_shards(cached_files))
    wanted = _wanted_files(hub_path, listing, select_files)
    if not wanted:
        return None
    return _CachedCopy(Path(snapshot) / hub_path.path, _missing_files(snapshot, wanted))


def _missing_files(snapshot: str, wanted: list[str]) -> list[str]:
    return sorted(name for name in set(wanted) if not LocalStore().file(f"{snapshot}/{name}"))


def _implied_by_shards(names: Iterable[str]) -> set[str]:
    """A name such as `model-00001-of-00003.safetensors` implies the other two shards, and their index file."""
    implied = set()
    for name in names:
        shard = _SHARD.fullmatch(name)
        if shard is None:
            continue
        stem, count, suffix = shard.group("stem", "count", "suffix")
        digits = len(shard["number"])
        for number in range(1, int(count) + 1):
            implied.add(f"{stem}-{number:0{digits}}-of-{count}{suffix}")
        implied.add(f"{stem}{suffix}.index.json")
    return implied
