"""What the catalog tells the ingress about each adapter. It is plain data, since it travels between processes."""

from enum import StrEnum
from typing import NamedTuple


class AdapterState(StrEnum):
    """Whether an adapter can be served, and if not, why."""

    ARRIVING = "arriving"  # Its files are changing, or look unfinished.
    QUEUED = "queued"  # It waits to be converted.
    READY = "ready"  # A version of it is converted, and can be served.
    UNAVAILABLE = "unavailable"  # A disk or a store is at fault, and it will be tried again.
    BROKEN = "broken"  # Its files were refused. It will be tried again only when they change.
    CONFLICT = "conflict"  # Several sources have its name.


class AdapterView(NamedTuple):
    """One adapter name as the catalog last saw it."""

    state: AdapterState
    version: str | None = None  # The version to serve. Only an adapter that is ready has one.
    error: str | None = None  # Beside a version, it is why the replacement is not served.

    @property
    def usable(self) -> bool:
        """Whether a request for it can be answered, at once or after its conversion."""
        return self.state in (AdapterState.READY, AdapterState.QUEUED)
