"""`nemoserve cache`."""

import time
from argparse import Namespace

from nemoserve.cli.common import print_table, size_text
from nemoserve.config import cache_root
from nemoserve.conversion.cache import Cache

_DAY_S = 86400


def run(arguments: Namespace) -> None:
    root = cache_root(arguments.cache_dir)
    cache = Cache(root)
    if arguments.action == "prune":
        removed = cache.prune(arguments.older_than * _DAY_S)
        print(f"Removed {len(removed)} model(s), {size_text(sum(entry.size for entry in removed))}.")
    entries = cache.entries()
    print(f"{root} holds {len(entries)} model(s), {size_text(sum(entry.size for entry in entries))}.")
    rows = [
        (
            ", ".join(entry.sources) or "(adapters)",
            size_text(entry.size),
            "now" if entry.in_use else time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used)),
            entry.folder.relative_to(root),
        )
        for entry in entries
    ]
    if rows:
        print_table([("CHECKPOINT", "SIZE", "SERVED", "FOLDER"), *rows])
