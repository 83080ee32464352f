"""The file that has one JSON line for each request."""

import asyncio
import logging
from logging.handlers import RotatingFileHandler
from pathlib import Path

import orjson

_FILE_BYTES = 100 * 2**20
_OLD_FILES = 5
_MOST_UNWRITTEN_LINES = 200_000  # If the disk hangs, later lines are lost, and not the ingress.


class RequestLog:
    """Lines are gathered until `write`, where a thread takes them all at once. It keeps none before `open`."""

    def __init__(self) -> None:
        self._file: RotatingFileHandler | None = None
        self._unwritten: list[bytes] = []

    def open(self, path: Path) -> None:
        self._file = RotatingFileHandler(path, maxBytes=_FILE_BYTES, backupCount=_OLD_FILES, encoding="utf-8")

    def add(self, line: dict[str, object]) -> None:
        if self._file and len(self._unwritten) < _MOST_UNWRITTEN_LINES:
            self._unwritten.append(orjson.dumps(line))

    async def write(self) -> None:
        if self._file and self._unwritten:
            lines, self._unwritten = self._unwritten, []
            await asyncio.to_thread(self._file.handle, logging.makeLogRecord({"msg": b"\n".join(lines).decode()}))


request_log = RequestLog()
