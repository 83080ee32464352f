"""Find the line that kills an engine, so that it gets an error record and the others get their answers.

A worker dies with its engine, so it notes outside itself what it is about to try. The next one reads that.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any

from nemoserve.batch.lines import Line

_TRIES_AMONG_OTHERS = 2  # A first loss is most often no fault of a line.
DEATHS_TO_FIND_A_LINE = _TRIES_AMONG_OTHERS + 2  # Then its chunk runs alone, and then each line of that.
_FATAL = "The engine died or hung each time it ran this line, the last time with no other. Its log has the cause."


class PoisonLineFinder:
    def __init__(
        self,
        answer: Callable[[list[Line]], list[bytes]],
        read_note: Callable[[int], dict[str, Any]],
        write_note: Callable[[int, dict[str, Any] | None], None],
    ) -> None:
        self._answer, self._read_note, self._write_note = answer, read_note, write_note
        self._entrance = threading.Lock()
        self._running: set[Future[None]] = set()

    def records_of(self, chunk: list[Line]) -> list[bytes]:
        """Several threads may call at once."""
        key = chunk[0].position
        note = self._read_note(key)
        tries, fatal = note.get("tries", 0), note.get("fatal", [])
        with self._among_others() if tries < _TRIES_AMONG_OTHERS else self._alone():
            if tries <= _TRIES_AMONG_OTHERS:
                self._write_note(key, {"tries": tries + 1})
                records = self._answer(chunk)
            else:
                records = []
                for line in chunk:
                    if line.position in fatal:
                        records.append(line.refused("engine_failed", _FATAL))
                    else:  # It is blamed beforehand, and the next note takes that back.
                        self._write_note(key, {"tries": tries, "fatal": [*fatal, line.position]})
                        records += self._answer([line])
            self._write_note(key, None)
        return records

    @contextmanager
    def _among_others(self) -> Iterator[None]:
        with self._entrance:
            self._running.add(done := Future[None]())
        try:
            yield
        finally:
            self._running.discard(done)
            done.set_result(None)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        with self._entrance:
            wait(self._running.copy())
            yield
