"""How the commands print sizes, tables and warnings."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


def size_text(size: float) -> str:
    """Write a number of bytes for people to read, such as `1.5 GB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def print_table(rows: Sequence[Sequence[object]], indent: str = "") -> None:
    """Print rows of equal length in aligned columns."""
    text_rows = [[_escape_unprintable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*text_rows, strict=True)]
    for row in text_rows:
        padded_cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        print(indent + "  ".join(padded_cells).rstrip())


def print_warning(text: str) -> None:
    print(f"warning: {_escape_unprintable(text)}", file=sys.stderr)


class _WarningPrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_warning(record.getMessage())


@contextmanager
def printing_warnings() -> Iterator[None]:
    """Print the warnings that the library logs meanwhile."""
    logger = logging.getLogger("nemoserve")
    handler = _WarningPrinter(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def _escape_unprintable(text: str) -> str:
    """Text from a checkpoint could otherwise move the cursor or start a row of its own."""
    return "".join(character if character.isprintable() else ascii(character).strip("'") for character in text)
