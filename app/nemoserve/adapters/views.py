"""What others are told of an adapter."""

from enum import StrEnum
from typing import NamedTuple


class State(StrEnum):
    ARRIVING = "arriving"  # Its files are changing, or look unfinished.
    QUEUED = "queued"  # It waits to be converted.
    READY = "ready"
    UNAVAILABLE = "unavailable"  # A disk or a store is at fault, and it will be tried again.
    BROKEN = "broken"
    CONFLICT = "conflict"


class AdapterView(NamedTuple):
    state: State
    version: str | None = None
    error: str | None = None  # Beside a version, it is why the replacement is not served.

    @property
    def usable(self) -> bool:
        return self.state in (State.READY, State.QUEUED)
