"""Tells a dead or hung engine from one that is only slow."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import psutil

_WORKING_STATES = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
_IDLE_CPU_SHARE = 0.05  # An idle process's background threads stay below this.
_SUSPENDED_CHECKS_LIMIT = 3  # A profiler suspends a process too, but only for a moment.
_DIED = "the engine core or a worker died"


class Vitals(NamedTuple):
    """What the operating system says about one of the engine's processes."""

    suspended: bool
    working: bool  # On a processor or waiting for the disk at this moment.
    cpu_s: float
    ended: bool = False


class WatchedEngine(Protocol):
    """What the watchdog needs from an engine."""

    @property
    def steps(self) -> int:
        """A count that grows with every output."""

    @property
    def dead(self) -> bool: ...

    async def ping(self) -> None:
        """Returns once the engine core and every worker have answered, which they do between steps."""


def read_vitals(pids: Iterable[int]) -> list[Vitals]:
    """Reads the vitals of these local processes, and of their descendants, such as a compiler that one waits for."""
    vitals = []
    for pid in pids:
        if _has_ended(pid):
            vitals.append(Vitals(suspended=False, working=False, cpu_s=0, ended=True))
        with suppress(psutil.Error):
            root = psutil.Process(pid)
            for process in (root, *root.children(recursive=True)):
                vitals.append(_vitals_of(process))
    return vitals


def _vitals_of(process: psutil.Process) -> Vitals:
    state = process.status()
    times = process.cpu_times()
    return Vitals(
        suspended=state == psutil.STATUS_STOPPED,
        working=state in _WORKING_STATES,
        cpu_s=times.user + times.system + times.children_user + times.children_system,
    )


def _has_ended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@dataclass
class _PingWait:
    """What the engine's processes have been doing while a ping goes unanswered.

    Time is counted in checks and not by the clock, so that a stall of this process is not blamed on the engine.
    """

    waited_s: float = 0.0
    quiet_s: float = 0.0  # Since a process was last seen at work.
    suspended_checks: int = 0  # In a row.
    cpu_s: float = 0.0

    def record(self, processes: list[Vitals], interval_s: float) -> None:
        cpu_s = sum(process.cpu_s for process in processes)
        has_computed = cpu_s - self.cpu_s > _IDLE_CPU_SHARE * interval_s
        is_at_work = has_computed or any(process.working for process in processes)
        is_suspended = any(process.suspended for process in processes)
        self.cpu_s = cpu_s
        self.waited_s += interval_s
        self.quiet_s = 0 if is_at_work else self.quiet_s + interval_s
        self.suspended_checks = self.suspended_checks + 1 if is_suspended else 0


@dataclass(frozen=True)
class Watchdog:
    """Pings an engine whenever it has produced nothing for an interval, and watches its processes until it answers.

    A long prefill delays the answer too, but the processes are at work meanwhile.
    """

    engine: WatchedEngine
    vitals: Callable[[], Awaitable[list[Vitals]]]
    hang_timeout_s: float  # For a step that keeps a processor busy and never ends.
    quiet_timeout_s: float = 30  # For an engine that computes nothing.
    interval_s: float = 1

    async def wait_for_fault(self) -> str:
        """Runs until the engine fails, and returns what went wrong."""
        while True:
            steps_before = self.engine.steps
            await asyncio.sleep(self.interval_s)
            if self.engine.dead:
                return _DIED
            if self.engine.steps == steps_before:
                fault = await self._ping()
                if fault:
                    return fault

    async def _ping(self) -> str | None:
        """Returns None once the engine has answered, or else what is wrong with it."""
        ping = asyncio.ensure_future(self.engine.ping())
        wait = _PingWait()
        try:
            while True:
                answered, _ = await asyncio.wait([ping], timeout=self.interval_s)
                if answered:
                    return f"the engine failed its health check ({ping.exception()})" if ping.exception() else None
                processes = await self.vitals()
                # An engine core that waits for a worker on another node never learns that it has died.
                if self.engine.dead or any(process.ended for process in processes):
                    return _DIED
                wait.record(processes, self.interval_s)
                if fault := self._diagnose(wait):
                    return fault
        finally:
            ping.cancel()

    def _diagnose(self, wait: _PingWait) -> str | None:
        if wait.suspended_checks >= _SUSPENDED_CHECKS_LIMIT:
            return "the engine core or a worker is suspended"
        if wait.quiet_s >= self.quiet_timeout_s:
            return f"the engine neither answered nor computed for {wait.quiet_s:.0f} s"
        if wait.waited_s >= self.hang_timeout_s:
            return f"one step of the engine took over hang_timeout_s ({self.hang_timeout_s:.0f} s)"
        return None
