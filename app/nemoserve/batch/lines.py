"""OpenAI's batch format: the lines of the input, and the records of the output."""

import codecs
import re
from collections.abc import Iterator
from functools import partial
from typing import IO, Any, NamedTuple

import orjson

from nemoserve.errors import did_you_mean
from nemoserve.protocol.calls import INFERENCE_PATHS

MAX_LINE_BYTES = 64 * 2**20
_ID = re.compile(rb'\{"id":"batch_req_(\d{1,18})",')


class Line(NamedTuple):
    position: int  # Among the lines that are not blank, from 1.
    number: int  # As an editor shows it.
    custom_id: bytes = b"null"  # As JSON.
    model: str = ""
    adapter: str | None = None
    url: str = ""
    body: bytes = b""
    problem: str | None = None

    @property
    def id(self) -> str:
        return f"batch_req_{self.position}"

    def answered(self, status: int, body: bytes) -> bytes:
        response = {"status_code": status, "request_id": self.id, "body": orjson.Fragment(body.replace(b"\n", b" "))}
        if status == 200:
            return self._record(response, None)
        error = orjson.loads(body).get("error")
        return self._record(response, self._error("request_failed", error["message"] if error else f"HTTP {status}."))

    def refused(self, code: str, message: str) -> bytes:
        return self._record(None, self._error(code, message))

    def _error(self, code: str, message: str) -> dict[str, Any]:
        text = f"Line {self.number}: {message}".encode(errors="replace").decode()
        return {"code": code, "message": text, "line": self.number}

    def _record(self, response: Any, error: Any) -> bytes:
        record = {"id": self.id, "custom_id": orjson.Fragment(self.custom_id), "response": response, "error": error}
        return orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)


def position_of(record: bytes) -> int | None:
    """None unless it is a whole record of ours."""
    match = _ID.match(record)
    return int(match[1]) if match and record.endswith(b"}\n") and b"\0" not in record else None


def read_lines(file: IO[bytes]) -> Iterator[tuple[Line, bytes]]:
    """Each line that is not blank, and its text without what editors put around it."""
    position, read = 0, partial(file.readline, MAX_LINE_BYTES)
    for number, text in enumerate(iter(read, b""), 1):
        too_long, rest = False, text
        while len(rest) == MAX_LINE_BYTES and not rest.endswith(b"\n"):
            too_long, rest = True, read()
        if text := text.removeprefix(codecs.BOM_UTF8).strip():  # On any line, since files get joined with `cat`.
            line = Line(position := position + 1, number)
            limit = f"It is above the limit of {MAX_LINE_BYTES:,} bytes. Split the request."
            yield line._replace(problem=limit) if too_long else _parsed(line, text), text


def _parsed(line: Line, text: bytes) -> Line:
    try:
        entry = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        return line._replace(problem=f"It is not valid JSON in UTF-8: {error.msg}, at column {error.colno}.")
    if not isinstance(entry, dict) or type(entry.get("custom_id")) not in (str, int):
        return line._replace(problem="It must be a JSON object with a `custom_id` that is a string.")
    line = line._replace(custom_id=orjson.dumps(entry["custom_id"]))
    url, body = str(entry.get("url")).strip().lower(), entry.get("body")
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
