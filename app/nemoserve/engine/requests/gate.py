"""Keep a replica's requests apart from the swaps of its weights, so that each runs on one version from start to end."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from nemoserve.errors import NemoserveError, TurnedAwayError
from nemoserve.protocol.calls import Call, Frame

FIRST_HOLD_S = 2.0  # How long new requests wait behind running ones, before the swap gives way to them for a while.

Answer = Callable[[Call], AsyncGenerator[Frame, None]]


class _State(Enum):
    OPEN = auto()
    DRAINING = auto()  # Only a request that needs the present version may come in.
    SWAPPING = auto()


@dataclass(eq=False)
class _RunningRequest:
    is_evicted: bool = False


class VersionGate:
    """Every request of a replica passes through `answer`, and every swap happens inside `closed`."""

    def __init__(self, replica: str, version: str) -> None:
        self.version = version
        self.replica = replica
        self._state = _State.OPEN
        self._running: set[_RunningRequest] = set()
        self._waiting: list[asyncio.Future[_RunningRequest]] = []
        self._changed = asyncio.Event()

    async def answer(self, call: Call, answer: Answer) -> AsyncGenerator[Frame, None]:
        request = await self._enter(call)
        try:
            async with aclosing(answer(call)) as frames:
                async for frame in frames:
                    if request.is_evicted:
                        break
                    if frame.head:
                        frame = frame._replace(head=frame.head._replace(version=self.version))
                    if frame.last:
                        self._leave(request)  # A slow reader of the last frame delays no swap.
                    yield frame
        except NemoserveError:
            if not request.is_evicted:
                raise
        finally:
            self._leave(request)
        if request.is_evicted:
            raise TurnedAwayError(self.replica, had_begun=True)

    @asynccontextmanager
    async def closed(self, timeout_s: float) -> AsyncIterator[None]:
        """Run the block once no request is running. Those that still are after `timeout_s` are evicted."""
        try:
            await self._drain(timeout_s)
            self._state = _State.SWAPPING
            for request in self._running:
                request.is_evicted = True
            self._running = set()
            yield
        finally:
            self._open()

    async def _enter(self, call: Call) -> _RunningRequest:
        if call.version is not None:
            if call.version != self.version or self._state is _State.SWAPPING:
                raise TurnedAwayError(self.replica)
        elif self._state is not _State.OPEN:
            if self.replica not in call.avoid:
                raise TurnedAwayError(self.replica)
            return await self._wait_until_open()  # The ingress has no other replica to send it to.
        return self._begin()

    async def _wait_until_open(self) -> _RunningRequest:
        admission: asyncio.Future[_RunningRequest] = asyncio.get_running_loop().create_future()
        self._waiting.append(admission)
        self._changed.set()
        try:
            return await admission
        except asyncio.CancelledError:
            if admission.done() and not admission.cancelled():
                self._leave(admission.result())
            raise

    def _begin(self) -> _RunningRequest:
        request = _RunningRequest()
        self._running.add(request)
        return request

    def _leave(self, request: _RunningRequest) -> None:
        self._running.discard(request)
        self._changed.set()

    def _open(self) -> None:
        self._state = _State.OPEN
        for admission in self._waiting:
            if not admission.done():
                admission.set_result(self._begin())
        self._waiting = []

    async def _drain(self, timeout_s: float) -> None:
        """In the first half of the time, requests that have nowhere else to go are not kept behind a long answer.

        They are let in on the old version, and the next try comes once that answer has ended. Each try holds them
        twice as long, so that steady traffic of long answers does not put the swap off for ever.
        """
        deadline = time.monotonic() + timeout_s
        halftime = deadline - timeout_s / 2
        hold_s = FIRST_HOLD_S
        while True:
            self._state = _State.DRAINING
            await self._wait_for(lambda: self._is_idle() or bool(self._waiting), halftime)
            await self._wait_for(self._is_idle, min(halftime, time.monotonic() + hold_s))
            if self._is_idle() or time.monotonic() >= halftime:
                break
            long_answers = set(self._running)
            self._open()
            await self._wait_for(partial(self._have_ended, long_answers), halftime)
            hold_s *= 2
        await self._wait_for(self._is_idle, deadline)

    def _is_idle(self) -> bool:
        return not self._running

    def _have_ended(self, requests: Collection[_RunningRequest]) -> bool:
        return self._running.isdisjoint(requests)

    async def _wait_for(self, condition: Callable[[], bool], deadline: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(deadline - time.monotonic()):
                while not condition():
                    self._changed.clear()
                    await self._changed.wait()
