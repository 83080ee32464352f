"""How the commands print sizes and tables."""

from collections.abc import Sequence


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


def _escape_unprintable(text: str) -> str:
    """Text from a checkpoint could otherwise move the cursor or start a row of its own."""
    return "".join(character if character.isprintable() else ascii(character).strip("'") for character in text)
