"""Hugging Face Hub repositories, fetched into Hugging Face's own cache. Only the files that are needed come down."""

import glob
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from nemoserve.errors import ConfigError, NemoserveError, SourceUnavailableError
from nemoserve.storage.disk import LocalStore
from nemoserve.storage.faults import disk_fault

_REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"
_FILE_SUFFIXES = (".nemo", ".tar", ".gz", ".tgz", ".ckpt", ".model", ".json", ".yaml")
_MAX_DEPTH = 16
_SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d+)-of-(?P<count>\d{1,5})(?P<suffix>\.safetensors|\.bin)")

Choose = Callable[[list[str]], list[str]]
"""Picks the files that are needed from a folder's listing."""


@dataclass(frozen=True)
class HubPath:
    repository: str
    revision: str | None = None
    path: str = ""


@dataclass(frozen=True)
class _Cached:
    path: Path
    lacking: list[str]


def parse_hub_path(location: str) -> HubPath | None:
    """`hf://org/name[@revision][/path]`, or a bare `org/name` that does not look like a local path."""
    if location.startswith("hf://"):
        match = re.fullmatch(rf"hf://({_REPOSITORY})(?:@([^/]+))?(?:/(.*))?", location, re.ASCII)
        if not match:
            raise ConfigError(f"{location} is not a Hub address. Write hf://org/name[@revision][/path].")
        return HubPath(match[1], match[2], (match[3] or "").strip("/"))
    if not re.fullmatch(_REPOSITORY, location, re.ASCII) or location.lower().endswith(_FILE_SUFFIXES):
        return None
    return None if os.path.exists(os.path.dirname(location)) else HubPath(location)


def fetch(where: HubPath, choose: Choose) -> Path:
    """Download the files that `choose` picks from the repository's listing, and return the local `where.path`."""
    import huggingface_hub
    from huggingface_hub import errors

    try:
        wanted = _wanted(where, huggingface_hub.list_repo_files(where.repository, revision=where.revision), choose)
        if not wanted:
            raise ConfigError(f"{where.repository} on the Hub has no usable files under /{where.path}. Check the name.")
        patterns = [glob.escape(name) for name in wanted]
        snapshot = huggingface_hub.snapshot_download(where.repository, revision=where.revision, allow_patterns=patterns)
        if _lacking(snapshot, wanted):  # If the Hub fails at the outset, its client hands back whatever is cached.
            raise ConnectionError("the download did not finish")
    except NemoserveError:
        raise
    except Exception as error:  # The Hub's client passes on its HTTP library's errors beside its own.
        cached = _look_in_cache(where, choose)
        if cached and not cached.lacking:
            return cached.path
        if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
            error = error.__cause__  # The client calls even a refused file one that it could not find.
        cause = str(error).strip().splitlines()[0].rstrip(".") if str(error).strip() else type(error).__name__
        status = getattr(getattr(error, "response", None), "status_code", None)
        final = status in (401, 403, 404) or isinstance(error, errors.OfflineModeIsEnabled | errors.HFValidationError)
        state = f"the cached copy lacks {', '.join(cached.lacking[:5])}" if cached else "it is not in the Hub's cache"
        raise (ConfigError if final else SourceUnavailableError)(
            f"Cannot fetch {where.repository} from the Hugging Face Hub, and {state}: "
            f"{cause}. Check the name, the network and HF_TOKEN, or give a local path."
        ) from None
    return Path(snapshot) / where.path


def cached_copy(where: HubPath, choose: Choose) -> Path | None:
    """The local `where.path`, if the cache holds every file that `choose` wants. It asks nothing of the network."""
    cached = _look_in_cache(where, choose)
    return cached.path if cached and not cached.lacking else None


def _wanted(where: HubPath, listing: list[str], choose: Choose) -> list[str]:
    if where.path in listing:  # One file; its tokenizer may lie beside it.
        return [where.path, *tokenizer_files(listing)]
    prefix = f"{where.path}/" if where.path else ""
    inside = [name.removeprefix(prefix) for name in listing if name.startswith(prefix)]
    return [prefix + name for name in choose(inside)]


def _look_in_cache(where: HubPath, choose: Choose) -> _Cached | None:
    import huggingface_hub
    from huggingface_hub import errors

    try:
        # No pattern is required here, because which files are wanted is not known yet.
        snapshot = huggingface_hub.snapshot_download(
            where.repository, revision=where.revision, local_files_only=True, allow_patterns=[]
        )
    except (FileNotFoundError, ValueError):
        return None
    except OSError as error:
        raise disk_fault(f"the cached copy of {where.repository}", error) from None
    held = LocalStore().tree(snapshot, _MAX_DEPTH)
    try:
        listing = [
            file.path for file in huggingface_hub.get_cached_repo_tree(where.repository, revision=where.revision)
        ]
    except errors.CachedRepoTreeNotFoundError:  # Not every tool that fills the cache keeps the repository's listing.
        listing = sorted(held.keys() | _implied_by_shards(held))
    if not (wanted := _wanted(where, listing, choose)):
        return None
    return _Cached(Path(snapshot) / where.path, _lacking(snapshot, wanted))


def _lacking(snapshot: str, wanted: list[str]) -> list[str]:
    return sorted(name for name in set(wanted) if not LocalStore().file(f"{snapshot}/{name}"))


def _implied_by_shards(names: Iterable[str]) -> set[str]:
    """A shard's name tells of all the others, and of their index."""
    implied = set()
    for shard in filter(None, map(_SHARD.fullmatch, names)):
        stem, digits, count, suffix = shard["stem"], len(shard["number"]), shard["count"], shard["suffix"]
        implied |= {f"{stem}-{number:0{digits}}-of-{count}{suffix}" for number in range(1, int(count) + 1)}
        implied.add(f"{stem}{suffix}.index.json")
    return implied


def tokenizer_files(names: list[str]) -> list[str]:
    return [name for name in names if "/" not in name and name.endswith((".json", ".model", ".jinja", "merges.txt"))]
