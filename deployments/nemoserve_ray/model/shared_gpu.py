"""Engines that share a GPU take turns to start and to stop.

vLLM sizes its KV cache by how the free memory of the whole device changes while it starts. Memory that a neighbour
takes meanwhile is charged to it, and memory that a neighbour frees is credited to it or fails an assertion.
"""

import asyncio
import fcntl
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import quote

# What vLLM says when memory was freed during its start. A neighbour that is killed waits for no turn.
DISTURBED_START = "Error in memory profiling"
_RETRY_INTERVAL_S = 0.2


@asynccontextmanager
async def exclusive_use_of_gpu(node_folder: Path) -> AsyncIterator[None]:
    """Wait until no other engine is starting or stopping on the GPU that Ray gave to this process.

    The lock is a file in `node_folder`, so the kernel frees it if its holder dies.
    """
    gpu = quote(os.environ.get("CUDA_VISIBLE_DEVICES", ""), safe="")
    with await asyncio.to_thread(open, node_folder / f"nemoserve_gpu_{gpu}.lock", "ab") as lock:
        while not _try_to_lock(lock.fileno()):  # noqa: ASYNC110  # A thread that waited could not be cancelled.
            await asyncio.sleep(_RETRY_INTERVAL_S)
        yield


def _try_to_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
