"""A semaphore whose size can change, and whose waiting keys take turns. Each key's requests go in their order."""

import asyncio
from collections import deque


class ResizableSemaphore:
    """It starts with no limit. Making it smaller takes nothing from those who have acquired it already."""

    def __init__(self) -> None:
        self._size: int | None = None
        self._acquired = 0
        self._waiters: dict[str, deque[asyncio.Future[None]]] = {}  # By key. The first has the next turn.

    def resize(self, size: int | None) -> None:
        """With None, there is no limit."""
        self._size = size
        self._wake_waiters()

    def try_acquire(self) -> bool:
        """Take a place if one is free now, and say whether one was."""
        if self._is_full:
            return False
        self._acquired += 1
        return True

    async def acquire(self, key: str = "") -> None:
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.setdefault(key, deque()).append(waiter)
        self._wake_waiters()
        try:
            await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():  # It was given a place just as it was cancelled.
                self.release()
            elif waiter in self._waiters.get(key, ()):
                self._waiters[key].remove(waiter)
                if not self._waiters[key]:
                    del self._waiters[key]
            raise

    def release(self) -> None:
        self._acquired -= 1
        self._wake_waiters()

    @property
    def _is_full(self) -> bool:
        return self._size is not None and self._acquired >= self._size

    def _wake_waiters(self) -> None:
        while self._waiters and not self._is_full:
            key = next(iter(self._waiters))
            waiters = self._waiters.pop(key)
            waiter = waiters.popleft()
            if waiters:
                self._waiters[key] = waiters
            if not waiter.cancelled():
                self._acquired += 1
                waiter.set_result(None)
