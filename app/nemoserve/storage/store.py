"""What the local disk and the object stores have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

from nemoserve.errors import ConfigError, NemoserveError
from nemoserve.storage.blobs import Blob, Tree


@dataclass(frozen=True)
class Listing:
    """What lies directly in a folder, by name."""

    files: Tree = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)
    faults: dict[str, NemoserveError] = field(default_factory=dict)  # Names that could not be looked at.


class Store(ABC):
    """None and empty mean that nothing is there. Any failure to find out is an error."""

    @abstractmethod
    def file(self, path: str) -> Blob | None: ...

    @abstractmethod
    def listing(self, path: str) -> Listing: ...

    @abstractmethod
    def move_in(self, file: Path, path: str) -> None: ...

    @abstractmethod
    def remove(self, path: str) -> None: ...

    @abstractmethod
    def missing(self, path: str) -> ConfigError:
        """The error for a path at which nothing was found."""

    def tree(self, path: str, depth: int) -> Tree:
        listing = self.listing(path)
        for fault in listing.faults.values():
            raise fault
        tree = dict(listing.files)
        if depth > 1:
            for folder in listing.folders:
                inside = self.tree(f"{path}/{folder}", depth - 1)
                tree |= {f"{folder}/{name}": blob for name, blob in inside.items()}
        return tree
