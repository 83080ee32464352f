"""Tell a dead or hung engine from one that is only slow."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import psutil

_WORKING_STATES = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
_IDLE_CPU_SHARE = 0.05  # An idle process's background threads stay below this.
_DIED = "the engine core or a worker died"


class Vitals(NamedTuple):
    suspended: bool
    working: bool  # On a processor or waiting for the disk at this moment.
    cpu_s: float
    ended: bool = False


class Watched(Protocol):
    @property
    def steps(self) -> int:
        """Grows with every output."""

    @property
    def dead(self) -> bool: ...

    async def ping(self) -> None:
        """Returns once the engine core and every worker have answered, which they do between steps."""


def read_vitals(pids: Iterable[int]) -> list[Vitals]:
    """Of these local processes and their descendants, such as a compiler that one of them waits for."""
    vitals = []
    for pid in pids:
        if _has_ended(pid):
            vitals.append(Vitals(suspended=False, working=False, cpu_s=0, ended=True))
        with suppress(psutil.Error):
            root = psutil.Process(pid)
            for process in (root, *root.children(recursive=True)):
                state = process.status()
                cpu_s = sum(process.cpu_times()[:4])
                vitals.append(Vitals(state == psutil.STATUS_STOPPED, state in _WORKING_STATES, cpu_s))
    return vitals


def _has_ended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@dataclass(frozen=True)
class Watchdog:
    engine: Watched
    vitals: Callable[[], Awaitable[list[Vitals]]]
    hang_timeout_s: float  # For a step that keeps a processor busy and never ends.
    quiet_timeout_s: float = 30  # For an engine that computes nothing.
    interval_s: float = 1

    async def wait_for_fault(self) -> str:
        """Returns what went wrong. A long prefill delays the ping, but its processes are at work meanwhile."""
        while True:
            steps = self.engine.steps
            await asyncio.sleep(self.interval_s)
            if self.engine.dead:
                return _DIED
            if self.engine.steps == steps and (fault := await self._ping()):
                return fault

    async def _ping(self) -> str | None:
        ping = asyncio.ensure_future(self.engine.ping())
        # Time is counted in looks, so that a stall of this process is not held against the engine.
        waited = quiet = 0.0
        suspensions, cpu_s = 0, 0.0
        try:
            while not (await asyncio.wait([ping], timeout=self.interval_s))[0]:
                vitals = await self.vitals()
                # An engine core that waits for a worker on another node never learns that it has died.
                if self.engine.dead or any(each.ended for each in vitals):
                    return _DIED
                before, cpu_s = cpu_s, sum(each.cpu_s for each in vitals)
                at_work = any(each.working for each in vitals) or cpu_s - before > _IDLE_CPU_SHARE * self.interval_s
                suspensions = suspensions + 1 if any(each.suspended for each in vitals) else 0
                waited += self.interval_s
                quiet = 0 if at_work else quiet + self.interval_s
                if suspensions >= 3:  # A profiler suspends a process too, but only for a moment.
                    return "the engine core or a worker is suspended"
                if quiet >= self.quiet_timeout_s:
                    return f"the engine neither answered nor computed for {quiet:.0f} s"
                if waited >= self.hang_timeout_s:
                    return f"one step of the engine took over hang_timeout_s ({self.hang_timeout_s:.0f} s)"
            return f"the engine failed its health check ({ping.exception()})" if ping.exception() else None
        finally:
            ping.cancel()
