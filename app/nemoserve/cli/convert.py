"""`nemoserve convert`: write a folder that transformers and vLLM load."""

import ctypes
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from nemoserve.cli.checkpoint_arguments import conversion_flags, refuse_serve_config
from nemoserve.cli.progress_bar import progress_bar
from nemoserve.local.conversion import convert

if TYPE_CHECKING:
    from nemoserve.conversion.shard_jobs import ShardRunner

_M_ARENA_MAX = -8  # From glibc's malloc.h.


def run(arguments: Namespace) -> None:
    refuse_serve_config(arguments.checkpoint)
    if "://" in arguments.checkpoint:
        _share_one_heap()
    with _shard_runner(arguments.address) as shard_runner, progress_bar("converting") as progress:
        folder = convert(
            arguments.checkpoint,
            arguments.out,
            base=arguments.base,
            merge=arguments.merge,
            progress=progress,
            shard_runner=shard_runner,
            **conversion_flags(arguments),
        )
    print(f"Wrote {folder}")


def _share_one_heap() -> None:
    """glibc would give each of the many reading threads a heap of its own, and keep the freed slices in all of them."""
    c_library = ctypes.CDLL(None)
    if hasattr(c_library, "mallopt"):
        c_library.mallopt(_M_ARENA_MAX, 1)


@contextmanager
def _shard_runner(address: str | None) -> Iterator["ShardRunner | None"]:
    """Without an address, Ray is not even imported."""
    if address is None:
        yield None
        return
    from nemoserve_ray.connection import connected
    from nemoserve_ray.model.shard_tasks import run_on_ray

    with connected(address):
        yield run_on_ray
