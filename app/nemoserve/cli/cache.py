"""`nemoserve cache`: list the converted models in the cache, or prune those that nothing serves."""

import time
from argparse import Namespace

from nemoserve.cli.printing import print_table, size_text
from nemoserve.config import cache_bucket, cache_root
from nemoserve.conversion.caches import open_cache
from nemoserve.conversion.pruning import CacheEntry

_DAY_S = 86400
_ENTRY_DEPTH = 3  # As in v1/models/NAME.
_COLUMNS = ["CHECKPOINT", "SIZE", "SERVED", "FOLDER"]


def run(arguments: Namespace) -> None:
    root = cache_bucket(arguments.cache_dir) or cache_root(arguments.cache_dir)
    cache = open_cache(arguments.cache_dir)
    if arguments.action == "prune":
        removed = cache.prune(arguments.older_than * _DAY_S)
        print(f"Removed {_count_and_size(removed)}.")
    entries = cache.entries()
    print(f"{root} holds {_count_and_size(entries)}.")
    if entries:
        print_table([_COLUMNS, *(_row(entry) for entry in entries)])


def _count_and_size(entries: list[CacheEntry]) -> str:
    total_bytes = sum(entry.size for entry in entries)
    return f"{len(entries)} model(s), {size_text(total_bytes)}"


def _row(entry: CacheEntry) -> list[str]:
    checkpoints = ", ".join(entry.sources) or "(adapters)"
    last_served = "now" if entry.in_use else time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
    return [checkpoints, size_text(entry.size), last_served, "/".join(entry.folder.parts[-_ENTRY_DEPTH:])]
