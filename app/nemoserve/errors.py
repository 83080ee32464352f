"""Errors that are shown to users, arranged by what the user can do about them."""

from collections.abc import Iterable
from difflib import get_close_matches


class NemoserveError(Exception):
    """The base of them all. The message names the cause and the remedy, so it is shown without a traceback."""


class ConfigError(NemoserveError):
    """An option, a path or the serve config needs correcting."""


class CheckpointError(NemoserveError):
    """The checkpoint is damaged, incomplete or at odds with itself."""


class UnsupportedError(NemoserveError):
    """The checkpoint may be sound, but it cannot be served as the model that was trained."""


class UnknownSettingsError(UnsupportedError):
    """The training config has settings, or names code, that may have changed the model. None is known to have."""


class SourceUnavailableError(NemoserveError):
    """A remote source did not answer. Trying again later may work."""


class OutputError(NemoserveError):
    """The result cannot be written where it was asked for."""


class EngineStartError(NemoserveError):
    """An engine could not start with this model, these options or this node."""


class EngineError(NemoserveError):
    """An engine failed in the middle of a request, or is not running."""


class ArgumentError(NemoserveError, ValueError):
    """An argument of a call, or an input of a request, needs correcting."""


class NotOfferedError(UnsupportedError, NotImplementedError):
    """A call used an argument that NeMo's exporter has in its signature, but does not implement either."""


class NoSpaceError(OutputError):
    """The disk cannot hold the result."""


class ReplicaLostError(NemoserveError):
    """A replica or its engine went away in the middle of a request. Another replica may finish it."""


class TurnedAwayError(NemoserveError):
    """A replica will not take or keep a request, because of the weights that it has or is about to load."""

    def __init__(self, replica: str, *, had_begun: bool = False) -> None:
        super().__init__(replica)
        self.replica = replica
        self.had_begun = had_begun  # Whether it ran until a swap could wait no longer.


class RefusedError(NemoserveError):
    """A request that cannot be met as it stands, with the HTTP status and the code that say so."""

    def __init__(self, message: str, status: int, code: str) -> None:
        super().__init__(message, status, code)  # Unpickling calls the class with these, so all must be passed on.
        self.message = message
        self.status = status
        self.code = code

    def __str__(self) -> str:
        return self.message


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence to append to a message that offers the nearest known spelling, or else ""."""
    known_by_lowercase = {name.lower(): name for name in known}
    matches = get_close_matches(word.lower(), known_by_lowercase, n=1)
    return f" Did you mean {known_by_lowercase[matches[0]]!r}?" if matches else ""
