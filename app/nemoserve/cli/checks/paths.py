"""Whether what a setting names can be read from this machine."""

import os
from difflib import get_close_matches
from pathlib import Path

from nemoserve.checkpoint.source import store_of
from nemoserve.cli.checks.findings import Findings, Target
from nemoserve.config import ModelArgs, cache_root
from nemoserve.errors import ConfigError, NemoserveError, SourceUnavailableError
from nemoserve.storage import hub
from nemoserve.storage.disk import LocalStore
from nemoserve.storage.faults import disk_fault

_HUB_TIMEOUT_S = 5


def can_be_read(key: str, location: str, target: Target, findings: Findings) -> bool:
    """If it cannot, the findings say why. A bucket or the Hub is not asked until it is read."""
    try:
        if hub.parse_hub_path(location) or "://" in location:
            return True
        _, path = store_of(location)
    except ConfigError as error:
        findings.mistake(f"args.{key}: {error}")
        return False
    return exists_here(key, path, target, findings)


def exists_here(key: str, path: str, target: Target, findings: Findings) -> bool:
    try:
        os.stat(path)
        return True
    except (FileNotFoundError, NotADirectoryError, ValueError):
        problem: NemoserveError = LocalStore().missing(os.path.abspath(path))
    except OSError as error:
        problem = disk_fault(path, error)
    if target.for_cluster:
        findings.skip(f"args.{key}: {path} cannot be read on this machine.")
    elif isinstance(problem, SourceUnavailableError):  # The service would wait for it.
        findings.warn(f"args.{key}: {problem}")
    else:
        findings.missing_here.append(path)
        findings.mistake(f"args.{key}: {problem}")
    return False


def check_cache(args: ModelArgs, target: Target, findings: Findings) -> None:
    root = cache_root(args.cache_dir)
    if target.for_cluster:
        if args.cache_dir:
            findings.skip(f"args.cache_dir: whether the cluster can write to {args.cache_dir}.")
        return
    existing = next(path for path in (root, *root.parents) if os.path.exists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        findings.missing_here.append(str(root))
        findings.mistake(f"args.cache_dir: {existing} is not a folder that can be written. Choose another.")


def check_hub_id(key: str, location: str, findings: Findings) -> None:
    """For one that has yet to be fetched. `exmples/atlas` has the form of an id, and would fail only then."""
    if location.startswith("hf://") or not (doubt := _doubt_of_the_hub(location)):
        return
    problem = f"args.{key}: {location} is no local path, and {doubt}."
    if hint := local_path_hint(location):
        findings.mistake(f"{problem}{hint} If you did mean the Hub, write hf://{location}.")
    else:
        findings.warn(f"{problem} Check its spelling and the working folder, or else the network and HF_TOKEN.")


def _doubt_of_the_hub(repository: str) -> str | None:
    import huggingface_hub

    try:
        huggingface_hub.model_info(repository, timeout=_HUB_TIMEOUT_S)
    except huggingface_hub.errors.RepositoryNotFoundError:
        return "the Hugging Face Hub shows no model of that name"
    except Exception:  # The Hub's client passes on its HTTP library's errors beside its own.
        return "the Hugging Face Hub cannot be asked for it"
    return None


def local_path_hint(location: str) -> str:
    """A sentence to append that offers the relative path of the nearest spelling, or nothing."""
    path = Path()
    for part in location.split("/"):
        names = os.listdir(path) if path.is_dir() and os.access(path, os.R_OK) else []
        spellings = {name.lower(): name for name in names}
        # `atlas` may stand for `atlas.nemo`.
        spellings = {Path(name).stem.lower(): name for name in names} | spellings
        if not (nearest := get_close_matches(part.lower(), spellings, n=1, cutoff=0.75)):
            return ""
        path /= spellings[nearest[0]]
    return f" Did you mean {str(path)!r}?"
