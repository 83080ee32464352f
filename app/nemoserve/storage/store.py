"""The interface that the local disk and the object stores share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

from nemoserve.errors import ConfigError, NemoserveError
from nemoserve.storage.blobs import Blob, Tree


@dataclass(frozen=True)
class Listing:
    """The files and folders that lie directly in one folder, by name."""

    files: Tree = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)
    faults: dict[str, NemoserveError] = field(default_factory=dict)  # The error for each name that could not be read.


class Store(ABC):
    """A place that holds files.

    A result that is None or empty always means that nothing is there. A failure to find out is raised as an error.
    """

    @abstractmethod
    def file(self, path: str) -> Blob | None:
        """The file at `path`, or None if there is a folder or nothing."""

    @abstractmethod
    def listing(self, path: str) -> Listing:
        """What lies directly in the folder at `path`."""

    @abstractmethod
    def put(self, file: Path, path: str) -> None:
        """Put a local file into the store in one step. It may or may not stay where it was."""

    @abstractmethod
    def write(self, path: str, content: bytes) -> None:
        """Write a small file."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """Delete a file, or a folder with all that it holds."""

    @abstractmethod
    def missing(self, path: str) -> ConfigError:
        """The error to show the user for a path at which nothing was found."""

    def move_in(self, file: Path, path: str) -> None:
        self.put(file, path)
        file.unlink(missing_ok=True)

    def tree(self, path: str, depth: int) -> Tree:
        """All files under `path`, down to `depth` levels. A depth of 1 leaves out every subfolder."""
        listing = self.listing(path)
        if listing.faults:
            raise next(iter(listing.faults.values()))
        tree = dict(listing.files)
        if depth > 1:
            for folder in listing.folders:
                inside = self.tree(f"{path}/{folder}", depth - 1)
                tree |= {f"{folder}/{name}": blob for name, blob in inside.items()}
        return tree
