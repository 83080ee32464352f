"""`nemoserve cache`: list the converted models in the cache, or prune those that nothing serves."""

import time
from argparse import Namespace
from pathlib import Path

from nemoserve.cli.printing import print_table, size_text
from nemoserve.config import cache_root
from nemoserve.conversion.cache import Cache
from nemoserve.conversion.pruning import CacheEntry

_DAY_S = 86400
_COLUMNS = ["CHECKPOINT", "SIZE", "SERVED", "FOLDER"]


def run(arguments: Namespace) -> None:
    root = cache_root(arguments.cache_dir)
    cache = Cache(root)
    if arguments.action == "prune":
        removed = cache.prune(arguments.older_than * _DAY_S)
        print(f"Removed {_count_and_size(removed)}.")
    entries = cache.entries()
    print(f"{root} holds {_count_and_size(entries)}.")
    if entries:
        print_table([_COLUMNS, *(_row(entry, root) for entry in entries)])


def _count_and_size(entries: list[CacheEntry]) -> str:
    total_bytes = sum(entry.size for entry in entries)
    return f"{len(entries)} model(s), {size_text(total_bytes)}"


def _row(entry: CacheEntry, root: Path) -> list[str]:
    checkpoints = ", ".join(entry.sources) or "(adapters)"
    last_served = "now" if entry.in_use else time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
    return [checkpoints, size_text(entry.size), last_served, str(entry.folder.relative_to(root))]
