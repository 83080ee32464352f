"""Check that the files, folders and Hub ids that a config names can be found from this machine.

In each function, `key` is the name of the setting under `args`, which the finding repeats.
"""

import os
from difflib import get_close_matches
from pathlib import Path

from nemoserve.cli.checks.findings import Findings, Target
from nemoserve.config import ModelArgs, cache_bucket, cache_root
from nemoserve.errors import ConfigError, NemoserveError, SourceUnavailableError
from nemoserve.storage import hub
from nemoserve.storage.addresses import require_well_formed
from nemoserve.storage.disk import LocalStore
from nemoserve.storage.faults import disk_fault
from nemoserve.storage.locations import store_of

_HUB_TIMEOUT_S = 5
_MIN_PATH_SIMILARITY = 0.75  # From 0 to 1, as difflib measures it.


def check_location(key: str, location: str, target: Target, findings: Findings) -> bool:
    """Return whether a path or an address is worth reading. If it is not, report why.

    An address in a bucket or on the Hub passes, since those are not asked until it is read.
    """
    try:
        if hub.parse_hub_path(location) or "://" in location:
            return True
        _, path = store_of(location)
    except ConfigError as error:
        findings.mistake(f"args.{key}: {error}")
        return False
    return check_path_exists(key, path, target, findings)


def check_path_exists(key: str, path: str, target: Target, findings: Findings) -> bool:
    """Return whether the path exists on this machine. If it does not, report that."""
    problem = _problem_with_path(path)
    if problem is None:
        return True
    if target.for_cluster:
        findings.skip(f"args.{key}: {path} cannot be read on this machine.")
    elif isinstance(problem, SourceUnavailableError):  # The service would wait for it.
        findings.warn(f"args.{key}: {problem}")
    else:
        findings.missing_here.append(path)
        findings.mistake(f"args.{key}: {problem}")
    return False


def _problem_with_path(path: str) -> NemoserveError | None:
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return LocalStore().missing(os.path.abspath(path))
    except OSError as error:
        return disk_fault(path, error)
    return None


def check_cache_dir(args: ModelArgs, target: Target, findings: Findings) -> None:
    """Check that the conversion cache can be written, or else created."""
    root = cache_root(args.cache_dir)
    bucket = cache_bucket(args.cache_dir)
    try:
        require_well_formed(args.cache_dir or "")
        if bucket and not target.for_cluster:
            store_of(bucket)[0].listing(bucket)
            findings.skip(f"args.cache_dir: whether these credentials may also write to {bucket}.")
    except SourceUnavailableError as error:
        findings.warn(error)
    except NemoserveError as error:
        findings.mistake(f"args.cache_dir: {error}")
        return
    if target.for_cluster:
        if args.cache_dir:
            findings.skip(f"args.cache_dir: whether the cluster can write to {args.cache_dir}.")
        return
    nearest_existing = next(path for path in (root, *root.parents) if os.path.exists(path))
    if not nearest_existing.is_dir() or not os.access(nearest_existing, os.W_OK):
        findings.missing_here.append(str(root))
        findings.mistake(f"args.cache_dir: {nearest_existing} is not a folder that can be written. Choose another.")


def check_hub_id(key: str, location: str, findings: Findings) -> None:
    """Check that the Hub has a model that has yet to be fetched.

    A mistyped path such as `exmples/atlas` has the form of a Hub id, and would otherwise fail only at the download.
    """
    if location.startswith("hf://"):
        return
    hub_problem = _problem_with_hub_id(location)
    if hub_problem is None:
        return
    problem = f"args.{key}: {location} is no local path, and {hub_problem}."
    hint = local_path_hint(location)
    if hint:
        findings.mistake(f"{problem}{hint} If you did mean the Hub, write hf://{location}.")
    else:
        findings.warn(f"{problem} Check its spelling and the working folder, or else the network and HF_TOKEN.")


def _problem_with_hub_id(repository: str) -> str | None:
    import huggingface_hub

    try:
        huggingface_hub.model_info(repository, timeout=_HUB_TIMEOUT_S)
    except huggingface_hub.errors.RepositoryNotFoundError:
        return "the Hugging Face Hub shows no model of that name"
    except Exception:  # The Hub's client passes on its HTTP library's errors beside its own.
        return "the Hugging Face Hub cannot be asked for it"
    return None


def local_path_hint(location: str) -> str:
    """Return a sentence to append that offers the existing relative path of the nearest spelling, or else ""."""
    path = Path()
    for part in location.split("/"):
        nearest = _nearest_entry(path, part)
        if nearest is None:
            return ""
        path /= nearest
    return f" Did you mean {str(path)!r}?"


def _nearest_entry(folder: Path, misspelt_name: str) -> str | None:
    can_be_listed = folder.is_dir() and os.access(folder, os.R_OK)
    names = os.listdir(folder) if can_be_listed else []
    by_stem = {Path(name).stem.lower(): name for name in names}  # `atlas` may stand for `atlas.nemo`.
    by_spelling = by_stem | {name.lower(): name for name in names}
    matches = get_close_matches(misspelt_name.lower(), by_spelling, n=1, cutoff=_MIN_PATH_SIMILARITY)
    return by_spelling[matches[0]] if matches else None
