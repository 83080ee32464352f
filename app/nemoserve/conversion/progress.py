"""Tell a caller how far a conversion or a verification has come."""

from collections.abc import Callable

Progress = Callable[[int, int], None]
"""Called with the bytes done and the bytes in all."""


class ProgressCounter:
    """Adds up the bytes that are done, and reports each step if there is a callback."""

    def __init__(self, total_bytes: int, progress: Progress | None) -> None:
        self._total_bytes = total_bytes
        self._done_bytes = 0
        self._progress = progress

    def advance(self, byte_count: int) -> None:
        self._done_bytes += byte_count
        if self._progress:
            self._progress(self._done_bytes, self._total_bytes)
