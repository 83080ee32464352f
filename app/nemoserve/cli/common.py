"""What several commands share: the conversion flags, and the form of what they print."""

import os
import re
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nemoserve.errors import ConfigError

_APPLICATIONS_KEY = re.compile(rb"""\bapplications["']?\s*:""")


def is_serve_config(location: str) -> bool:
    """By its content, since a checkpoint may be named by its own YAML file too."""
    readable = os.path.isfile(location) and os.access(location, os.R_OK)
    if not (readable and location.lower().endswith((".yaml", ".yml", ".json"))):
        return False
    return bool(_APPLICATIONS_KEY.search(Path(location).read_bytes()))


def refuse_serve_config(checkpoint: str) -> None:
    if is_serve_config(checkpoint):
        raise ConfigError(
            f"{checkpoint} is a serve config, and this command takes a checkpoint. Give one of the checkpoints that "
            f"it names, or run `nemoserve check {checkpoint}` or `nemoserve serve {checkpoint}`."
        )


def conversion_flags(arguments: Namespace) -> dict[str, Any]:
    names = ("dtype", "model_type", "tokenizer", "training_config")
    return {name: getattr(arguments, name) for name in names} | {"overrides": dict(arguments.overrides)}


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def print_table(rows: Sequence[Sequence[object]], indent: str = "") -> None:
    # A checkpoint's text could otherwise move the cursor or start a row of its own.
    cells = [["".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
