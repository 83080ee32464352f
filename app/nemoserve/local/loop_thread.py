"""Lets code that blocks run coroutines, on an event loop in a thread of its own."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Awaitable, Iterator
from typing import TypeVar

T = TypeVar("T")


class LoopThread:
    """Unlike `asyncio.run`, this loop lives on between calls, and can be used while a notebook's own loop runs."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="nemoserve", daemon=True)
        self._thread.start()

    def run(self, work: Awaitable[T]) -> T:
        """Blocks until the work is done, and returns its result."""

        async def as_coroutine() -> T:
            return await work

        future = asyncio.run_coroutine_threadsafe(as_coroutine(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C the work is still running.

    def iterate(self, items: AsyncGenerator[T, None]) -> Iterator[T]:
        """Yields the items, none of which may be None.

        If the caller leaves early, asyncio closes `items` on this loop once they are dropped.
        """

        async def next_item() -> T | None:
            return await anext(items, None)

        while (item := self.run(next_item())) is not None:
            yield item

    def close(self) -> None:
        """Cancels whatever still runs, and ends the thread."""

        async def cancel_other_tasks() -> None:
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await self._loop.shutdown_asyncgens()

        asyncio.run_coroutine_threadsafe(cancel_other_tasks(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
