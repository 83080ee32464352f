"""OpenAI's batch format: the lines of the input, and the records of the output."""

import codecs
import re
from collections.abc import Iterator
from typing import IO, NamedTuple

import orjson

from nemoserve.errors import did_you_mean
from nemoserve.json_types import JsonObject
from nemoserve.protocol.calls import INFERENCE_PATHS

MAX_LINE_BYTES = 64 * 2**20
NO_CUSTOM_ID = b"null"
ROW_URL = "row"  # That of a table's row, until a worker has chosen the route for it.
_RECORD_START = re.compile(rb'\{"id":"batch_req_(\d{1,18})",')


class Line(NamedTuple):
    """One line of the input. Either it holds a request, or `problem` says why it does not."""

    position: int  # Among the lines that are not blank, from 1.
    number: int  # As an editor shows it.
    custom_id: bytes = NO_CUSTOM_ID  # As JSON.
    model: str = ""
    adapter: str | None = None
    url: str = ""
    body: bytes = b""
    problem: str | None = None

    @property
    def id(self) -> str:
        return f"batch_req_{self.position}"

    def answer_record(self, status: int, body: bytes) -> bytes:
        """The line of the output that holds the engine's answer, which may be an error."""
        body_on_one_line = orjson.Fragment(body.replace(b"\n", b" "))
        response = {"status_code": status, "request_id": self.id, "body": body_on_one_line}
        if status == 200:
            return self._record(response, None)
        error = orjson.loads(body).get("error")
        message = error["message"] if error else f"HTTP {status}."
        return self._record(response, self._error("request_failed", message))

    def refusal_record(self, code: str, message: str) -> bytes:
        """The line of the output for a request that the engine did not answer."""
        return self._record(None, self._error(code, message))

    def _error(self, code: str, message: str) -> JsonObject:
        valid_utf8 = f"Line {self.number}: {message}".encode(errors="replace").decode()
        return {"code": code, "message": valid_utf8, "line": self.number}

    def _record(self, response: JsonObject | None, error: JsonObject | None) -> bytes:
        record = {"id": self.id, "custom_id": orjson.Fragment(self.custom_id), "response": response, "error": error}
        return orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)


def position_of(record: bytes) -> int | None:
    """The position of the line that a record answers, or None if it is not a whole record of ours."""
    match = _RECORD_START.match(record)
    is_whole = record.endswith(b"}\n") and b"\0" not in record
    return int(match[1]) if match and is_whole else None


def is_error_record(record: bytes) -> bool:
    return not record.endswith(b'"error":null}\n')


def read_lines(file: IO[bytes]) -> Iterator[tuple[Line, bytes]]:
    """Yield each line that is not blank, with its text less what editors put around it."""
    position = 0
    for number, (raw_text, too_long) in enumerate(_bounded_lines(file), start=1):
        text = raw_text.removeprefix(codecs.BOM_UTF8).strip()  # On any line, since files get joined with `cat`.
        if not text:
            continue
        position += 1
        line = Line(position, number)
        if too_long:
            yield line._replace(problem=f"It is above the limit of {MAX_LINE_BYTES:,} bytes. Split the request."), text
        else:
            yield _parsed(line, text), text


def _bounded_lines(file: IO[bytes]) -> Iterator[tuple[bytes, bool]]:
    """Yield each line, cut off at the limit, and whether it was cut."""
    while text := file.readline(MAX_LINE_BYTES):
        too_long = False
        part = text
        while len(part) == MAX_LINE_BYTES and not part.endswith(b"\n"):
            too_long = True
            part = file.readline(MAX_LINE_BYTES)
        yield text, too_long


def _parsed(line: Line, text: bytes) -> Line:
    try:
        entry = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        return line._replace(problem=f"It is not valid JSON in UTF-8: {error.msg}, at column {error.colno}.")
    if not isinstance(entry, dict) or type(entry.get("custom_id")) not in (str, int):
        return line._replace(problem="It must be a JSON object with a `custom_id` that is a string.")
    line = line._replace(custom_id=orjson.dumps(entry["custom_id"]))
    url = str(entry.get("url")).strip().lower()
    body = entry.get("body")
    if str(entry.get("method", "POST")).strip().upper() != "POST":
        return line._replace(problem="`method` must be POST.")
    if url not in INFERENCE_PATHS:
        hint = did_you_mean(url[:200], INFERENCE_PATHS)
        return line._replace(problem=f"`url` must be one of {', '.join(INFERENCE_PATHS)}.{hint}")
    if not isinstance(body, dict) or not isinstance(body.get("model"), str):
        return line._replace(problem="`body` must be an object that names a `model`.")
    if body.get("stream") or str(body.get("encoding_format")).startswith("bytes"):
        return line._replace(problem="A record holds one JSON answer. Leave out `stream`, and any encoding as bytes.")
    try:
        encoded = orjson.dumps(body)
    except orjson.JSONEncodeError:
        return line._replace(problem="`body` is nested too deeply.")
    model, colon, adapter = body["model"].partition(":")
    return line._replace(model=model, adapter=adapter if colon else None, url=url, body=encoded)
