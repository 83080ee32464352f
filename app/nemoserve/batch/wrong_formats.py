"""Tell a user what their input is, when it is not JSON Lines of requests."""

import codecs
import re

from nemoserve.batch.lines import Line
from nemoserve.errors import ConfigError

_CONVERT = "To have its rows answered, name a model by --model"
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
_OBJECTS_PARTED_BY_CR = re.compile(rb"}\s*\r\s*{")
_EXAMPLE = '{"custom_id": "a", "url": "/v1/completions", "body": {"model": "NAME", "prompt": "Hello"}}'


class FormatCheck:
    """Refuses an input in another format. It sees each line only once, since the input may be a pipe."""

    def __init__(self, input_name: str) -> None:
        self._input_name = input_name
        self._first_line: Line | None = None
        self._first_text = b""
        self._last_text = b""
        self._has_request = False

    def see(self, line: Line, text: bytes) -> None:
        """Raises at the first line, if that is enough to tell."""
        if self._first_line is None:
            self._first_line = line
            self._first_text = text
            self._refuse_if(_binary_format(text))
        self._last_text = text
        if line.problem is None:
            self._has_request = True

    def finish(self) -> None:
        """Raises if all the lines together are not a batch."""
        self._refuse_if(self._text_format())

    def _text_format(self) -> str | None:
        if self._first_line is None:
            return "is empty"
        first, last = self._first_text, self._last_text
        # With an element on each line, the last has no comma after it and so passes for a request.
        opens_an_array = first.startswith(b"[") and not first.endswith(b"]")
        if opens_an_array and last.endswith(b"]"):
            return _ARRAY
        if self._has_request:
            return None
        if first.startswith(b"[") and first == last:
            return _ARRAY
        if _OBJECTS_PARTED_BY_CR.search(first):
            return r"ends its lines with CR alone. Change them to LF, as `tr '\r' '\n'` does"
        if _TABLE_ROW.match(first):
            return f"seems to be CSV or another table. {_CONVERT}"
        return f"holds no request. Line {self._first_line.number}: {str(self._first_line.problem).rstrip('.')}"

    def _refuse_if(self, problem: str | None) -> None:
        if problem:
            raise ConfigError(f"{self._input_name} {problem}. A batch has one request on each line, such as {_EXAMPLE}")


def _binary_format(first_line: bytes) -> str | None:
    if first_line[_TAR_MAGIC] == b"ustar" and b"\0" in first_line[: _TAR_MAGIC.start]:
        return "is a tar archive. Unpack it"
    for signatures, problem in _SIGNATURES.items():
        if first_line.startswith(signatures):
            return problem
    return None
