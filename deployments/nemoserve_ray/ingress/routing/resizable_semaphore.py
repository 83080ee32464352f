"""A semaphore whose size can change, and which lets requests through in the order that they came."""

import asyncio
from collections import deque


class ResizableSemaphore:
    """It starts with no limit. Making it smaller takes nothing from those who have acquired it already."""

    def __init__(self) -> None:
        self._size: int | None = None
        self._acquired = 0
        self._waiters: deque[asyncio.Future[None]] = deque()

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

    async def acquire(self) -> None:
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        self._wake_waiters()
        try:
            await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():  # It was given a place just as it was cancelled.
                self.release()
            elif waiter in self._waiters:
                self._waiters.remove(waiter)
            raise

    def release(self) -> None:
        self._acquired -= 1
        self._wake_waiters()

    @property
    def _is_full(self) -> bool:
        return self._size is not None and self._acquired >= self._size

    def _wake_waiters(self) -> None:
        while self._waiters and not self._is_full:
            waiter = self._waiters.popleft()
            if not waiter.cancelled():
                self._acquired += 1
                waiter.set_result(None)
