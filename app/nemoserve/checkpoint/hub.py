"""Hugging Face Hub repositories, fetched into Hugging Face's own cache. Only the files that are needed come down."""

import glob
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nemoserve.errors import ConfigError, NemoserveError, SourceUnavailableError

_REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"
_FILE_SUFFIXES = (".nemo", ".tar", ".gz", ".tgz", ".ckpt", ".model", ".json", ".yaml")


@dataclass(frozen=True)
class HubPath:
    repository: str
    revision: str | None = None
    path: str = ""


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


def fetch(where: HubPath, choose: Callable[[list[str]], list[str]]) -> Path:
    """Download the files that `choose` picks from the repository's listing, and return the local `where.path`."""
    import huggingface_hub
    from huggingface_hub import errors

    prefix = f"{where.path}/" if where.path else ""
    try:
        listing = huggingface_hub.list_repo_files(where.repository, revision=where.revision)
        if where.path in listing:  # One file; its tokenizer may lie beside it.
            wanted = [where.path, *tokenizer_files(listing)]
        else:
            inside = [name.removeprefix(prefix) for name in listing if name.startswith(prefix)]
            wanted = [prefix + name for name in choose(inside)]
        if not wanted:
            raise ConfigError(f"{where.repository} on the Hub has no usable files under /{where.path}. Check the name.")
        patterns = [glob.escape(name) for name in wanted]
        snapshot = huggingface_hub.snapshot_download(where.repository, revision=where.revision, allow_patterns=patterns)
    except NemoserveError:
        raise
    except Exception as error:  # The Hub's client passes on its HTTP library's errors beside its own.
        cause = str(error).strip().splitlines()[0].rstrip(".") if str(error).strip() else type(error).__name__
        status = getattr(getattr(error, "response", None), "status_code", None)
        if (cached := cached_copy(where, choose)) is not None:
            return cached
        final = status in (401, 403, 404) or isinstance(error, errors.OfflineModeIsEnabled | errors.HFValidationError)
        raise (ConfigError if final else SourceUnavailableError)(
            f"Cannot fetch {where.repository} from the Hugging Face Hub, and it is not in Hugging Face's cache: "
            f"{cause}. Check the name, the network and HF_TOKEN, or give a local path."
        ) from None
    return Path(snapshot) / where.path


def cached_copy(where: HubPath, choose: Callable[[list[str]], list[str]]) -> Path | None:
    """The local `where.path`, if the cache holds files that `choose` can use. It asks nothing of the network."""
    import huggingface_hub

    try:
        # No pattern is required, because only some of a repository's files are ever fetched.
        snapshot = huggingface_hub.snapshot_download(
            where.repository, revision=where.revision, local_files_only=True, allow_patterns=[]
        )
    except (OSError, ValueError):
        return None
    path = Path(snapshot) / where.path
    names = [file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()]
    return path if path.is_file() or choose(names) else None


def tokenizer_files(names: list[str]) -> list[str]:
    return [name for name in names if "/" not in name and name.endswith((".json", ".model", ".jinja", "merges.txt"))]
