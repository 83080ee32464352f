"""Find a line that kills the engine, so that it gets an error record and the other lines get their answers.

A worker dies with its engine. So before it tries a chunk of lines, it writes a note that outlives it, and the worker
that replaces it reads that. After repeated deaths the chunk runs with no other, and at last line by line.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import TypedDict

from nemoserve.batch.lines import Line

_TRIES_AMONG_OTHERS = 2  # A first death is most often no fault of a line.
DEATHS_TO_FIND_A_LINE = _TRIES_AMONG_OTHERS + 2  # One more for its chunk alone, and one for the line alone.
_FATAL = "The engine died or hung each time it ran this line, the last time with no other. Its log has the cause."


class ChunkNote(TypedDict, total=False):
    """What earlier workers have tried of one chunk. It is kept under the position of the chunk's first line."""

    tries: int
    fatal: list[int]  # The positions of the lines that killed an engine by themselves.


class PoisonLineFinder:
    def __init__(
        self,
        answer: Callable[[list[Line]], list[bytes]],
        read_note: Callable[[int], ChunkNote],
        write_note: Callable[[int, ChunkNote | None], None],
    ) -> None:
        self._answer = answer
        self._read_note = read_note
        self._write_note = write_note
        self._admission = threading.Lock()
        self._running_chunks: set[Future[None]] = set()

    def records_of(self, chunk: list[Line]) -> list[bytes]:
        """Answer a chunk, with as much care as its earlier tries call for. Several threads may call at once."""
        key = chunk[0].position
        note = self._read_note(key)
        tries = note.get("tries", 0)
        engine_use = self._among_others() if tries < _TRIES_AMONG_OTHERS else self._alone()
        with engine_use:
            if tries <= _TRIES_AMONG_OTHERS:
                self._write_note(key, {"tries": tries + 1})
                records = self._answer(chunk)
            else:
                records = self._answer_line_by_line(chunk, tries, note.get("fatal", []))
            self._write_note(key, None)
        return records

    def _answer_line_by_line(self, chunk: list[Line], tries: int, fatal: list[int]) -> list[bytes]:
        records = []
        for line in chunk:
            if line.position in fatal:
                records.append(line.refusal_record("engine_failed", _FATAL))
                continue
            # The line is blamed beforehand. If the engine survives, the next note takes that back.
            self._write_note(chunk[0].position, {"tries": tries, "fatal": [*fatal, line.position]})
            records += self._answer([line])
        return records

    @contextmanager
    def _among_others(self) -> Iterator[None]:
        done = Future[None]()
        with self._admission:
            self._running_chunks.add(done)
        try:
            yield
        finally:
            self._running_chunks.discard(done)
            done.set_result(None)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Wait for the running chunks to end, and admit no other until the block does."""
        with self._admission:
            wait(self._running_chunks.copy())
            yield
