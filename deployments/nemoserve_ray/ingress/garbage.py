"""Collect the ingress's garbage by the clock.

By default Python looks for cycles after every 700 new objects. One step of a thousand streams makes many times that,
and none of them is in a cycle.
"""

import asyncio
import gc
from itertools import count

_NEW_OBJECTS = 50_000
_FULL_COLLECTION_EVERY_S = 60


async def keep_collecting() -> None:
    gc.set_threshold(_NEW_OBJECTS)
    for second in count(1):
        await asyncio.sleep(1)
        gc.collect(1 if second % _FULL_COLLECTION_EVERY_S else 2)
