"""A source that could not be looked at is never taken for one that does not exist."""

from nemoserve.errors import ConfigError, NemoserveError, SourceUnavailableError


class AccessRefusedError(ConfigError):
    """Permissions or credentials keep a source from being read. It may well be sound."""


def disk_fault(path: str, error: OSError) -> NemoserveError:
    if isinstance(error, PermissionError):
        return AccessRefusedError(f"Cannot read {path}: {error.strerror}. Check its permissions.")
    return SourceUnavailableError(f"Cannot read {path}: {error.strerror}. Check the disk or the mount, then try again.")
