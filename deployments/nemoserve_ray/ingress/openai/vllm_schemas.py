"""vLLM's own description of its routes, which is fetched from a process of its own when it is first asked for."""

import asyncio
import subprocess
import sys
import threading
from functools import cache

import orjson

from nemoserve.json_types import JsonObject
from nemoserve_ray.ingress.responses import ApiError

_MODULE = "nemoserve.engine.vllm_internals.api_schemas"
_TIMEOUT_S = 300
_one_at_a_time = threading.Lock()


async def vllms_document() -> JsonObject:
    def read_once() -> JsonObject:
        with _one_at_a_time:
            return _read()

    return await asyncio.to_thread(read_once)


@cache
def _read() -> JsonObject:
    result = subprocess.run([sys.executable, "-m", _MODULE], capture_output=True, timeout=_TIMEOUT_S)
    if result.returncode:
        cause = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ApiError(503, "schemas_unavailable", f"The ingress's node needs vLLM to describe its routes: {cause}")
    return dict(orjson.loads(result.stdout.splitlines()[-1]))
