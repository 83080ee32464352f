"""From a table's row to its request, and from the answer to the row's `response` and `error`."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import orjson

from nemoserve.batch.lines import ROW_URL, Line
from nemoserve.batch.tables.reading import Chunk
from nemoserve.engine.requests.pooling import is_chat
from nemoserve.errors import ConfigError, did_you_mean
from nemoserve.json_types import JsonObject

RESPONSE, ERROR = "response", "error"
_QUERY = "query"  # The column, or the setting, against which a reranker scores each row.
_RESERVED_SETTINGS = {
    **dict.fromkeys(("prompt", "messages", "input", "documents"), "it comes from each row's --column"),
    "model": "use --model",
    **dict.fromkeys(("stream", "n", "encoding_format"), "a row has one plain response"),
}
_MAX_COLUMNS_IN_MESSAGE = 30


@dataclass(frozen=True)
class RowRequests:
    """What is asked for each row."""

    model: str  # With its adapter, if any.
    column: str
    settings: Mapping[str, object] = field(default_factory=dict)  # Further fields of each request.

    def __post_init__(self) -> None:
        for key in self.settings.keys() & _RESERVED_SETTINGS.keys():
            raise ConfigError(f"--set {key} cannot be used: {_RESERVED_SETTINGS[key]}.")

    def lines(self, chunks: Iterator[Chunk], table_name: str) -> Iterator[tuple[Line, bytes]]:
        """Yield a line for each row, with the text by which a later run knows it again."""
        columns: dict[str, None] = {}
        position = 0
        for chunk in chunks:
            for row in chunk.rows:
                position += 1
                if not columns.keys() >= row.keys():
                    columns |= dict.fromkeys(row)
                    _refuse_added_columns(columns, table_name)
                line = self._line(position, row)
                yield line, line.body
        if not position:
            raise ConfigError(f"{table_name} has no rows.")
        if _find_column(self.column, columns) is None:
            listed = ", ".join(f"{name!r:.60}" for name in list(columns)[:_MAX_COLUMNS_IN_MESSAGE])
            raise ConfigError(
                f"{table_name} has no column {self.column!r}. Name one of these by --column: {listed}."
                f"{did_you_mean(self.column, columns)}"
            )

    def _line(self, position: int, row: JsonObject) -> Line:
        line = Line(position, position, url=ROW_URL)
        value = _as_messages_if_so(_cell(row, self.column))
        if not isinstance(value, str | list) or not value:
            return line._replace(problem=f"Its {self.column} is empty, or is neither text nor chat messages.")
        query = self.settings.get(_QUERY, _cell(row, _QUERY))
        settings = {key: value for key, value in self.settings.items() if key != _QUERY}
        asked = {"fields": settings | {"model": self.model}, "value": value, _QUERY: query}
        try:
            body = orjson.dumps(asked, default=str, option=orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS)
        except orjson.JSONEncodeError as error:
            return line._replace(problem=f"Its {self.column} cannot be sent as JSON: {error}.")
        model, colon, adapter = self.model.partition(":")
        return line._replace(model=model, adapter=adapter if colon else None, body=body)


def request_for_row(line: Line, routes: Collection[str]) -> Line:
    """Choose the route, which only a running engine can tell, and write the body for it."""
    asked = orjson.loads(line.body)
    value, query = asked["value"], asked[_QUERY]
    text_key = "messages" if is_chat(value) else "input"
    if "/v1/completions" in routes and is_chat(value):
        url, fields = "/v1/chat/completions", {"messages": value}
    elif "/v1/completions" in routes:
        url, fields = "/v1/completions", {"prompt": value, "max_tokens": None}  # Not the 16 that OpenAI assumes.
    elif "/v1/embeddings" in routes:
        url, fields = "/v1/embeddings", {text_key: value}
    elif "/score" in routes and query is not None:
        url, fields = "/score", {"queries": query, "documents": value}
    else:
        url, fields = "/classify", {text_key: value}
    return line._replace(url=url, body=orjson.dumps(fields | asked["fields"]))


def response_and_error(record: bytes) -> tuple[object, str | None]:
    """Pick a row's two new cells out of its record."""
    parsed = orjson.loads(record)
    if parsed["error"]:
        return None, parsed["error"]["message"].partition(": ")[2]  # Without its "Line N".
    body = parsed["response"]["body"]
    results = body.get("choices") or body["data"]
    if len(results) > 1:
        return None, "It holds several inputs. Give each a row of its own."
    (result,) = results
    if "message" in result:
        return result["message"]["content"], None
    return next(result[key] for key in ("text", "embedding", "probs", "score") if key in result), None


def _refuse_added_columns(columns: Collection[str], table_name: str) -> None:
    for name in (RESPONSE, ERROR):
        if name in columns:
            raise ConfigError(f"{table_name} has a column named {name}, which the batch would write over. Rename it.")


def _find_column(wanted: str, columns: Collection[str]) -> str | None:
    """The exact name wins. Otherwise letter case and spaces around a name make no difference."""
    if wanted in columns:
        return wanted
    return next((name for name in columns if name.strip().casefold() == wanted.strip().casefold()), None)


def _cell(row: JsonObject, column: str) -> object:
    name = _find_column(column, row)
    return None if name is None else row[name]


def _as_messages_if_so(value: object) -> object:
    """A CSV can hold messages only as JSON text. Parquet gives each message every key, if only as null."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(orjson.JSONDecodeError):
            parsed = orjson.loads(value)
            if parsed and all(isinstance(message, dict) and "role" in message for message in parsed):
                value = parsed
    if isinstance(value, list) and all(isinstance(message, dict) for message in value):
        return [{key: item for key, item in message.items() if item is not None} for message in value]
    return value
