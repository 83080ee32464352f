"""Say what an input is, when it is not JSON Lines of requests."""

import codecs
import re

from nemoserve.batch.lines import Line

_CONVERT = "Write each row as one line of JSON"
# No line of requests starts like these.
_SIGNATURES = {
    (b"\x1f\x8b",): "is compressed with gzip. Unpack it with `gunzip`",
    (b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh91AY"): "is compressed. Unpack it",
    (b"PK\x03\x04",): "is a zip archive or a spreadsheet. Unpack it, or write each row as one line of JSON",
    (b"PAR1",): f"is a Parquet file. {_CONVERT}",
    (b"ARROW1",): f"is an Arrow file. {_CONVERT}",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"{\0", b"\0{"): "is in UTF-16. Save it as UTF-8",
}
_TAR_MAGIC = slice(257, 262)
_ARRAY = "is one JSON array. Put each request on a line of its own, as `jq -c '.[]'` does"
_TABLE_ROW = re.compile(rb"[^{\[].*[,;\t]")
_EXAMPLE = '{"custom_id": "a", "url": "/v1/completions", "body": {"model": "NAME", "prompt": "Hello"}}'


class InputJudge:
    """It sees the lines go by once, since the input may be a pipe."""

    def __init__(self) -> None:
        self._first: tuple[Line, bytes] | None = None
        self._last = b""
        self._has_request = False

    def see(self, line: Line, text: bytes) -> None:
        self._first = self._first or (line, text)
        self._last = text
        self._has_request |= line.problem is None

    def objection_to_start(self) -> str | None:
        """What the first line is enough to tell."""
        text = self._first[1] if self._first else b""
        if text[_TAR_MAGIC] == b"ustar" and b"\0" in text[: _TAR_MAGIC.start]:
            return "is a tar archive. Unpack it"
        return next((objection for starts, objection in _SIGNATURES.items() if text.startswith(starts)), None)

    def objection(self) -> str | None:
        if self._first is None:
            return "is empty"
        line, text = self._first
        # With an element on each line, the last has no comma after it and so passes for a request.
        opens_an_array = text.startswith(b"[") and not text.endswith(b"]")
        if opens_an_array and self._last.endswith(b"]"):
            return _ARRAY
        if self._has_request:
            return None
        if text.startswith(b"[") and text == self._last:
            return _ARRAY
        if re.search(rb"}\s*\r\s*{", text):
            return r"ends its lines with CR alone. Change them to LF, as `tr '\r' '\n'` does"
        if _TABLE_ROW.match(text):
            return f"seems to be CSV or another table. {_CONVERT}"
        return f"holds no request. Line {line.number}: {str(line.problem).rstrip('.')}"


def refusal(name: str, objection: str) -> str:
    return f"{name} {objection}. A batch has one request on each line, such as {_EXAMPLE}"
