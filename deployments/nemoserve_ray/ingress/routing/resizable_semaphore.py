"""A semaphore whose size can change, and which lets requests through in the order that they came."""

import asyncio
from collections import deque


class Turnstile:
    def __init__(self) -> None:
        self._places: int | None = None
        self._taken = 0
        self._waiting: deque[asyncio.Future[None]] = deque()

    def resize(self, places: int | None) -> None:
        """With None, everyone passes."""
        self._places = places
        self._let_through()

    def try_to_enter(self) -> bool:
        if self._is_full:
            return False
        self._taken += 1
        return True

    async def enter(self) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        self._let_through()
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # It was given a place just as it left.
                self.leave()
            elif turn in self._waiting:
                self._waiting.remove(turn)
            raise

    def leave(self) -> None:
        self._taken -= 1
        self._let_through()

    @property
    def _is_full(self) -> bool:
        return self._places is not None and self._taken >= self._places

    def _let_through(self) -> None:
        while self._waiting and not self._is_full:
            turn = self._waiting.popleft()
            if not turn.cancelled():
                self._taken += 1
                turn.set_result(None)
