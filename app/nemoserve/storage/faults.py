"""Errors for a source that could not be read, which must never be mistaken for one that does not exist."""

from nemoserve.errors import ConfigError, NemoserveError, SourceUnavailableError


class AccessRefusedError(ConfigError):
    """Permissions or credentials keep a source from being read. The source itself may well be sound."""


class EmptyFolderError(ConfigError):
    """A folder has no file. In a bucket, that is the same as having no such folder."""


def disk_fault(path: str, error: OSError) -> NemoserveError:
    """The error to show the user when the operating system fails to read `path`."""
    if isinstance(error, PermissionError):
        return AccessRefusedError(f"Cannot read {path}: {error.strerror}. Check its permissions.")
    return SourceUnavailableError(f"Cannot read {path}: {error.strerror}. Check the disk or the mount, then try again.")
